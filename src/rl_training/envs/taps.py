"""Listening inside a stack of wrappers. A tap takes the place of one layer's `step` or `reset`.

Another wrapper in that place would hide the attributes of the environment beneath it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

_NUMBERS = (float, np.floating, int, np.integer)


def as_reward(reward: Any) -> Any:
    """A float if it is one number, since that is far quicker to add and compare, or an array."""
    return float(reward) if isinstance(reward, _NUMBERS) else np.asarray(reward, float)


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


class Tap:
    """Sums the rewards that `env` gives. If it is `watched`, it notes what passes through too."""

    def __init__(self, env: Any) -> None:
        self._step, env.step = env.step, self.step
        self.total: Any = 0.0
        self.sums = self.watched = False
        self.steps = 0
        self.command: Any = None
        self.reading: Any = None

    @classmethod
    def on(cls, env: Any) -> "Tap":
        found = getattr(env.step, "__self__", None)
        return found if isinstance(found, cls) else cls(env)

    @classmethod
    def on_rewards(cls, env: Any) -> "Tap":
        (tap := cls.on(env)).sums = True
        return tap

    def step(self, action: Any) -> Any:
        """The usual types are taken here, because a call would take as long as all the rest."""
        if self.watched:
            self.steps += 1
            self.command = action if type(action) is int else _fingerprint(action)
        result = self._step(action)
        if self.watched:
            obs = result[0]
            self.reading = obs.tobytes() if type(obs) is ndarray and obs.ndim else _fingerprint(obs)
        if self.sums:
            reward = result[1]
            self.total = self.total + (reward if type(reward) is float else as_reward(reward))
        return result


class Watch:
    """Notes in `changed` the name of a wrapper that does not pass on a reading or a command."""

    def __init__(self, layer: Any, changed: set[str]) -> None:
        self._name, self._changed, self.beneath = type(layer).__name__, changed, Tap.on(layer.env)
        self.layer = layer
        # It is given the result if the reward is not passed on, or once anything has changed.
        self.on_unusual: Callable[[Any], Any] | None = None
        self._outer_step, self._outer_reset = layer.step, layer.reset
        self._inner_reset, self.beneath.watched = layer.env.reset, True
        layer.step, layer.reset, layer.env.reset = self._step, self._reset, self._reset_beneath

    def _reset_beneath(self, **arguments: Any) -> Any:
        result = self._inner_reset(**arguments)
        self.beneath.reading = _fingerprint(result[0])
        return result

    def _step(self, action: Any) -> Any:
        beneath = self.beneath
        beneath.steps = 0
        if self.on_unusual:
            beneath.total = 0.0
        given = action if type(action) is int else _fingerprint(action)
        result = self._outer_step(action)
        obs = result[0]
        reading = obs.tobytes() if type(obs) is ndarray and obs.ndim else _fingerprint(obs)
        if beneath.steps != 1 or given != beneath.command or reading != beneath.reading:
            self._changed.add(self._name)
        if self.on_unusual:
            reward = result[1]
            if self._changed or type(reward) is not float or reward != beneath.total:
                return self.on_unusual(result)
        return result

    def _reset(self, **arguments: Any) -> Any:
        result = self._outer_reset(**arguments)
        if _fingerprint(result[0]) != self.beneath.reading:
            self._changed.add(self._name)
        return result
