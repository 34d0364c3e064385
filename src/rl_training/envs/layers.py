"""The wrappers around an environment, and what is known of each kind."""

import copy
import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorWrapper

from rl_training.envs.probing import is_users_wrapper, twin_of
from rl_training.envs.statistics import with_statistics
from rl_training.errors import InputError

OF_OBSERVATIONS: tuple[type, ...] = (
    gymnasium.ObservationWrapper,
    gymnasium.vector.VectorObservationWrapper,
    wrappers.FrameStackObservation,
    wrappers.MaxAndSkipObservation,
)
OF_ACTIONS: tuple[type, ...] = (gymnasium.ActionWrapper, gymnasium.vector.VectorActionWrapper)
_NORMALIZING = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
OF_REWARDS: tuple[type, ...] = (gymnasium.RewardWrapper, gymnasium.vector.VectorRewardWrapper)
OF_REWARDS += _NORMALIZING
LEARNING_AIDS = (wrappers.ClipReward, wrappers.vector.ClipReward, *_NORMALIZING)
# They pass readings, commands and rewards on as they are. A sticky action is the plant's fault.
TRANSPARENT: tuple[type, ...] = (
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.StickyAction,
    wrappers.TimeLimit,
    wrappers.vector.DictInfoToList,
    wrappers.vector.RecordEpisodeStatistics,
)

_PROBES = np.concatenate([-np.logspace(6, -6, 25), [0], np.logspace(-6, 6, 25)])


class CopiedObservation(gymnasium.ObservationWrapper):
    """Many environments write each observation into one array, which a queue must not hold."""

    def observation(self, observation: Any) -> Any:
        return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)


def layers_of(env: Any, down_to: Any = None) -> list[Any]:
    """The wrappers above `down_to`, or all of them, the outermost first."""
    layers = []
    while env is not down_to and isinstance(env, gymnasium.Wrapper | VectorWrapper):
        layers.append(env)
        env = env.env
    return layers


def spaces_of(env: Any) -> tuple[gymnasium.Space, gymnasium.Space]:
    """Of one copy's observations and actions."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    names = f"{prefix}observation_space", f"{prefix}action_space"
    for name in names:
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise InputError(f"The environment must set {name} to a Gymnasium space.")
    return getattr(env, names[0]), getattr(env, names[1])


def name_of(layer: Any) -> str:
    return type(layer).__name__


def is_transparent(layer: Any) -> bool:
    return type(layer) in (*TRANSPARENT, CopiedObservation)


def is_opaque(layer: Any) -> bool:
    """Whether its class leaves open what it changes."""
    known = isinstance(layer, (*OF_OBSERVATIONS, *OF_ACTIONS, *OF_REWARDS))
    return not (known or is_transparent(layer) or type(layer).__module__.startswith("rl_training."))


def for_one_copy(layer: Any) -> Any:
    """Gymnasium's vector wrappers mostly apply a wrapper of a single environment to each copy."""
    inner = vars(layer).get("wrapper") if isinstance(layer, VectorWrapper) else None
    return inner if isinstance(inner, gymnasium.Wrapper) and not is_users_wrapper(layer) else layer


def _reaches_an_environment(function: Any) -> bool:
    if not inspect.isfunction(function):
        return isinstance(getattr(function, "__self__", None), gymnasium.Env | VectorEnv)
    named = inspect.getclosurevars(function)
    values = (*named.nonlocals.values(), *named.globals.values(), *(function.__defaults__ or ()))
    return any(isinstance(value, gymnasium.Env | VectorEnv) for value in values)


def _only_rescales(layer: Any) -> bool:
    """Whether a reward wrapper multiplies by a positive number, clips, or takes the sign.

    It is asked for its answers to a range of rewards, with its environment out of reach.
    """
    layer = for_one_copy(layer)
    vector = isinstance(layer, VectorWrapper)
    base = gymnasium.vector.VectorRewardWrapper if vector else gymnasium.RewardWrapper
    if type(layer).step is not base.step or any(map(_reaches_an_environment, vars(layer).values())):
        return False
    try:
        twin = twin_of(layer)
        with np.errstate(all="ignore"):
            if vector:
                answers = [twin.rewards(np.full(layer.num_envs, x))[0] for x in _PROBES]
            else:
                answers = [twin.reward(x) for x in _PROBES.tolist()]
        found = np.array(answers, float).reshape(_PROBES.shape)
    except Exception:  # it needs more than the reward
        return False
    low, high = found[0], found[-1]
    free = (found > low) & (found < high) & (_PROBES != 0)
    gain = np.median(found[free] / _PROBES[free]) if free.any() else 1e300
    with np.errstate(over="ignore"):
        expected = np.clip(gain * _PROBES, low, high)
    return bool(gain > 0 and low < high and np.allclose(found, expected, rtol=1e-4, atol=0))


def is_learning_aid(layer: Any) -> bool:
    """Whether it changes the scale of the rewards, and not the task."""
    return isinstance(layer, LEARNING_AIDS) or (
        isinstance(layer, OF_REWARDS) and (bool(with_statistics([layer])) or _only_rescales(layer))
    )
