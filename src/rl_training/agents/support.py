"""Noticing returns that a categorical value distribution cannot represent."""

import math
import statistics
from collections import defaultdict

from rl_training.errors import warn

_WINDOW = 2_000  # an endless episode is looked at this many steps at a time


def _outward(value: float) -> float:
    """`value` rounded away from 0 to two digits."""
    if not value:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return math.copysign(math.ceil(round(abs(value) / unit, 6)) * unit, value)


class SupportWatch:
    """Warns once if a discounted return lies more than half an atom outside the support."""

    def __init__(self, atoms: list[float], gamma: float) -> None:
        self._atoms, self._gamma = atoms, gamma
        self._rewards: defaultdict[int, list[float]] = defaultdict(list)
        self.warned = False

    def add(self, row: int, reward: float, terminated: bool, truncated: bool) -> None:
        if self.warned:
            return
        rewards = self._rewards[row]
        rewards.append(reward)
        if terminated or truncated or len(rewards) == _WINDOW:
            self._check(self._rewards.pop(row), terminated)

    def forget(self, row: int) -> None:
        self._rewards.pop(row, None)

    def _check(self, rewards: list[float], terminated: bool) -> None:
        returns, value = [], 0.0
        for reward in reversed(rewards):
            value = reward + self._gamma * value
            returns.append(value)
        lowest, highest = min(returns), max(returns)
        v_min, v_max = self._atoms[0], self._atoms[-1]
        margin = (self._atoms[1] - v_min) / 2
        # What would have followed a cut episode is unknown, so it counts only on its far side.
        too_low = lowest < v_min - margin and (terminated or lowest < 0)
        too_high = highest > v_max + margin and (terminated or highest > 0)
        if not too_low and not too_high:
            return
        self.warned = True
        # Early episodes can be short: allow for the typical reward going on for ever.
        endless = self._gamma < 1 and len(rewards) > 2
        steady = statistics.median(rewards) / (1 - self._gamma) if endless else 0.0
        low, high = _outward(min(lowest, steady, v_min)), _outward(max(highest, steady, v_max))
        warn(
            f"A discounted return of {lowest if too_low else highest:.4g} lies outside "
            f"[v_min, v_max] = [{v_min:g}, {v_max:g}], so values are clipped and learning "
            f"suffers. Try v_min={low:g} and v_max={high:g}."
        )
