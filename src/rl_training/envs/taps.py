"""Listening inside a stack of wrappers. A tap takes the place of one layer's `step` or `reset`.

Another wrapper in that place would hide the attributes of the environment beneath it.
"""

from typing import Any

import numpy as np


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
        self.total = self.total + (reward if type(reward) is float else np.asarray(reward, float))
        return result


def _fingerprint(value: Any) -> Any:
    """It is equal for equal values, and does not change if they are changed in place."""
    if type(value) is int:
        return value
    if type(value) is not np.ndarray:
        if isinstance(value, dict):
            return {key: _fingerprint(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return [_fingerprint(part) for part in value]
        value = np.asarray(value)
    return value.tobytes() if value.ndim else value.item()


class Watch:
    """Notes in `changed` the name of a wrapper that does not pass on a reading or a command."""

    def __init__(self, layer: Any, changed: set[str]) -> None:
        self._name, self._changed = type(layer).__name__, changed
        self._outer_step, self._outer_reset = layer.step, layer.reset
        self._inner_step, self._inner_reset = layer.env.step, layer.env.reset
        layer.step, layer.reset = self._step, self._reset
        layer.env.step, layer.env.reset = self._step_beneath, self._reset_beneath
        self._steps, self._command = 0, None  # beneath it, in its own last step
        self._reading: Any = None

    def _step_beneath(self, action: Any) -> Any:
        self._steps, self._command = self._steps + 1, _fingerprint(action)
        result = self._inner_step(action)
        self._reading = _fingerprint(result[0])
        return result

    def _reset_beneath(self, **arguments: Any) -> Any:
        result = self._inner_reset(**arguments)
        self._reading = _fingerprint(result[0])
        return result

    def _step(self, action: Any) -> Any:
        self._steps = 0
        given, result = _fingerprint(action), self._outer_step(action)
        if (1, given, _fingerprint(result[0])) != (self._steps, self._command, self._reading):
            self._changed.add(self._name)
        return result

    def _reset(self, **arguments: Any) -> Any:
        result = self._outer_reset(**arguments)
        if _fingerprint(result[0]) != self._reading:
            self._changed.add(self._name)
        return result
