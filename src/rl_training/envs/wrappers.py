"""The wrappers that a config may name. Checkpoints hold configs, so none of them writes files."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rl_training.config.conventions import Conventions
from rl_training.envs.faults import located
from rl_training.envs.layers import OF_REWARDS, TRANSPARENT, CopiedObservation, is_transparent
from rl_training.errors import ConfigError, InputError, suggest

_NAMES = """ClipReward DelayObservation FilterObservation FlattenObservation FrameStackObservation
    MaxAndSkipObservation NormalizeObservation NormalizeReward RescaleAction RescaleObservation
    StickyAction TimeAwareObservation TimeLimit"""
_WRAPPERS = {name: getattr(gymnasium.wrappers, name) for name in _NAMES.split()}
_QUEUEING = (_WRAPPERS["DelayObservation"], _WRAPPERS["FrameStackObservation"])


def _registered(name: str) -> Any:
    return {known.lower(): factory for known, factory in _WRAPPERS.items()}.get(name.lower())


def _is_of(factory: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(factory, type) and issubclass(factory, kinds)


def register_wrapper(name: str, factory: Callable[..., gymnasium.Env]) -> None:
    """Let configs name a wrapper of your own under `wrappers`.

    A checkpoint holds only the name, so register it again before you load one.

    Args:
        name: The name in configs. Letter case makes no difference.
        factory: A class or function. `factory(env, **kwargs)` returns the wrapped environment.

    Examples:
        >>> register_wrapper("DeadBand", DeadBand)
        >>> TD3(env_id="Pendulum-v1", wrappers=[{"DeadBand": {"width": 0.1}}])
    """
    if not isinstance(name, str) or not callable(factory):
        raise InputError("register_wrapper takes a name and a function or class that wraps an env.")
    if _registered(name) not in (None, factory):
        raise InputError(f"A wrapper named {name!r} is registered already.")
    _WRAPPERS[name] = factory


Wrapper = tuple[str, Callable[..., gymnasium.Env], dict[str, Any]]


def look_up(wrappers: list[dict[str, Any]]) -> list[Wrapper]:
    for name in (wrapper["name"] for wrapper in wrappers):
        if _registered(name) is None:
            raise ConfigError(
                f"wrappers: {name!r} is not an allowed wrapper. {suggest(name, _WRAPPERS)} "
                "For your own, call rl_training.envs.register_wrapper in a module, "
                "and add --import MODULE.",
                ("wrappers",),
            )
    return [(each["name"], _registered(each["name"]), each["kwargs"]) for each in wrappers]


def changing(wrappers: list[dict[str, Any]], *, rewards: bool = True) -> list[str]:
    """The names of those that may change a step. Without `rewards`, its observation or action."""
    harmless = () if rewards else OF_REWARDS
    factories = [(each["name"], _registered(each["name"])) for each in wrappers]
    return [name for name, x in factories if x not in TRANSPARENT and not _is_of(x, harmless)]


def wrap(
    env: Any, wrappers: list[Wrapper], conventions: Conventions, without: tuple[type, ...]
) -> Any:
    """A vector environment gets the vector form of Gymnasium's wrappers.

    Wrappers of the kinds in `without` are left off, unless they are transparent.
    """
    vector, frames = isinstance(env, VectorEnv), 1  # that a step of a wrapper would have taken
    for name, factory, kwargs in wrappers:
        inner = env
        if _is_of(factory, without) and factory not in TRANSPARENT:
            frames *= kwargs.get("skip", 4) if factory is _WRAPPERS["MaxAndSkipObservation"] else 1
            continue
        try:
            if factory in _QUEUEING and conventions.copies_queued_obs and not vector:
                env = CopiedObservation(env)
            if factory is _WRAPPERS["TimeLimit"] and frames > 1:
                kwargs = {key: steps * frames for key, steps in kwargs.items()}
            if vector and factory in vars(gymnasium.wrappers).values():
                factory = getattr(gymnasium.wrappers.vector, factory.__name__, _no_vector_form)
            env = factory(env, **kwargs)
            if vector and not isinstance(env, VectorEnv):
                _no_vector_form()
        except Exception as error:
            problem = f"wrappers: {name} cannot be applied. {located(error)}"
            raise ConfigError(problem, ("wrappers",)) from error
        if isinstance(env, without) and not is_transparent(env):  # a function has made it
            env = inner
    return env


def _no_vector_form(*args: Any, **kwargs: Any) -> Any:
    raise TypeError("it wraps a single environment, and this is a vector environment")
