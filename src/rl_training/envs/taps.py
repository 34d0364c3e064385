"""Listening inside a stack of wrappers. A tap takes the place of one layer's `step` or `reset`.

Another wrapper in that place would hide the attributes of the environment beneath it.
"""

from typing import Any

import numpy as np
from numpy import ndarray

_NUMBERS = (float, np.floating, int, np.integer)


def as_reward(reward: Any) -> Any:
    """A float if it is one number, since that is far quicker to add and compare, or an array."""
    return float(reward) if isinstance(reward, _NUMBERS) else np.asarray(reward, float)


class RewardTap:
    """Sums the rewards that `env` gives."""

    def __init__(self, env: Any) -> None:
        self._step, env.step = env.step, self
        self.total: Any = 0.0

    @classmethod
    def on(cls, env: Any) -> "RewardTap":
        return env.step if isinstance(env.step, cls) else cls(env)

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        reward = result[1]
        self.total = self.total + (reward if type(reward) is float else as_reward(reward))
        return result


def _fingerprint(value: Any) -> Any:
    """It is equal for equal values, and does not change if they are changed in place."""
    if (kind := type(value)) is ndarray:
        return value.tobytes() if value.ndim else value.item()
    if kind is int:
        return value
    if isinstance(value, dict):
        return {key: _fingerprint(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return [_fingerprint(part) for part in value]
    return _fingerprint(np.asarray(value))


class Watch:
    """Notes in `changed` the name of a wrapper that does not pass on a reading or a command."""

    def __init__(self, layer: Any, changed: set[str]) -> None:
        self._name, self._changed = type(layer).__name__, changed
        self._outer_step, self._outer_reset = layer.step, layer.reset
        self._inner_step, self._inner_reset = layer.env.step, layer.env.reset
        layer.step, layer.reset = self._step, self._reset
        layer.env.step, layer.env.reset = self._step_beneath, self._reset_beneath
        self._steps = 0  # beneath it, in its own last step
        self._command: Any = None
        self._reading: Any = None

    def _step_beneath(self, action: Any) -> Any:
        self._steps += 1
        self._command = action if type(action) is int else _fingerprint(action)
        result = self._inner_step(action)
        self._reading = _fingerprint(result[0])
        return result

    def _reset_beneath(self, **arguments: Any) -> Any:
        result = self._inner_reset(**arguments)
        self._reading = _fingerprint(result[0])
        return result

    def _step(self, action: Any) -> Any:
        self._steps = 0
        given = action if type(action) is int else _fingerprint(action)
        result = self._outer_step(action)
        if self._steps != 1 or given != self._command or _fingerprint(result[0]) != self._reading:
            self._changed.add(self._name)
        return result

    def _reset(self, **arguments: Any) -> Any:
        result = self._outer_reset(**arguments)
        if _fingerprint(result[0]) != self._reading:
            self._changed.add(self._name)
        return result
