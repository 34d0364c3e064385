"""Families of environments that are registered on first use, and what each needs to repeat."""

import importlib
import re
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rl_training.errors import missing_extra

_SUITES = {  # by how their ids begin: the module that registers them, and the extra that has it
    "minatar/": ("minatar.gym", "minatar"),
    "popgym-": ("popgym", "popgym"),
    "dm_control/": ("shimmy.dm_control_compatibility", "dm-control"),
    "tensor/": ("rl_training.envs.tensor_tasks", ""),
}
_ATARI_ID = re.compile(r"ale/.*|.*noframeskip.*", re.IGNORECASE)


def register_suite_of(name: str) -> None:
    """Import the package that would register `name`. The packages are a fixed list."""
    found = (suite for prefix, suite in _SUITES.items() if name.lower().startswith(prefix))
    module, extra = next(found, ("ale_py", "atari"))  # Atari has ids of many forms
    try:
        package = importlib.import_module(module)
    except ImportError:
        if extra == "atari" and not _ATARI_ID.fullmatch(name):
            return
        raise missing_extra(name, extra) from None
    if extra == "minatar" and "MinAtar/Breakout-v1" not in gymnasium.registry:
        package.register_envs()


def is_ale(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py")


def is_atari(spec: EnvSpec, env_kwargs: dict[str, Any]) -> bool:
    """Whether this is an Atari game that is seen through its screen and played with buttons."""
    kwargs = spec.kwargs | env_kwargs
    usual = kwargs.get("obs_type") != "ram" and not kwargs.get("continuous")
    return usual and is_ale(spec)


class PlainGame(gymnasium.Wrapper):
    """An Atari game as its id defines it, with a seeded reset that does not load the ROM again.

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


class FreshMinAtar(gymnasium.Wrapper):
    """MinAtar lets a sticky action carry over a reset, and then a seed does not decide a game."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return super().reset(seed=seed, options=options)
