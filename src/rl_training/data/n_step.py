"""Turning single steps into n-step transitions."""

import copy
from typing import Any, TypedDict

import numpy as np

from rl_training.errors import InputError
from rl_training.replay.n_step import NStepReturn


class Transition(TypedDict):
    obs: Any
    actions: Any
    rewards: float  # the discounted sum over the window
    next_obs: Any
    dones: bool  # the episode terminated inside the window
    discounts: float  # gamma ** (steps in the window)


class NStepAccumulator:
    """Sums rewards over windows of `n_step` steps, with one queue per environment.

    A window never crosses the end of an episode. One that the end cuts to k steps is still
    returned, with the discount `gamma ** k`.

    Args:
        num_envs: The number of environments.
        n_step: The most rewards in a transition.
        gamma: The discount.

    Examples:
        >>> accumulator = NStepAccumulator(num_envs=1, n_step=3, gamma=0.99)
        >>> for transition in accumulator.add(0, obs, action, reward, next_obs, terminated):
        ...     replay.add(**transition)
    """

    def __init__(self, num_envs: int, n_step: int, gamma: float) -> None:
        for name, count in (("num_envs", num_envs), ("n_step", n_step)):
            if not isinstance(count, int | np.integer) or count < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {count!r}.")
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must be between 0 and 1, not {gamma!r}.")
        self.num_envs, self.n_step, self.gamma = num_envs, n_step, gamma
        self._return = NStepReturn(gamma, n_step)
        # A queued step is (obs, action, reward, next_obs).
        self._queues: list[list[tuple[Any, Any, float, Any]]] = [[] for _ in range(num_envs)]

    def add(
        self,
        env_index: int,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        done: bool,
        *,
        truncated: bool = False,
    ) -> list[Transition]:
        """Queue a copy of one step and return the transitions that it finishes, oldest first.

        `done` means terminated. Either kind of ending flushes the environment's queue.
        """
        if not 0 <= env_index < self.num_envs:
            raise InputError(f"env_index must be from 0 to {self.num_envs - 1}, not {env_index}.")
        queue = self._queues[env_index]
        obs, action, next_obs = map(copy.deepcopy, (obs, action, next_obs))  # they may be reused
        queue.append((obs, action, float(reward), next_obs))
        if done or truncated:
            return [self._pop(queue, bool(done)) for _ in range(len(queue))]
        return [self._pop(queue, False)] if len(queue) == self.n_step else []

    def _pop(self, queue: list[tuple[Any, Any, float, Any]], done: bool) -> Transition:
        steps, next_obs = len(queue), queue[-1][3]
        rewards = float(self._return.of([step[2] for step in queue], 0, steps))
        obs, action, _, _ = queue.pop(0)
        return {
            "obs": obs,
            "actions": action,
            "rewards": rewards,
            "next_obs": next_obs,
            "dones": done,
            "discounts": float(self._return.discounts[steps]),
        }
