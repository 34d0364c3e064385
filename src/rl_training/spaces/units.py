"""Whether a task's features and rewards are near enough to unit size to be learned as they are.

Gymnasium's classic control, Box2D and MuJoCo tasks are, apart from Humanoid's contact forces and
MountainCarContinuous's rewards. So the papers' settings keep their behaviour on them.
"""

from typing import NamedTuple

import numpy as np

from rl_training.storage.tree import StoredArray, read_into

OVERLOAD = 1e30  # a reward beyond this is no reward, but an instrument's code for a fault
CONSTANT = 5e-7  # a feature whose range is below this share of its size has not varied
_NOISE = 1e-12  # a range below this is a simulator's rounding
_UNIT = 1.5  # an offset up to this does no harm
_TYPICAL_REWARD = 3.0  # once scaled: between CartPole's 1 and Pendulum's 7
_LARGEST_REWARD = 100.0  # once scaled, where rare rewards are far above the typical one


class Band(NamedTuple):
    """Sizes that need no scaling. A size is a root mean square."""

    feature: float  # the largest size of any feature
    peak_feature: float  # the least that the largest value of all may be
    span: float  # the least range of any feature that varies
    offset: float  # the largest size of any feature, over its range
    reward: float  # the largest size of the rewards
    peak_reward: tuple[float, float]  # the range of the largest reward


NEAR = Band(20.0, 0.4, 0.01, 50.0, 30.0, (0.3, 1e3))
WIDE = Band(1e3, 1e-3, 1e-5, 1e4, 1e2, (1e-3, 1e4))  # for a few steps, which show little
# For networks that have long learned on the unscaled features.
LATE = WIDE._replace(peak_feature=0.0, span=0.0, offset=1e30)


def odd_features(
    sizes: np.ndarray, lowest: np.ndarray, highest: np.ndarray, band: Band
) -> np.ndarray:
    """Which features are out of the band. Ranges judge the small ones, so a rare flag is not."""
    spans, peaks = highest - lowest, np.maximum(highest, -lowest)
    varies = spans > np.maximum(_NOISE, CONSTANT * sizes)
    faint = (spans < band.span) | (sizes > np.maximum(band.offset * spans, _UNIT))
    all_small = peaks.max(initial=0, where=varies) < band.peak_feature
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
        is_near = paid and present * (squares / steps) ** 0.5 <= band.reward
        if not paid or (is_near and lowest <= present * peak <= highest):
            return present
        return min(_TYPICAL_REWARD / (squares / paid) ** 0.5, _LARGEST_REWARD / peak, 1e30)

    def state(self) -> np.ndarray:
        return self._sums

    def restore(self, state: StoredArray | np.ndarray) -> None:
        read_into(self._sums, state)
