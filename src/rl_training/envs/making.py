"""Environments from an id or from the user's own function."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium

from rl_training.config.train import TrainConfig
from rl_training.envs.wrappers import wrap
from rl_training.errors import ConfigError, InputError, describe, suggest

EnvFactory = Callable[[], gymnasium.Env]

_ENV_ID = ("env_id",)
_EXTRAS = {"mujoco": "mujoco"}  # a word in Gymnasium's complaint, and the extra that ends it


def import_module(name: str, key: tuple[str, ...] = ()) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        raise ConfigError(f"Cannot import the module {name!r}. {describe(error)}", key) from error


def resolve_env_id(env_id: str, *, may_import: bool) -> str:
    """The registered spelling of `Id` or `module:Id`, with its version."""
    module, colon, name = env_id.rpartition(":")
    if colon and module not in sys.modules:
        if not may_import:
            raise InputError(
                f"This run's environment needs the module {module!r}, and modules that a "
                f"checkpoint names are never imported. If you trust it, add --import {module} "
                "(in Python, import it first)."
            )
        import_module(module, _ENV_ID)
    specs = gymnasium.registry
    matches = (
        [name] if name in specs else [found for found in specs if found.lower() == name.lower()]
    )
    if not matches:
        versions = [found for found in specs if found.lower().rpartition("-v")[0] == name.lower()]
        matches = sorted(versions, key=lambda found: specs[found].version or 0, reverse=True)
    if not matches:
        raise ConfigError(
            f"env_id: there is no environment {name!r}. {suggest(name, specs)} "
            "If a module of yours registers it, add --import MODULE.",
            _ENV_ID,
        )
    return module + colon + matches[0]


@dataclass(frozen=True)
class EnvMaker:
    """Makes a config's environment, or calls `factory` in its place, and applies the wrappers."""

    config: TrainConfig
    factory: EnvFactory | None = None

    def __post_init__(self) -> None:
        if self.factory is not None and not callable(self.factory):
            raise InputError(
                f"env and eval_env take a function that returns a new environment, not a "
                f"{type(self.factory).__name__}. Write env=MyEnv or env=lambda: make(...)."
            )

    def __call__(self) -> gymnasium.Env:
        env = self._registered() if self.factory is None else self.factory()
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"The env function must return one gymnasium.Env, not a {type(env).__name__}."
            )
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gymnasium.Space):
                raise InputError(f"The environment must set {space} to a Gymnasium space.")
        return wrap(env, self.config.wrappers)

    def _registered(self) -> gymnasium.Env:
        if self.config.env_id is None:
            raise InputError(
                "This run's environment came from a Python function. Pass it again: "
                "rl_training.load(path, env=make_env)."
            )
        name = resolve_env_id(self.config.env_id, may_import=False).rpartition(":")[2]
        try:
            # Every step is checked by the run itself.
            return gymnasium.make(name, **{"disable_env_checker": True, **self.config.env_kwargs})
        except Exception as error:
            if isinstance(error, gymnasium.error.DependencyNotInstalled):
                for word, extra in _EXTRAS.items():
                    if word in str(error).lower():
                        raise ConfigError(
                            f"{name} needs the {extra} extra. In a clone of rl-training, run: "
                            f'pip install ".[{extra}]"'
                        ) from error
            key = ("env_kwargs",) if self.config.env_kwargs else _ENV_ID
            raise ConfigError(f"Cannot make {name}. {describe(error)}", key) from error


def time_limit(env: gymnasium.Env) -> int | None:
    """The most steps that an episode can have, if the environment declares it."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
