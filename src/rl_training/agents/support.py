"""Noticing returns that a categorical value distribution cannot represent."""

import math
import statistics

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.config.settings import Atoms

_WINDOW = 2_000  # an endless episode is looked at this many steps at a time
_FOUND, _ROW, _LENGTH = range(3)


def _outward(value: float) -> float:
    """`value` rounded away from 0 to two digits."""
    if not value or math.isinf(value):
        return value or 0.0
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return math.copysign(math.ceil(round(abs(value) / unit, 6)) * unit, value)


class SupportWatch:
    """Keeps the first episode with a discounted return more than half an atom outside the support.

    `add` and `forget` are written to be compiled.
    """

    def __init__(self, atoms: Atoms, rows: int) -> None:
        self._v_min = -math.inf if atoms.v_min == "auto" else atoms.v_min
        self._v_max = math.inf if atoms.v_max == "auto" else atoms.v_max
        self._gamma, width = float(atoms.gamma), self._v_max - self._v_min
        self._margin = width / (atoms.n_atom - 1) / 2 if math.isfinite(width) else 0.0
        self._rewards, self._lengths = (
            np.zeros((rows, _WINDOW), np.float32),
            np.zeros(rows, np.int64),
        )
        self._found, self._returns = counters(3), np.zeros(3)  # the lowest, the highest, the one

    def add(self, row: int, reward: float, terminated: bool, ended: bool) -> None:
        if self._found[_FOUND]:
            return
        length = self._lengths[row] + 1
        self._rewards[row, length - 1], self._lengths[row] = reward, length
        if not (terminated or ended or length == _WINDOW):
            return
        value, lowest, highest, self._lengths[row] = 0.0, math.inf, -math.inf, 0
        for back in range(length):
            value = self._rewards[row, length - 1 - back] + self._gamma * value
            lowest, highest = min(lowest, value), max(highest, value)
        # What would have followed a cut episode is unknown, so it counts only on its far side.
        too_low = lowest < self._v_min - self._margin and (terminated or lowest < 0)
        if too_low or (highest > self._v_max + self._margin and (terminated or highest > 0)):
            self._found[_FOUND], self._found[_ROW], self._found[_LENGTH] = 1, row, length
            self._returns[0], self._returns[1] = lowest, highest
            self._returns[2] = lowest if too_low else highest

    def forget(self, row: int) -> None:
        self._lengths[row] = 0

    def advice(self) -> str | None:
        if not self._found[_FOUND]:
            return None
        rewards = self._rewards[self._found[_ROW], : self._found[_LENGTH]].tolist()
        (lowest, highest, outside), v_min, v_max = self._returns, self._v_min, self._v_max
        # Early episodes can be short: allow for the typical reward going on for ever.
        endless = self._gamma < 1 and len(rewards) > 2
        steady = statistics.median(rewards) / (1 - self._gamma) if endless else 0.0
        low, high = _outward(min(lowest, steady, v_min)), _outward(max(highest, steady, v_max))
        ends = [f"{end:g}" if math.isfinite(end) else "auto" for end in (v_min, v_max, low, high)]
        return (
            f"A discounted return of {outside:.4g} lies outside "
            f"[v_min, v_max] = [{ends[0]}, {ends[1]}], so values are clipped and learning "
            f"suffers. Try v_min={ends[2]} and v_max={ends[3]}. Either can be auto."
        )
