"""Atari games without preprocessing: seen through their RAM, or played with a joystick's angle."""

from typing import Any

import gymnasium
import numpy as np


class PlainGame(gymnasium.Wrapper):
    """The game as its id defines it, with a seeded reset that does not load the ROM again.

    `env` must skip no frames and have no sticky actions. Both are done here, because ALE's own
    generator can be seeded only by loading the ROM.
    """

    def __init__(self, env: gymnasium.Env, frameskip: Any, sticky: float) -> None:
        super().__init__(env)
        env.reset(seed=0)
        self._ale = env.unwrapped.ale  # type: ignore[attr-defined]
        self._power_on = self._ale.cloneState(include_rng=True)
        self._skips = range(*frameskip) if np.ndim(frameskip) else range(frameskip, frameskip + 1)
        if not self._skips or self._skips[0] < 1:
            raise ValueError(f"frameskip must be at least 1, or a range from there: {frameskip}")
        self._sticky, self._rng = sticky, np.random.default_rng()
        box = isinstance(env.action_space, gymnasium.spaces.Box)
        self._held = self._idle = np.zeros(3, np.float32) if box else 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._ale.restoreState(self._power_on)
        self._held = self._idle
        return self.env.reset()

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self._skips[self._rng.integers(len(self._skips))]):
            if self._rng.random() >= self._sticky:
                self._held = action
            obs, reward, terminated, truncated, info = self.env.step(self._held)
            total += float(reward)
        return obs, total, terminated, truncated, info
