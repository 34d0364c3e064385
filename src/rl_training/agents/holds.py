"""`action_repeat` in training: actions are held, and a hold's steps become one transition."""

import functools
from collections.abc import Callable

import numpy as np

from rl_training.backends.acting import ActingArrays
from rl_training.compiler.scalar.methods import compiled

SAME_ACTION = 1e-3  # a smaller difference is rounding, in the learner's units


class Holds:
    """`taken` are the episodes' actions. The methods that take a row are written to be compiled.

    A transition ends with its hold, or earlier where another action was applied. The policy
    still decides when its own hold ends.
    """

    def __init__(self, repeat: int, arrays: ActingArrays, taken: np.ndarray, info: int) -> None:
        self._repeat, self._arrays, self._taken, rows = repeat, arrays, taken, arrays.rows
        self.ages = np.zeros(rows, np.int64)  # steps since the decision, or 0 if one is due
        self.decided = np.zeros_like(taken)
        # The transition so far: its steps, its beginning, and its sums.
        self.lengths = np.zeros(rows, np.int64)
        self.obs, self.actions = np.zeros_like(arrays.obs), np.zeros_like(taken)
        self.next_memory = np.zeros_like(arrays.next_memory)
        self.rewards, self.info = np.zeros(rows), np.zeros((rows, info), np.float32)

    def _keep_rows(self) -> None:
        for row in range(len(self.ages)):
            if self.ages[row]:
                self._taken[row] = self.decided[row]
            else:
                self.decided[row] = self._taken[row]

    @functools.cached_property
    def keep(self) -> Callable[[], int]:
        """Take the new actions of the rows that decide, and give the others their held ones."""
        return compiled(self._keep_rows)

    def _differs(self, row: int, action: np.ndarray) -> bool:
        for index in range(len(action)):
            if abs(self._taken[row, index] - action[index]) > SAME_ACTION:
                return True
        return False

    def follow(self, row: int) -> None:
        """The row's action is not the policy's, so each new one counts as a decision."""
        if self._differs(row, self.decided[row]):
            self.ages[row] = 0
        self.decided[row] = self._taken[row]

    def is_interrupted(self, row: int) -> bool:
        return self.lengths[row] > 0 and self._differs(row, self.actions[row])

    def add(self, row: int, reward: float, info: np.ndarray) -> None:
        """A step from the row's present observation."""
        if not self.lengths[row]:
            self.obs[row], self.actions[row] = self._arrays.obs[row], self._taken[row]
            self.next_memory[row] = self._arrays.next_memory[row]
            self.rewards[row], self.info[row] = 0, 0
        self.lengths[row] += 1
        self.ages[row] += 1
        self.rewards[row] += reward
        for column in range(len(info)):
            self.info[row, column] += info[column]

    def is_over(self, row: int, allowed: np.ndarray) -> bool:
        is_forbidden = len(allowed) > 0 and not allowed[int(self.decided[row, 0])]
        return self.ages[row] >= self._repeat or is_forbidden

    def arrays(self) -> dict[str, np.ndarray]:
        names = "ages", "decided", "lengths", "obs", "actions", "next_memory", "rewards", "info"
        return {f"hold_{name}": getattr(self, name) for name in names}
