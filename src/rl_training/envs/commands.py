"""A batch of the learner's actions in an environment's units, written into one array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.compiler.scalar.methods import compiled
from rl_training.spaces.actions import Actions
from rl_training.spaces.plain_actions import BoxActions, DiscreteActions


class Commands:
    """`fill` does what `decode_batch` does. It is compiled for a Discrete space or a real Box."""

    def __init__(self, actions: Actions, chosen: np.ndarray, out: np.ndarray) -> None:
        self._actions, self._chosen, self._out = actions, chosen, out.reshape(len(out), -1)
        self.fill: Callable[[], Any] = self._decode
        if (
            isinstance(actions, DiscreteActions)
            and actions.start is not None
            and out.dtype == np.int64
        ):
            self.fill = compiled(self._count_from, actions.start)
        elif (
            isinstance(actions, BoxActions)
            and out.dtype.kind == "f"
            and actions.low.dtype == out.dtype
        ):
            bounds = actions.half_range, actions.center, actions.low, actions.high
            self._half_range, self._center, self._low, self._high = map(np.ravel, bounds)
            self.fill = compiled(self._scale)

    def _decode(self) -> None:
        self._out[:] = self._actions.decode_batch(self._chosen).reshape(self._out.shape)

    def _count_from(self, start: int) -> None:
        for row in range(len(self._out)):
            self._out[row, 0] = int(self._chosen[row, 0]) + start

    def _scale(self) -> None:
        for row in range(len(self._out)):
            out = self._out[row]
            for at in range(len(out)):
                out[at] = self._chosen[row, at] * self._half_range[at]  # which rounds it
                out[at] = min(max(out[at] + self._center[at], self._low[at]), self._high[at])
