"""The goals in Dict observations, and the environment's judgement of them."""

import contextlib
import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_training.envs.faults import EnvironmentFault, located
from rl_training.envs.layers import (
    OF_OBSERVATIONS,
    OF_REWARDS,
    is_learning_aid,
    is_opaque,
    layers_of,
    name_of,
)
from rl_training.envs.probing import first_observation, samples_for, twin_of
from rl_training.errors import ConfigError
from rl_training.spaces.leaves import Pixels
from rl_training.spaces.observations import Observations
from rl_training.spaces.values import rewards_of

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_KEY = ("algo_kwargs", "hindsight")
_METHODS = ("compute_reward", "compute_terminated")


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"algo_kwargs.hindsight needs {problem}.", _KEY)


def _method(env: Any, name: str) -> Any:
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(env, name, None) or getattr(getattr(env, "unwrapped", None), name, None)


def _changes_goals(layer: Any) -> bool:
    """A copy of the wrapper is reset on a sample of its observations. The environment is not."""
    if not (isinstance(layer, OF_OBSERVATIONS) or is_opaque(layer)):
        return False
    inner, outer = layer.env.observation_space, layer.observation_space
    if not all(
        isinstance(x, gymnasium.spaces.Dict) and DESIRED in x.spaces for x in (inner, outer)
    ):
        return True
    (sample,) = samples_for(layer, 1)
    try:
        given = first_observation(twin_of(layer), sample)
    except Exception:  # it needs the real environment, so only its spaces can tell
        return any(inner[key] != outer[key] for key in (ACHIEVED, DESIRED))
    same = functools.partial(np.allclose, rtol=1e-6, atol=0)
    return not all(
        np.shape(given[key]) == np.shape(sample[key]) and same(given[key], sample[key])
        for key in (ACHIEVED, DESIRED)
    )


class Goals:
    """Goals are handled as the features that they are encoded as."""

    def __init__(self, observations: Observations) -> None:
        leaves, spans, start = observations.leaves, {}, 0
        for place, leaf in leaves.items():
            if not isinstance(leaf, Pixels):
                spans[place], start = slice(start, start + leaf.size), start + leaf.size
        if not {(ACHIEVED,), (DESIRED,)} <= spans.keys():
            raise _refusal(f"Dict observations with {ACHIEVED} and {DESIRED}, each of numbers")
        if leaves[ACHIEVED,].describe() != leaves[DESIRED,].describe():
            raise _refusal(f"the same space for {ACHIEVED} and {DESIRED}")
        self.achieved, self.desired = spans[ACHIEVED,], spans[DESIRED,]
        self._leaf, self._methods = leaves[DESIRED,], dict[str, Any]()

    def judge_by(self, env: Any) -> None:
        copies = getattr(env, "unwrapped", None)
        layers, methods = layers_of(env), {name: _method(env, name) for name in _METHODS}
        if isinstance(copies, SyncVectorEnv):
            layers += layers_of(copies.envs[0])
            methods = {name: methods[name] or _method(copies.envs[0], name) for name in _METHODS}
        elif isinstance(copies, AsyncVectorEnv) and methods["compute_reward"] is None:
            raise _refusal(
                "to call compute_reward in this process, and an AsyncVectorEnv keeps its copies in "
                "others. Let env= return one copy, and set num_envs and subprocess_envs"
            )
        if not callable(methods["compute_reward"]):
            raise _refusal("an environment with compute_reward(achieved_goal, desired_goal, info)")
        for layer in layers:
            if hasattr(layer, "compute_reward"):
                break
            if isinstance(layer, OF_REWARDS) and is_learning_aid(layer):
                raise _refusal(
                    f"rewards as compute_reward gives them, but the wrapper {name_of(layer)} "
                    "rescales them. Remove it, as rewards are scaled anyway"
                )
            if _changes_goals(layer):
                raise _refusal(
                    f"goals as compute_reward takes them, but the wrapper {name_of(layer)} changes "
                    "them. Remove it, as features are scaled anyway, or give it a compute_reward "
                    "for its own goals"
                )
        self._methods = methods

    @property
    def has_judge(self) -> bool:
        return bool(self._methods)

    def _call(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """On all pairs at once. Many environments take only one pair, so then on each."""
        method, rows = self._methods[name], len(achieved)
        pairs = self._leaf.decode(achieved), self._leaf.decode(desired)
        infos = np.array([{} for _ in range(rows)])
        if rows > 1 and rows not in self._leaf.shape:  # or the wrong axis could pass for the batch
            with contextlib.suppress(Exception):
                return rewards_of(method(*pairs, infos), rows)
        try:
            return rewards_of([method(*one) for one in zip(*pairs, infos, strict=True)], rows)
        except Exception as error:
            problem = f"{name} failed for hindsight, which gives it an empty info"
            raise EnvironmentFault(f"{problem}. {located(error)}") from error

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self._call("compute_reward", achieved, desired).astype(float)

    def terminated(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
        """None if the environment does not say."""
        if not callable(self._methods["compute_terminated"]):
            return None
        return self._call("compute_terminated", achieved, desired) != 0
