"""Environments from an id or from the user's own function."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rl_training.config.conventions import CURRENT, Conventions
from rl_training.config.train import AtariSettings, TrainConfig
from rl_training.envs.faults import is_from_signal, located
from rl_training.envs.layers import layers_of
from rl_training.envs.layers import spaces_of as spaces_of
from rl_training.envs.monitor import Monitor, VectorMonitor, monitored
from rl_training.envs.scoring import Scoring
from rl_training.envs.suites import FreshMinAtar, PlainGame, is_ale, is_atari, register_suite_of
from rl_training.envs.tensor import TensorEnv
from rl_training.envs.wrappers import Wrapper, look_up, wrap
from rl_training.envs.wrapping import Surface, Wrapping, wrapping_of
from rl_training.errors import ConfigError, InputError, missing_extra, suggest
from rl_training.spaces.names import declared_names

AnyEnv = gymnasium.Env | VectorEnv
EnvFactory = Callable[[], AnyEnv]

_ENV_ID = ("env_id",)
_SURFACE = "rl_training_surface"  # the attribute of an environment that has its `Surface`
_DEPTH = "rl_training_depth"  # and the one with the number of layers around the bare one
_ATARI_KEYS = {"frameskip": "frame_skip", "repeat_action_probability": "sticky_actions"}  # ALE's
# A word in the complaint of a missing package, and the extra that has it.
_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "pygame": "box2d", "cv2": "atari"}


def import_module(name: str, key: tuple[str, ...] = ()) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        raise ConfigError(f"Cannot import the module {name!r}. {located(error)}", key) from error


def _matches(name: str) -> list[str]:
    """The ids that are `name` in another letter case or with a version, the newest first."""
    specs, name = gymnasium.registry, name.lower()
    found = [known for known in specs if name in (known.lower(), known.lower().rpartition("-v")[0])]
    return sorted(found, key=lambda known: specs[known].version or 0, reverse=True)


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
    if name not in gymnasium.registry and not _matches(name):
        register_suite_of(name)
    matches, specs = [name] if name in gymnasium.registry else _matches(name), gymnasium.registry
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
    is_task: bool = False  # whether `factory` is an `eval_env`, which says what is to be scored
    conventions: Conventions = CURRENT
    without: tuple[type, ...] = ()  # kinds of the config's wrappers that are left off

    def __post_init__(self) -> None:
        if self.factory is not None and not callable(self.factory):
            raise InputError(
                f"env and eval_env take a function that returns a new environment, not a "
                f"{type(self.factory).__name__}. Write env=MyEnv or env=lambda: make(...)."
            )

    def function(self, training: bool = False) -> Callable[[], Any]:
        """One that another process can call too. An id gives a single copy, but for `training`."""
        factory, config = self.factory, self.config
        if factory is None:  # names are looked up here, where they have been registered
            if config.env_id is None:
                cause = "This run's environment came from a Python function. Pass it again"
                if config.dataset is not None:
                    cause = "This run has a dataset and no env_id, so it can only "
                    cause += " make its offline_updates. To take steps, pass an environment"
                raise InputError(f"{cause}: rl_training.load(path, env=make_env).")
            spec = spec_of(config.env_id)
            vector = config.vectorized and (training or spec.entry_point is None)
            copies = config.num_envs if vector else None
            atari = config.atari
            if atari is not None and training:  # exploration serves the ball there
                atari = atari.replace(fire_after_life_loss=False)
            factory = functools.partial(_registered, spec, config.env_kwargs, atari, copies)
        how = look_up(config.wrappers), self.is_task, self.conventions, self.without
        return functools.partial(_wrapped, factory, *how, config.backend)

    def __call__(self) -> Any:
        return self.function()()


def require_single(env: AnyEnv) -> gymnasium.Env:
    if isinstance(env, VectorEnv):
        raise InputError("This needs a single environment, and there is only a vector environment.")
    return env


def _surface(env: AnyEnv, bare: AnyEnv, wrapping: Wrapping) -> Surface:
    statistics = env.statistics() if isinstance(env, Monitor | VectorMonitor) else None
    limits = time_limit(env), time_limit(bare)
    names = declared_names(bare.metadata or {}, *spaces_of(bare))
    return Surface(spaces_of(env), spaces_of(bare), *limits, wrapping, statistics, names)


def surface_of(env: AnyEnv) -> Surface:
    """An environment that no `EnvMaker` has made counts as bare."""
    return vars(env).get(_SURFACE) or _surface(env, env, Wrapping())


def bare_of(env: gymnasium.Env) -> gymnasium.Env:
    """What the id or the function made, beneath the config's wrappers."""
    layers = layers_of(env)[: vars(env).get(_DEPTH, 0)]
    return layers[-1].env if layers else env


