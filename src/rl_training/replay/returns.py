"""The range of the discounted returns that training has seen. It always holds 0."""

import numpy as np

from rl_training.storage.tree import Tree, read, read_into

LOWEST, HIGHEST = range(2)
_WINDOW = 1_000  # a longer episode is summed this many steps at a time


class ReturnWatch:
    """Widens `extremes` as the steps of N episodes come in. `add` is written to be compiled.

    A return is known only once its episode has ended. Sums that discount the past in place of the
    future stand in until then. They go on past a time limit, as values do.
    """

    def __init__(self, extremes: np.ndarray, gamma: float, rows: int) -> None:
        self._extremes, self._gamma, self._endless = extremes, float(gamma), gamma < 1
        self._sums = np.zeros((rows, 2))  # the lowest and the highest that end at the last step
        self._rewards = np.zeros((rows, _WINDOW), np.float32)
        self._lengths = np.zeros(rows, np.int64)

    def _include(self, value: float) -> None:
        self._extremes[LOWEST] = min(self._extremes[LOWEST], value)
        self._extremes[HIGHEST] = max(self._extremes[HIGHEST], value)

    def add(self, row: int, reward: float, terminated: bool, ended: bool) -> None:
        sums, length = self._sums[row], self._lengths[row] + 1
        sums[LOWEST] = min(0.0, reward + self._gamma * sums[LOWEST])
        sums[HIGHEST] = max(0.0, reward + self._gamma * sums[HIGHEST])
        self._include(sums[LOWEST])
        self._include(sums[HIGHEST])
        if terminated or (ended and not self._endless):
            sums[:] = 0
        self._rewards[row, length - 1], self._lengths[row] = reward, length
        if terminated or ended or length == _WINDOW:
            value, self._lengths[row] = 0.0, 0
            for back in range(length):
                value = self._rewards[row, length - 1 - back] + self._gamma * value
                self._include(value)

    def begin(self, row: int) -> None:
        self._lengths[row] = 0

    def clear(self) -> None:
        self._sums[:] = self._lengths[:] = 0

    def _held(self) -> np.ndarray:
        return np.arange(_WINDOW) < self._lengths[:, None]

    def state(self) -> Tree:
        return {
            "sums": self._sums,
            "lengths": self._lengths,
            "rewards": self._rewards[self._held()],
        }

    def restore(self, state: Tree) -> None:
        read_into(self._sums, state["sums"])
        read_into(self._lengths, state["lengths"])
        if not ((self._lengths >= 0) & (self._lengths < _WINDOW)).all():
            raise ValueError("an episode has too many rewards")
        self._rewards[self._held()] = read(state["rewards"], (int(self._lengths.sum()),))
