"""Whether a task's features and rewards are near enough to unit size to be learned as they are.

Gymnasium's classic control, Box2D and MuJoCo tasks are, apart from Humanoid's contact forces and
MountainCarContinuous's rewards. So the papers' settings keep their behaviour on them.
"""

from typing import NamedTuple

import numpy as np

from rl_training.storage.tree import StoredArray, read_into

OVERLOAD = 1e30  # a reward beyond this is no reward, but an instrument's code for a fault
_NOISE = 1e-12  # a deviation below this is a simulator's rounding
_TYPICAL_REWARD = 3.0  # once scaled: between CartPole's 1 and Pendulum's 7
_LARGEST_REWARD = 100.0  # once scaled, where rare rewards are far above the typical one


class Band(NamedTuple):
    """Sizes that need no scaling. A size is a root mean square."""

    feature: float  # the largest size of any feature
    main_feature: float  # the least size of the largest feature
    deviation: float  # the least deviation of any feature that varies
    offset: float  # the largest mean of any feature, in its deviations
    reward: float  # the largest size of the rewards
    peak_reward: tuple[float, float]  # the range of the largest reward


NEAR = Band(20.0, 0.2, 3e-3, 200.0, 30.0, (0.3, 1e3))
# For a few steps, which show little, and for networks that have learned on the unscaled features.
WIDE = Band(1e3, 1e-3, 1e-5, 1e5, 1e2, (1e-3, 1e4))


def odd_features(mean: np.ndarray, deviation: np.ndarray, band: Band) -> np.ndarray:
    """Which features are out of the band."""
    sizes, varies = np.hypot(mean, deviation), deviation > _NOISE
    faint = (deviation < band.deviation) | (np.abs(mean) > band.offset * deviation)
    all_small = sizes.max(initial=0, where=varies) < band.main_feature
    return (sizes > band.feature) | (varies & (faint | all_small))


class RewardSizes:
    """Sums over the rewards so far. `add` is written to be compiled."""

    def __init__(self) -> None:
        self._sums = np.zeros(4)  # steps, those with a reward, their squares, and the largest

    def add(self, reward: float) -> bool:
        """Whether this reward is far larger than any before it."""
        sums, size = self._sums, abs(reward)
        sums[0] += 1
        if size == 0 or size >= OVERLOAD:  # a scale that suited that would hide all other rewards
            return False
        sums[1], sums[2], record = sums[1] + 1, sums[2] + size * size, size > 2 * sums[3]
        sums[3] = max(sums[3], size)
        return record

    @property
    def count(self) -> int:
        return int(self._sums[0])

    def scale(self, present: float, band: Band) -> float:
        """`present` if that keeps the rewards in the band, or else one that does."""
        steps, paid, squares, peak = self._sums.tolist()
        lowest, highest = band.peak_reward
        if not paid or (
            present * (squares / steps) ** 0.5 <= band.reward
            and lowest <= present * peak <= highest
        ):
            return present
        return min(_TYPICAL_REWARD / (squares / paid) ** 0.5, _LARGEST_REWARD / peak, 1e30)

    def clear(self) -> None:
        self._sums[:] = 0

    def state(self) -> np.ndarray:
        return self._sums

    def restore(self, state: StoredArray | np.ndarray) -> None:
        read_into(self._sums, state)
