"""The running mean and spread of the features that training has seen."""

import numpy as np

from rl_training.envs.layout import ObsLayout
from rl_training.native.methods import compiled, counters
from rl_training.storage.tree import Tree, count, read_into

LIMIT = 10.0  # standard deviations, where a normalised feature is clipped
SHIFT, SCALE = range(2)
_MEAN, _SQUARES, _CUBES, _FOURTHS = range(4)  # the powers are summed around the mean

# A deviation below this share of the mean is float32's rounding, and is not scaled up further.
_RESOLUTION = 1e-6
_LEAST_VARIANCE = 1e-70  # its scale still fits in a float32
_GAUSSIAN_KURTOSIS = 3.0
_MOST_WIDENING = 100.0  # of a variance by its tails, so that one wild reading cannot hide a feature


class Normalizer:
    """Replay holds raw features, and each use scales them by the figures of that moment.

    `add` and `refresh` are written to be compiled.
    """

    def __init__(self, obs: ObsLayout, tails: bool = False) -> None:
        self._tails = tails
        self._features_end = 4 * obs.features if obs.images else obs.features
        self.scaling = np.zeros((2, obs.features), np.float32)  # kernels read it in place
        self._moments, self._count = np.zeros((4 if tails else 2, obs.features)), counters(1)
        self._floors = np.array([_LEAST_VARIANCE, _RESOLUTION])  # saved with the statistics
        self.clear()

    def clear(self) -> None:
        self._count[0] = self._moments[:] = self.scaling[SHIFT] = 0
        self.scaling[SCALE] = 1

    def add(self, obs: np.ndarray) -> None:
        """Take in one encoded observation, by Welford's method."""
        features, moments = obs[: self._features_end].view(np.float32), self._moments
        self._count[0] += 1
        for index in range(len(features)):
            before = features[index] - moments[_MEAN, index]
            if self._tails:
                self._add_to_tails(index, before)
            moments[_MEAN, index] += before / self._count[0]
            moments[_SQUARES, index] += before * (features[index] - moments[_MEAN, index])

    def _add_to_tails(self, index: int, deviation: float) -> None:
        """Move the higher sums to the mean that is to come, and add this deviation's powers."""
        moments, move = self._moments, deviation / self._count[0]
        squares, cubes, left = moments[_SQUARES, index], moments[_CUBES, index], deviation - move
        earlier, moved = self._count[0] - 1, move * move
        moments[_CUBES, index] += left * left * left - move * (3 * squares + earlier * moved)
        moments[_FOURTHS, index] += left * left * left * left - 4 * move * cubes
        moments[_FOURTHS, index] += moved * (6 * squares + earlier * moved)

    def refresh(self) -> None:
        """Bring `scaling` up to date."""
        for index in range(len(self._moments[_MEAN])):
            self.scaling[SHIFT, index] = self._moments[_MEAN, index]
            if self._count[0] > 1:
                variance = self._moments[_SQUARES, index] / self._count[0]
                if self._tails and variance > 0:
                    by_kurtosis = self._moments[_FOURTHS, index] / self._moments[_SQUARES, index]
                    widened = min(by_kurtosis / _GAUSSIAN_KURTOSIS, _MOST_WIDENING * variance)
                    variance = max(variance, widened)
                rounding = self._floors[1] * self._moments[_MEAN, index]
                floor = self._floors[0] + rounding * rounding
                self.scaling[SCALE, index] = 1 / (variance + floor) ** 0.5

    def state(self) -> Tree:
        return {"count": self._count[0], "moments": self._moments, "floors": self._floors}

    def restore(self, state: Tree) -> None:
        self._count[0] = count(state["count"])
        read_into(self._moments, state["moments"])
        read_into(self._floors, state["floors"])
        compiled(self.refresh)()
