"""The running mean and spread of the features that training has seen."""

import math

import numpy as np

from rl_training.compiler.scalar.methods import compiled, counters
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.units import CONSTANT, Band, odd_features
from rl_training.storage.tree import Tree, count, read_into

LIMIT = 10.0  # standard deviations, where a normalised feature is clipped
SHIFT, SCALE = range(2)
_MEAN, _SQUARES, _CUBES, _FOURTHS = range(4)  # the powers are summed around the mean
_LOWEST, _HIGHEST, _OUTLIERS = range(3)

# A deviation below this share of the mean is float32's rounding, and is not scaled up further.
_RESOLUTION = 1e-6
_LEAST_VARIANCE = 1e-70  # its scale still fits in a float32
_GAUSSIAN_KURTOSIS = 3.0
_MOST_WIDENING = 100.0  # of a variance by its tails, so that one wild reading cannot hide a feature

_OVERLOAD = 9e37  # instruments report 9.9e37, or the largest float32, for a reading out of range
_FAR = 100.0  # an outlier lies this many times a feature's range outside it
_RARE = 0.02  # and is among this share of the readings at most, or else the feature has moved
_ENOUGH = 100  # readings, for a range to be known


class Normalizer:
    """Replay holds raw features, and each use scales them by the figures of that moment.

    Outliers are left out of the figures. A feature that has not varied is scaled to 0, because
    the networks have learned nothing about it. `add` and `refresh` are written to be compiled.
    """

    def __init__(self, obs: ObsLayout, tails: bool = False, on: bool = True) -> None:
        self._tails = tails
        self._features_end = 4 * obs.features if obs.images else obs.features
        self.scaling = np.zeros((2, obs.features), np.float32)  # kernels read it in place
        self._moments, self._count = np.zeros((4 if tails else 2, obs.features)), counters(1)
        self._ranges = np.zeros((3, obs.features))
        self._on = counters(1)  # while it is off, it gathers its figures and scales nothing
        self._floors = np.array([_LEAST_VARIANCE, _RESOLUTION])  # saved with the statistics
        self._robust = counters(1)  # to outliers and constants. Statistics of format 2 are not
        self._robust[0] = True
        self._forget()
        self.switch(on)

    def _forget(self) -> None:
        self._count[0] = self._moments[:] = 0
        self._ranges.T[:] = math.inf, -math.inf, 0

    @property
    def count(self) -> int:
        return self._count[0]

    @property
    def is_on(self) -> bool:
        return bool(self._on[0])

    def switch(self, on: bool) -> None:
        self._on[0], self.scaling[SHIFT], self.scaling[SCALE] = on, 0, 1
        if on and self.count:
            compiled(self.refresh)()

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's mean and deviation."""
        return self._moments[_MEAN], np.sqrt(self._moments[_SQUARES] / max(self.count, 1))

    def odd_features(self, band: Band) -> np.ndarray:
        lowest, highest, _ = self._ranges
        return odd_features(np.hypot(*self.moments()), lowest, highest, band)

    def add(self, obs: np.ndarray) -> None:
        """Take in one encoded observation."""
        self._add_features(obs[: self._features_end].view(np.float32))

    def _add_features(self, features: np.ndarray) -> None:
        """By Welford's method. An outlier counts as the mean."""
        moments = self._moments
        self._count[0] += 1
        for index in range(len(features)):
            if self._admits(index, features[index]):
                before = features[index] - moments[_MEAN, index]
                if self._tails:
                    self._add_to_tails(index, before)
                moments[_MEAN, index] += before / self._count[0]
                moments[_SQUARES, index] += before * (features[index] - moments[_MEAN, index])

    def _admits(self, index: int, value: float) -> bool:
        ranges = self._ranges
        lowest, highest = ranges[_LOWEST, index], ranges[_HIGHEST, index]
        if not self._robust[0] or (lowest <= value and value <= highest):
            return True
        if abs(value) > _OVERLOAD:
            return False
        if lowest > highest:  # any readings before this one were overloads
            self._moments[_MEAN, index] = value
        width = highest - lowest
        known = self._count[0] > _ENOUGH and width > CONSTANT * abs(highest)
        if known and max(lowest - value, value - highest) > _FAR * width:
            ranges[_OUTLIERS, index] += 1
            if ranges[_OUTLIERS, index] <= _RARE * self._count[0]:
                return False
        ranges[_LOWEST, index], ranges[_HIGHEST, index] = min(lowest, value), max(highest, value)
        return True

    def _add_to_tails(self, index: int, deviation: float) -> None:
        """Move the higher sums to the mean that is to come, and add this deviation's powers."""
        moments, move = self._moments, deviation / self._count[0]
        squares, cubes, left = moments[_SQUARES, index], moments[_CUBES, index], deviation - move
        earlier, moved = self._count[0] - 1, move * move
        moments[_CUBES, index] += left * left * left - move * (3 * squares + earlier * moved)
        moments[_FOURTHS, index] += left * left * left * left - 4 * move * cubes
        moments[_FOURTHS, index] += moved * (6 * squares + earlier * moved)

    def drop_early_outliers(self, seen: np.ndarray) -> None:
        """Those that came before a range was known. `seen` are the features so far, (N, size)."""
        if len(seen) < _ENOUGH or not self._robust[0]:
            return
        low, middle, high = np.quantile(seen.astype(float), [_RARE, 0.5, 1 - _RARE], axis=0)
        varies = high - low > CONSTANT * np.abs(high)
        reach = np.where(varies, _FAR * (high - low), math.inf)
        lowest, highest, _ = self._ranges
        if ((lowest < low - reach) | (highest > high + reach)).any():
            kept = np.where((seen < low - reach) | (seen > high + reach), middle, seen)
            self._forget()
            compiled(self._add_rows, np.ascontiguousarray(kept, np.float32))()
            self.switch(self.is_on)

    def _add_rows(self, rows: np.ndarray) -> None:
        for row in range(len(rows)):
            self._add_features(rows[row])

    def refresh(self) -> None:
        """Bring `scaling` up to date."""
        if not self._on[0]:
            return
        for index in range(len(self._moments[_MEAN])):
            mean = self._moments[_MEAN, index]
            self.scaling[SHIFT, index] = mean
            if self._count[0] > 1:
                variance = self._moments[_SQUARES, index] / self._count[0]
                if self._tails and variance > 0:
                    by_kurtosis = self._moments[_FOURTHS, index] / self._moments[_SQUARES, index]
                    widened = min(by_kurtosis / _GAUSSIAN_KURTOSIS, _MOST_WIDENING * variance)
                    variance = max(variance, widened)
                rounding = self._floors[1] * mean
                floor = self._floors[0] + rounding * rounding
                self.scaling[SCALE, index] = 1 / (variance + floor) ** 0.5
                width = self._ranges[_HIGHEST, index] - self._ranges[_LOWEST, index]
                if self._robust[0] and width <= CONSTANT * abs(mean):
                    self.scaling[SCALE, index] = 0

    def state(self) -> Tree:
        return {
            "count": self._count[0],
            "moments": self._moments,
            "floors": self._floors,
            "ranges": self._ranges if self._robust[0] else None,
            "on": self.is_on,
        }

    def restore(self, state: Tree) -> None:
        self._count[0], self._robust[0] = count(state["count"]), state["ranges"] is not None
        read_into(self._moments, state["moments"])
        read_into(self._floors, state["floors"])
        if self._robust[0]:
            read_into(self._ranges, state["ranges"])
        self.switch(bool(state["on"]))
