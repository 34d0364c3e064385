"""The goals in Dict observations, and the environment's judgement of them."""

from typing import Any

import numpy as np

from rl_training.envs.faults import EnvironmentFault, located
from rl_training.envs.leaves import Pixels
from rl_training.envs.observations import Observations
from rl_training.envs.values import rewards_of
from rl_training.errors import ConfigError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_KEY = ("algo_kwargs", "hindsight")


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"algo_kwargs.hindsight needs {problem}.", _KEY)


def _method(env: Any, name: str) -> Any:
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(env, name, None) or getattr(getattr(env, "unwrapped", None), name, None)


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
        methods = {name: _method(env, name) for name in ("compute_reward", "compute_terminated")}
        if not callable(methods["compute_reward"]):
            raise _refusal("an environment with compute_reward(achieved_goal, desired_goal, info)")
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
            try:
                return rewards_of(method(*pairs, infos), rows)
            except Exception:
                pass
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