def _wrapped(
    factory: EnvFactory,
    wrappers: list[Wrapper],
    is_task: bool,
    conventions: Conventions,
    without: tuple[type, ...],
    backend: str,
) -> AnyEnv:
    try:
        env = factory()
    except SystemExit as error:
        if is_from_signal(error):
            raise
        raise InputError(f"Cannot make the environment. {located(error)}") from error
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise InputError(
            "The env function must return a gymnasium.Env or a gymnasium.vector.VectorEnv, "
            f"not a {type(env).__name__}."
        )
    spaces_of(bare := env)
    if isinstance(env.unwrapped, TensorEnv) and backend != "auto":
        env.unwrapped.backend = backend
    env = wrap(bare, wrappers, conventions, without)
    wrapping = wrapping_of(env, bare)
    env = monitored(env, bare, Scoring(env, bare, is_task, conventions))
    vars(env)[_SURFACE] = _surface(env, bare, wrapping)
    vars(env)[_DEPTH] = len(layers_of(env, bare))
    return env


def _game(spec: EnvSpec, kwargs: dict[str, Any], atari: AtariSettings | None) -> gymnasium.Env:
    """An Atari game whose skipped frames and sticky actions come from a generator of ours."""
    raw: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0}
    raw["max_episode_steps"] = -1  # it would count frames
    env = gymnasium.make(spec, **kwargs | raw)
    if atari is None:
        asked = {"frameskip": 4, "repeat_action_probability": 0.25} | spec.kwargs | kwargs
        env = PlainGame(env, asked["frameskip"], asked["repeat_action_probability"])
    else:
        from rl_training.envs.atari import AtariGame

        env = AtariGame(env, atari)
    limit = kwargs.get("max_episode_steps")
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def _registered(
    spec: EnvSpec, kwargs: dict[str, Any], atari: AtariSettings | None, copies: int | None
) -> AnyEnv:
    unchecked = {"disable_env_checker": True, **kwargs}  # the run checks every step itself
    try:
        if copies is not None:
            return gymnasium.make_vec(spec, copies, "vector_entry_point", **kwargs)
        if is_ale(spec):
            return _game(spec, unchecked, atari)
        env = gymnasium.make(spec, **unchecked)
    except ConfigError:
        raise
    except Exception as error:
        if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
            for word, extra in _EXTRAS.items():
                if word in str(error).lower():
                    raise missing_extra(spec.id, extra) from error
        key = ("env_kwargs",) if kwargs else _ENV_ID
        raise ConfigError(f"Cannot make {spec.id}. {located(error)}", key) from error
    return FreshMinAtar(env) if str(spec.entry_point).startswith("minatar") else env


def spec_of(env_id: str) -> EnvSpec:
    return gymnasium.registry[resolve_env_id(env_id, may_import=False).rpartition(":")[2]]


def with_environment_resolved(config: TrainConfig, *, may_import: bool) -> TrainConfig:
    """`config` with `env_id` as it is registered, and with every `atari` key if it is a game."""
    if not config.env_id:
        raise config.error("env_id", "is required, such as `env_id: CartPole-v1`.")
    env_id = resolve_env_id(config.env_id, may_import=may_import)
    spec, atari = spec_of(env_id), config.atari
    if config.vectorized and (spec.vector_entry_point is None or is_atari(spec, config.env_kwargs)):
        cause = "has its own preprocessing" if spec.vector_entry_point else "is not registered"
        raise config.error(
            "vectorized",
            f"cannot be used: a vector environment for {env_id} {cause}. Remove it, and num_envs "
            "copies are stepped in turn, side by side with subprocess_envs, or as one batch if it "
            "is a TensorEnv.",
        )
    if not config.vectorized and spec.entry_point is None:
        raise config.error("env_id", "is a vector environment alone. Set vectorized: true.")
    if is_atari(spec, config.env_kwargs):
        for theirs, ours in _ATARI_KEYS.items():
            if theirs in config.env_kwargs:
                raise config.error("env_kwargs", f"has {theirs}. Set atari.{ours} in its place.")
        atari = atari or AtariSettings()
        if atari.fire_after_life_loss is None:
            atari = atari.replace(fire_after_life_loss=atari.fire_on_reset)
        if atari.sticky_actions is None:
            atari = atari.replace(sticky_actions=spec.kwargs.get("repeat_action_probability", 0.25))
    elif atari is not None:
        raise config.error("atari", f"would be ignored, because {env_id} shows no Atari screen.")
    return config.replace(env_id=env_id, atari=atari)


def time_limit(env: AnyEnv) -> int | None:
    """The most steps that an episode can have, if the environment declares it."""
    if isinstance(env, VectorEnv):
        spec = env.unwrapped.spec
        owners = (env.unwrapped, spec, getattr(spec, "config", None))  # the last is EnvPool's
        return next(filter(None, (getattr(x, "max_episode_steps", None) for x in owners)), None)
    own = env.unwrapped.max_episode_steps if isinstance(env.unwrapped, TensorEnv) else None
    while isinstance(env, gymnasium.Wrapper):
        if limit := vars(env).get("max_episode_steps") or vars(env).get("_max_episode_steps"):
            # The second is TimeLimit's, which an environment without a spec hides.
            return min(limit, own or limit)
        env = env.env
    return own
