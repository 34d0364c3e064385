"""An agent's first steps, just as its environments gave them."""

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.envs.steps import Steps
from rl_training.storage.tree import Tree, count, read_into

LONGEST_TAPE = 5_000


class Tape:
    """It has room for `capacity` steps like those in `steps`, and ignores any after them."""

    def __init__(self, capacity: int, steps: Steps) -> None:
        def like(array: np.ndarray) -> np.ndarray:
            return np.zeros((capacity, *array.shape[1:]), array.dtype)

        self.capacity, self._length = capacity, counters(1)
        self.rows = np.zeros(capacity, np.int64)  # each step's environment
        self.before, self.obs, self.allowed = like(steps.obs), like(steps.obs), like(steps.allowed)
        self.actions = np.zeros((capacity, steps.actions.width), np.float32)
        self.rewards, self.info = like(steps.rewards), like(steps.info)
        self.terminated, self.ended = like(steps.terminated), like(steps.ended)

    def __len__(self) -> int:
        return self._length[0]

    def push(self, row: int, before: np.ndarray, action: np.ndarray, steps: Steps, at: int) -> None:
        """Add the step in row `at` of `steps`. It is written to be compiled."""
        time = self._length[0]
        if time < self.capacity:
            self.rows[time], self.before[time], self.actions[time] = row, before, action
            self.obs[time], self.allowed[time] = steps.obs[at], steps.allowed[at]
            self.rewards[time], self.info[time] = steps.rewards[at], steps.info[at]
            self.terminated[time], self.ended[time] = steps.terminated[at], steps.ended[at]
            self._length[0] = time + 1

    def play(self, time: int, steps: Steps) -> None:
        """Put a step's outcome back into its row of `steps`."""
        row = self.rows[time]
        for name in ("obs", "allowed", "rewards", "info", "terminated", "ended"):
            getattr(steps, name)[row] = getattr(self, name)[time]

    def episodes(self) -> list[np.ndarray]:
        """The places of each episode's steps. One that was given up ends where its steps part."""
        order = np.argsort(self.rows[: len(self)], kind="stable")
        earlier, later = order[:-1], order[1:]
        ends = self.ended[earlier] | (self.rows[earlier] != self.rows[later])
        ends |= (self.obs[earlier] != self.before[later]).any(1)
        return np.split(order, np.flatnonzero(ends) + 1)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = vars(self).items()
        return {name: x[: len(self)] for name, x in arrays if isinstance(x, np.ndarray)}

    def state(self) -> Tree:
        return {"capacity": self.capacity, "length": len(self), **self._arrays()}

    def restore(self, state: Tree) -> None:
        self._length[0] = count(state["length"], self.capacity)
        for name, array in self._arrays().items():
            read_into(array, state[name])
