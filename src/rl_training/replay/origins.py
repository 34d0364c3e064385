"""Where each row of replay came from, so that whole episodes can be written out again."""

from collections.abc import Iterator

import numpy as np

from rl_training.storage.tree import Tree, read_into

# A row with a goal from hindsight has none, and nor has one from a file that did not say.
NO_SOURCE, LOGS, FIRST_ENVIRONMENT = range(3)


class Origins:
    ROW_BYTES = 8

    def __init__(self, capacity: int) -> None:
        self.rewards = np.zeros(capacity, np.float32)  # of the first step in each row's window
        self._marks = np.zeros(capacity, np.int32)  # twice the source, plus 1 at an episode's end

    def put(self, index: int, source: int, reward: float, is_last: bool) -> None:
        """It is written to be compiled."""
        self.rewards[index], self._marks[index] = reward, 2 * source + is_last

    def episodes(
        self, order: np.ndarray, only: int | None = None
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """The rows of each episode, and whether it has ended. `order` has the oldest row first."""
        sources = self._marks[order] // 2
        for source in np.unique(sources[sources != NO_SOURCE if only is None else sources == only]):
            rows = order[sources == source]
            for episode in np.split(rows, np.flatnonzero(self._marks[rows[:-1]] % 2) + 1):
                yield episode, bool(self._marks[episode[-1]] % 2)

    def state(self, filled: int) -> Tree:
        return {"rewards": self.rewards[:filled], "marks": self._marks[:filled]}

    def restore(self, state: Tree, filled: int) -> None:
        read_into(self.rewards[:filled], state["rewards"])
        read_into(self._marks[:filled], state["marks"])
