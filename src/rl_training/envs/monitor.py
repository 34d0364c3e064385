"""What a run must know from inside an environment's wrappers, brought out through `info`.

That is the reward before any wrapper changed it, running statistics, and `action_masks()`. An
environment with none of these is left as it is.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rl_training.envs.observations import MASK_KEY
from rl_training.envs.statistics import Statistics, WrapperStatistics, numbers_in, with_statistics
from rl_training.errors import InputError, warn

# Keys of `info`. Under the last, `reset` has the statistics that it began with.
RAW_REWARD, STATISTICS, FIRST_STATISTICS = (
    f"rl_training.{name}" for name in ("raw_reward", "statistics", "first_statistics")
)
_FROZEN = "rl_training.frozen"
_MASK_METHOD = "action_masks"  # sb3-contrib's

_OF_REWARDS: tuple[type, ...] = (
    gymnasium.RewardWrapper,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.vector.VectorRewardWrapper,
    gymnasium.wrappers.vector.NormalizeReward,
)
_LEARNING_AIDS = (
    gymnasium.wrappers.ClipReward,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.wrappers.vector.ClipReward,
    gymnasium.wrappers.vector.NormalizeReward,
)
_NOT_OF_REWARDS = (
    gymnasium.ObservationWrapper,
    gymnasium.ActionWrapper,
    gymnasium.vector.VectorObservationWrapper,
    gymnasium.vector.VectorActionWrapper,
)


def reset_options(statistics: Statistics | None, frozen: bool) -> dict[str, Any] | None:
    """For a reset that begins with these statistics. Frozen, they stay until the next one."""
    return None if statistics is None else {STATISTICS: statistics, _FROZEN: frozen}


class _RewardCounter:
    """Takes the place of an environment's `step`, where a wrapper would hide its attributes."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self.total: Any = 0.0

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        reward = result[1]
        self.total = self.total + (reward if type(reward) is float else np.asarray(reward, float))
        return result


