"""An environment that is two PyTorch functions of an explicit state."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_training.config.fields import positive_count
from rl_training.errors import CallOrderError, InputError

_BACKENDS = ("auto", "fused", "torch")
_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class TensorEnv(gymnasium.Env):
    """An environment written in PyTorch, which a run compiles into its loop.

    Both functions work on a batch: the first axis of every tensor runs over `n` independent
    copies. They may use torch's random numbers, and must change nothing outside themselves. A
    state is a tensor, or a dict, tuple or named tuple of tensors. Either function may also return
    `info`, a dict of tensors, last.

    It is a `gymnasium.Env` too, with Gymnasium's usual `reset` and `step` for one copy.

    Args:
        reset: `reset(n)` returns `state, obs`.
        step: `step(state, action)` returns `state, obs, reward, terminated`.
        observation_space: That of one copy.
        action_space: That of one copy. A `Discrete` action comes as int64, of shape `(n,)`.
        max_episode_steps: The steps after which an episode is truncated.
        backend: `auto` compiles the functions if it can, `fused` insists, and `torch` does not.
            A run's own `backend` overrides it, unless that is `auto`.

    Examples:
        >>> def reset(n):
        ...     position = 2 * torch.rand(n, 1) - 1
        ...     return position, position
        >>> def step(position, action):
        ...     position = position + 0.1 * action
        ...     return position, position, -position[:, 0].abs(), position[:, 0].abs() > 2
        >>> env = TensorEnv(reset, step, Box(-3, 3, (1,)), Box(-1, 1, (1,)), max_episode_steps=50)
    """

    def __init__(
        self,
        reset: Callable[[int], Any],
        step: Callable[[Any, Any], Any],
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        max_episode_steps: int | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        from rl_training.envs.tensor_checks import examined  # torch takes seconds to import

        for name, function in (("reset", reset), ("step", step)):
            if not callable(function):
                raise InputError(f"{name} must be a function, not {function!r}.")
        for name, space in (
            ("observation_space", observation_space),
            ("action_space", action_space),
        ):
            if not isinstance(space, _SPACES):
                kinds = "a Box, Discrete, MultiDiscrete or MultiBinary"
                raise InputError(f"A TensorEnv's {name} must be {kinds} space, not {space!r}.")
        if max_episode_steps is not None:
            max_episode_steps = positive_count(max_episode_steps, "max_episode_steps")
        if backend not in _BACKENDS:
            raise InputError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}.")
        self.observation_space, self.action_space = observation_space, action_space
        self.max_episode_steps, self.backend = max_episode_steps, backend
        self.metadata = dict(self.metadata)
        self._dynamics = examined(reset, step, observation_space, action_space)
        self._one: Any = None  # the simulation of one copy, from the first reset on
        self._steps = 0

    def simulation(self, rows: int) -> Any:
        """So many copies, as one batch."""
        from rl_training.envs.tensor_simulation import Simulation

        return Simulation(self._dynamics, rows, self.backend)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code works on its own arrays, so a copy has only their values."""
        return vars(self) | {"_one": self._one and copy.deepcopy(self._one.state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (values := self._one) is not None:
            self._one = self.simulation(1)
            for name, array in self._one.state.items():
                array[...] = values[name]

    def _run(self, function: Any) -> tuple[Any, dict[str, Any]]:
        seed = self.np_random.bit_generator.random_raw() >> 32
        if not function.shortcut(seed):
            function(seed)
        if self._one.has_nan[0]:
            raise InputError(self._one.describe_nan(function))
        obs = self._one.obs[0].astype(self.observation_space.dtype)
        return obs, {key: x[0].copy() for key, x in function.info.items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and return `obs, info`."""
        super().reset(seed=seed)
        if options:
            raise InputError(f"A TensorEnv's reset takes no options, but got {options!r}.")
        self._one, self._steps = self._one or self.simulation(1), 0
        self._one.waiting[0] = True
        return self._run(self._one.reset)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one step, and return `obs, reward, terminated, truncated, info`."""
        if (one := self._one) is None:
            raise CallOrderError("Call reset before step.")
        space = self.action_space
        if isinstance(space, spaces.Box):
            fits = np.shape(action) == space.shape
        else:
            fits = space.contains(action)
        if not fits:
            raise InputError(f"The action {action!r} is not in {space}.")
        one.actions[0] = action
        obs, info = self._run(one.step)
        self._steps += 1
        truncated = self.max_episode_steps is not None and self._steps >= self.max_episode_steps
        return obs, float(one.rewards[0]), bool(one.terminated[0]), truncated, info
