"""Families of environments that live in other packages, and the extra that installs each."""

import importlib
import re
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rl_training.errors import missing_extra

_ATARI_ID = re.compile(r"ale/.*|.*noframeskip.*", re.IGNORECASE)


def register_suite_of(name: str) -> None:
    """Import the package that would register `name`. The packages are a fixed list."""
    lower = name.lower()
    if lower.startswith("minatar/"):
        module, extra = "minatar.gym", "minatar"
    elif lower.startswith("popgym-"):
        module, extra = "popgym", "popgym"
    else:  # Atari has ids of many forms
        module, extra = "ale_py", "atari"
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


class FreshMinAtar(gymnasium.Wrapper):
    """MinAtar lets a sticky action carry over a reset, and then a seed does not decide a game."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return super().reset(seed=seed, options=options)