class _Monitor:
    """The part of the outermost wrapper that single and vector environments share."""

    env: Any

    def watch(self, raw: Any, running: list[WrapperStatistics], mask: Any) -> None:
        if raw is not None and not isinstance(raw.step, _RewardCounter):
            raw.step = _RewardCounter(raw.step)
        self._counter = None if raw is None else raw.step
        self._running, self._mask, self._warned = running, mask, False
        self._frozen: list[WrapperStatistics] = []
        self._given: Statistics = {}

    def statistics(self) -> Statistics | None:
        if not self._running:
            return None
        return {name: value for each in self._running for name, value in each.read().items()}

    def raw_reward(self) -> Any:
        """Of the last step, or None if no wrapper changes it."""
        return None if self._counter is None else self._counter.total

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._frozen:
            return method(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for each in self._frozen:
                stack.enter_context(each.frozen_at(self._given))
            return method(*args, **kwargs)

    def _take(self, statistics: Statistics, frozen: bool) -> None:
        known = [each for each in self._running if each.is_in(statistics)]
        for each in known:
            each.write(statistics)
        self._given, self._frozen = statistics, known if frozen else []
        others = [each.wrapper for each in self._running if each not in known]
        names = [type(other).__name__ for other in others if not isinstance(other, _OF_REWARDS)]
        if frozen and names and not self._warned:
            self._warned = True
            warn(
                f"This run has no statistics from training for {names[0]}, so that wrapper "
                "gathers its own in evaluation, and scores drift."
            )

    def _noted(self, result: Any, size: int, notes: dict[str, Any]) -> Any:
        return result

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options and STATISTICS in options:
            self._take(options[STATISTICS], options[_FROZEN])
            options = None
        first = self.statistics()
        result = self._call(self.env.reset, seed=seed, **{"options": options} if options else {})
        return self._noted(result, 2, {FIRST_STATISTICS: first})

    def step(self, action: Any) -> Any:
        if self._counter is not None:
            self._counter.total = 0.0
        result = self._call(self.env.step, action)
        return self._noted(result, 5, {RAW_REWARD: self.raw_reward()})


class Monitor(_Monitor, gymnasium.Wrapper):
    def _noted(self, result: Any, size: int, notes: dict[str, Any]) -> Any:
        if not isinstance(result, tuple | list) or len(result) != size:
            return result  # the caller says what is wrong with it
        info = {**(result[-1] or {}), **notes, STATISTICS: self.statistics()}
        terminated = size == 5 and result[2]
        if self._mask is not None and MASK_KEY not in info and not terminated:
            info[MASK_KEY] = self._mask()
        return (*result[:-1], info)


class VectorMonitor(_Monitor, VectorWrapper):
    """It is always in the run's process, so it is asked directly."""


def _wrappers_of(env: Any) -> list[Any]:
    """The outermost first."""
    wrappers = []
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


def _is_users(wrapper: Any) -> bool:
    return not type(wrapper).__module__.startswith(("gymnasium.", "rl_training."))


def unmonitored_numbers(env: Any) -> dict[str, list[bytes]]:
    """What users' wrappers hold, by their names, where no running statistics were recognised."""
    others = [each for each in _wrappers_of(env) if _is_users(each) and not with_statistics([each])]
    return {type(wrapper).__name__: numbers_in(wrapper) for wrapper in others}


def _is_left_out_of_scores(wrapper: Any, in_config: bool, is_task: bool) -> bool:
    if not in_config:
        return isinstance(wrapper, _LEARNING_AIDS if is_task else _OF_REWARDS)
    if type(wrapper) is gymnasium.wrappers.TransformReward:
        return False  # a config has no `eval_env`, so this is its way to give a task another reward
    unknown = _is_users(wrapper) and not isinstance(wrapper, _NOT_OF_REWARDS)
    return unknown or isinstance(wrapper, _OF_REWARDS)


def _require_plain_copies(env: SyncVectorEnv | AsyncVectorEnv) -> None:
    """The copies may be in other processes, which give only their wrappers' names."""
    kinds = [*_OF_REWARDS, gymnasium.wrappers.NormalizeObservation]
    for kind in kinds:
        kinds += kind.__subclasses__()
    names = set(re.findall(r"<(\w+)(?=<)", " ".join(env.call("__str__"))))
    names &= {kind.__name__ for kind in kinds}
    if isinstance(env, SyncVectorEnv):
        running = with_statistics(_wrappers_of(env.envs[0]))
        names |= {type(each.wrapper).__name__ for each in running}
    if names:
        raise InputError(
            f"The vector environment's copies have the wrapper {min(names)}, so scores would not "
            "be of the raw task or would drift. Wrap the vector environment itself, or let env= "
            "return one copy and set num_envs."
        )


def copies_have_mask_method(env: VectorEnv) -> bool:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return any(inner.call("has_wrapper_attr", _MASK_METHOD))
    return any(hasattr(layer, _MASK_METHOD) for layer in (*_wrappers_of(env), inner))


def monitored(env: Any, made: Any, is_task: bool) -> Any:
    """`env`, inside a monitor if it needs one.

    `made` is what the config's wrappers were put on. With `is_task` it was given to be scored, so
    its own reward wrappers count, unless they only clip or normalise.
    """
    wrappers, own = _wrappers_of(env), {id(wrapper) for wrapper in _wrappers_of(made)}
    changing = [x for x in wrappers if _is_left_out_of_scores(x, id(x) not in own, is_task)]
    raw, running, mask = changing[-1].env if changing else None, with_statistics(wrappers), None
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        _require_plain_copies(env.unwrapped)
    vector = isinstance(env, VectorEnv)
    if not vector and env.has_wrapper_attr(_MASK_METHOD):
        discrete = not isinstance(env.action_space, gymnasium.spaces.Box)
        method = env.get_wrapper_attr(_MASK_METHOD)
        mask = method if discrete and callable(method) else None
    if raw is None and not running and mask is None:
        return env
    monitor = VectorMonitor(env) if vector else Monitor(env)
    monitor.watch(raw, running, mask)
    return monitor
