"""The range of the discounted returns that training has seen. It always holds 0."""

import math

import numpy as np

from rl_training.replay.pending import PendingSteps
from rl_training.storage.tree import Tree, read_into

LOWEST, HIGHEST = range(2)


class ReturnScan(PendingSteps):
    """Finds the lowest and the highest discounted return in each episode of N environments.

    An episode of more than `longest` steps is scanned in pieces. `add` is written to be compiled.
    """

    def __init__(self, gamma: float, rows: int, longest: int) -> None:
        super().__init__(rows, longest)
        self._gamma, self.rewards = float(gamma), np.zeros((rows, longest), np.float32)
        self.extremes = np.zeros(2)  # of the last scan

    def add(self, row: int, reward: float, is_last: bool) -> int:
        """Take in a reward. If that completes a scan, return how many steps it had."""
        length = self.lengths[row] + 1
        self.rewards[row, length - 1], self.lengths[row] = reward, length
        if not is_last and length < self.longest:
            return 0
        value, lowest, highest, self.lengths[row] = 0.0, math.inf, -math.inf, 0
        for back in range(length):
            value = self.rewards[row, length - 1 - back] + self._gamma * value
            lowest, highest = min(lowest, value), max(highest, value)
        self.extremes[LOWEST], self.extremes[HIGHEST] = lowest, highest
        return length

    def _arrays(self) -> dict[str, np.ndarray]:
        return {"rewards": self.rewards}


class ReturnWatch:
    """Widens `extremes` as the steps of N episodes come in. `add` is written to be compiled.

    A return is known only once its episode has ended. Sums that discount the past in place of the
    future stand in until then. They go on past a time limit, as values do.
    """

    def __init__(self, extremes: np.ndarray, gamma: float, rows: int) -> None:
        self._extremes, self._gamma, self._endless = extremes, float(gamma), gamma < 1
        self._sums = np.zeros((rows, 2))  # the lowest and the highest that end at the last step
        self._scan = ReturnScan(gamma, rows, 1_000)

    def _include(self, values: np.ndarray) -> None:
        self._extremes[LOWEST] = min(self._extremes[LOWEST], values[LOWEST])
        self._extremes[HIGHEST] = max(self._extremes[HIGHEST], values[HIGHEST])

    def add(self, row: int, reward: float, terminated: bool, ended: bool) -> None:
        sums = self._sums[row]
        sums[LOWEST] = min(0.0, reward + self._gamma * sums[LOWEST])
        sums[HIGHEST] = max(0.0, reward + self._gamma * sums[HIGHEST])
        self._include(sums)
        if terminated or (ended and not self._endless):
            sums[:] = 0
        if self._scan.add(row, reward, terminated or ended):
            self._include(self._scan.extremes)

    def begin(self, row: int) -> None:
        self._scan.lengths[row] = 0

    def clear(self) -> None:
        self._sums[:] = self._scan.lengths[:] = 0

    def state(self) -> Tree:
        return {"sums": self._sums} | self._scan.state()

    def restore(self, state: Tree) -> None:
        read_into(self._sums, state["sums"])
        self._scan.restore(state)
