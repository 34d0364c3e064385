"""The running mean and spread of the features that training has seen."""

import numpy as np

from rl_training.envs.layout import ObsLayout
from rl_training.storage.tree import Tree, count, read_into

LIMIT = 10.0  # standard deviations, where a normalised feature is clipped
SHIFT, SCALE = range(2)

_LEAST_VARIANCE = 1e-8


class Normalizer:
    """Replay holds raw features, and each use scales them by the figures of that moment."""

    def __init__(self, obs: ObsLayout) -> None:
        self._obs = obs
        self.scaling = np.zeros((2, obs.features), np.float32)  # kernels read it in place
        self._moments = np.zeros((2, obs.features))  # the mean, and the summed squares around it
        self.clear()

    def clear(self) -> None:
        self._count = 0
        self._moments[:] = 0
        self._refresh()

    def add(self, obs: np.ndarray) -> None:
        """Take in one encoded observation, by Welford's method."""
        features, (mean, squares) = self._obs.split(obs)[0], self._moments
        self._count += 1
        before = features - mean
        mean += before / self._count
        squares += before * (features - mean)
        self._refresh()

    def _refresh(self) -> None:
        mean, squares = self._moments
        self.scaling[SHIFT] = mean
        self.scaling[SCALE] = (
            (squares / self._count + _LEAST_VARIANCE) ** -0.5 if self._count > 1 else 1
        )

    def features(self, raw: np.ndarray) -> np.ndarray:
        scaled = (raw - self.scaling[SHIFT]) * self.scaling[SCALE]
        return np.minimum(np.maximum(scaled, -LIMIT), LIMIT)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """Encoded observations (N, size), with their features normalised and images as they are."""
        features, *images = self._obs.split(obs)
        return self._obs.join(self.features(features), images)

    def state(self) -> Tree:
        return {"count": self._count, "moments": self._moments}

    def restore(self, state: Tree) -> None:
        self._count = count(state["count"])
        read_into(self._moments, state["moments"])
        self._refresh()
