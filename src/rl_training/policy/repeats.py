"""Exploration noise that persists over steps (Dabney, Ostrovski and Barreto, 2021)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.scalar.methods import compiled
from rl_training.storage.tree import Tree, read, read_into


def _keep_rows(values: np.ndarray, draws: np.ndarray, fresh: np.ndarray) -> None:
    for row in range(len(fresh)):
        for at in range(len(values[row])):
            if fresh[row]:
                values[row, at] = draws[row, at]
            draws[row, at] = values[row, at]


class _Held:
    """The draws that are held for one purpose. `keep` is written to be compiled."""

    def __init__(self, fresh: np.ndarray) -> None:
        self._fresh = fresh
        self.values: np.ndarray | None = None
        self.draws: np.ndarray | None = None  # the array that `_keep` works on

    def keep(self, draws: np.ndarray) -> np.ndarray:
        if current(self.draws) is not draws:
            self._follow(draws)
        current(self._keep)()
        return draws

    @in_python
    def _follow(self, draws: np.ndarray) -> None:
        if self.values is None or self.values.shape != draws.shape:
            self.values = draws.astype(np.float32)
        rows = (x.reshape(len(self._fresh), -1) for x in (self.values, draws))
        bind: Any = compiled if draws.dtype in (np.float32, np.float64) else functools.partial
        self.draws, self._keep = draws, bind(_keep_rows, *rows, self._fresh)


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
        self._purposes: dict[str, _Held] = {}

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

    def holding(self, purpose: str) -> Callable[[np.ndarray], np.ndarray]:
        """What puts earlier draws back into the rows of an array that are not due for new ones."""
        return self._purposes.setdefault(purpose, _Held(self._fresh)).keep

    def state(self) -> Tree:
        held = {name: one.values for name, one in self._purposes.items() if one.values is not None}
        return {"left": self.left, "held": held}

    def restore(self, state: Tree) -> None:
        read_into(self.left, state["left"])
        for name in [*self._purposes, *state["held"]]:
            saved, held = (
                state["held"].get(name),
                self._purposes.setdefault(name, _Held(self._fresh)),
            )
            held.values, held.draws = None if saved is None else read(saved, saved.shape), None
