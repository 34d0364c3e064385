"""The running mean and spread of the features that training has seen."""

import numpy as np

from rl_training.envs.layout import ObsLayout
from rl_training.native.methods import compiled, counters
from rl_training.storage.tree import Tree, count, read_into

LIMIT = 10.0  # standard deviations, where a normalised feature is clipped
SHIFT, SCALE = range(2)
_MEAN, _SQUARES = range(2)  # the second is summed around the first

# A deviation below this share of the mean is float32's rounding, and is not scaled up further.
_RESOLUTION = 1e-6
_LEAST_VARIANCE = 1e-70  # its scale still fits in a float32


class Normalizer:
    """Replay holds raw features, and each use scales them by the figures of that moment.

    `add` and `refresh` are written to be compiled.
    """

    def __init__(self, obs: ObsLayout) -> None:
        self._features_end = 4 * obs.features if obs.images else obs.features
        self.scaling = np.zeros((2, obs.features), np.float32)  # kernels read it in place
        self._moments, self._count = np.zeros((2, obs.features)), counters(1)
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
            moments[_MEAN, index] += before / self._count[0]
            moments[_SQUARES, index] += before * (features[index] - moments[_MEAN, index])

    def refresh(self) -> None:
        """Bring `scaling` up to date."""
        for index in range(len(self._moments[_MEAN])):
            self.scaling[SHIFT, index] = self._moments[_MEAN, index]
            if self._count[0] > 1:
                variance = self._moments[_SQUARES, index] / self._count[0]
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
