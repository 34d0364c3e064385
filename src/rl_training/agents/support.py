"""Noticing returns that a categorical value distribution cannot represent."""

import math
import statistics

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.config.settings import Atoms
from rl_training.replay.returns import HIGHEST, LOWEST, ReturnScan

_ROW, _LENGTH = range(2)


def _outward(value: float) -> float:
    """`value` rounded away from 0 to two digits."""
    if not value or math.isinf(value):
        return value or 0.0
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return math.copysign(math.ceil(round(abs(value) / unit, 6)) * unit, value)


class SupportWatch:
    """Keeps the first episode with a discounted return more than half an atom outside the support.

    `add`, `begin` and `has_advice` are written to be compiled.
    """

    def __init__(self, atoms: Atoms, rows: int) -> None:
        self._v_min = -math.inf if atoms.v_min == "auto" else atoms.v_min
        self._v_max = math.inf if atoms.v_max == "auto" else atoms.v_max
        self._gamma, width = float(atoms.gamma), self._v_max - self._v_min
        self._margin = width / (atoms.n_atom - 1) / 2 if math.isfinite(width) else 0.0
        self._scan = ReturnScan(atoms.gamma, rows, 2_000)
        self._found, self._outside = counters(2), np.zeros(1)  # that episode, and that return

    def add(self, row: int, reward: float, terminated: bool, ended: bool) -> None:
        length = 0
        if not self._found[_LENGTH]:
            length = self._scan.add(row, reward, terminated or ended)
        if not length:
            return
        lowest, highest = self._scan.extremes[LOWEST], self._scan.extremes[HIGHEST]
        # What would have followed a cut episode is unknown, so it counts only on its far side.
        too_low = lowest < self._v_min - self._margin and (terminated or lowest < 0)
        if too_low or (highest > self._v_max + self._margin and (terminated or highest > 0)):
            self._found[_ROW], self._found[_LENGTH] = row, length
            self._outside[0] = lowest if too_low else highest

    def begin(self, row: int) -> None:
        self._scan.lengths[row] = 0

    def has_advice(self) -> bool:
        return self._found[_LENGTH] > 0

    def advice(self) -> str | None:
        if not self.has_advice():
            return None
        rewards = self._scan.rewards[self._found[_ROW], : self._found[_LENGTH]].tolist()
        (lowest, highest), v_min, v_max = self._scan.extremes, self._v_min, self._v_max
        # Early episodes can be short: allow for the typical reward going on for ever.
        endless = self._gamma < 1 and len(rewards) > 2
        steady = statistics.median(rewards) / (1 - self._gamma) if endless else 0.0
        low, high = _outward(min(lowest, steady, v_min)), _outward(max(highest, steady, v_max))
        ends = [f"{end:g}" if math.isfinite(end) else "auto" for end in (v_min, v_max, low, high)]
        return (
            f"A discounted return of {self._outside[0]:.4g} lies outside "
            f"[v_min, v_max] = [{ends[0]}, {ends[1]}], so values are clipped and learning "
            f"suffers. Try v_min={ends[2]} and v_max={ends[3]}. Either can be auto."
        )
