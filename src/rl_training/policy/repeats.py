"""Exploration noise that persists over steps (Dabney, Ostrovski and Barreto, 2021)."""

import functools
from collections.abc import Callable

import numpy as np

from rl_training.compiler.scalar.methods import compiled
from rl_training.storage.tree import Tree, read, read_into


class Repeats:
    """Each row keeps its random numbers for k steps, with a chance that goes as 1 / k ** 2.

    At any one step they are distributed just as fresh ones would be. With `ages`, only the steps
    at which a row decides count.
    """

    def __init__(
        self, longest: int, rows: int, rng: np.random.Generator, ages: np.ndarray | None = None
    ) -> None:
        self._ages = ages
        chances = (1.0 / np.arange(1, longest + 1) ** 2).cumsum()
        self._chances, self._rng = chances / chances[-1], rng
        self.left = np.zeros(rows, np.int64)  # steps, with this one
        self._fresh = np.zeros(rows, bool)
        self._held: dict[str, np.ndarray] = {}

    def _advance_rows(self) -> None:
        for row in range(len(self.left)):
            if self._ages is None or not self._ages[row]:
                self.left[row] -= 1
            self._fresh[row] = self.left[row] <= 0
            if self._fresh[row]:
                point, steps = self._rng.random(), 1
                while self._chances[steps - 1] < point:
                    steps += 1
                self.left[row] = steps

    @functools.cached_property
    def advance(self) -> Callable[[], int]:
        """Call it once before each step's draws."""
        return compiled(self._advance_rows)

    def hold(self, purpose: str, draws: np.ndarray) -> np.ndarray:
        """`draws` in the rows that are due for new ones, and the earlier ones in the others."""
        held = self._held.get(purpose)
        if held is None or held.shape != draws.shape:
            held = self._held[purpose] = draws.astype(np.float32)
        else:
            np.copyto(held.T, draws.T, where=self._fresh)
        return held

    def state(self) -> Tree:
        return {"left": self.left, "held": self._held}

    def restore(self, state: Tree) -> None:
        read_into(self.left, state["left"])
        self._held = {name: read(held, held.shape).copy() for name, held in state["held"].items()}
