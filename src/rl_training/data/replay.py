"""Uniform replay. A transition is one float32 row, so reading it costs few cache misses."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.errors import InputError
from rl_training.machine import require_memory

__all__ = ["ReplayBuffer"]


class RowLayout(NamedTuple):
    """The first column of each field of a row."""

    obs: int
    action: int
    next_obs: int
    reward: int
    discount: int
    done: int
    mask: int  # an agent's replay has more columns from here


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


class ReplayBuffer:
    """The last `capacity` transitions. An `action_shape` of `()` means integer actions."""

    _mask_words = 0

    def __init__(
        self,
        capacity: int,
        obs_shape: int | Sequence[int],
        action_shape: int | Sequence[int],
        *,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        if not isinstance(capacity, int | np.integer) or capacity < 1:
            raise InputError(f"capacity must be a whole number of at least 1, not {capacity!r}.")
        self.capacity = int(capacity)
        self.obs_shape, self.action_shape = _shape(obs_shape), _shape(action_shape)
        obs_size = math.prod(self.obs_shape)
        next_obs = obs_size + math.prod(self.action_shape)
        reward = next_obs + obs_size
        self.layout = RowLayout(0, obs_size, next_obs, reward, *range(reward + 1, reward + 4))
        self._added, self.rng = counters(1), np.random.default_rng(seed)
        self._allocate()

    def _allocate(self) -> None:
        capacity, at = self.capacity, self.layout
        size = 4 * capacity * at.mask
        require_memory(size, f"A replay of {capacity:,} transitions", "Lower buffer_capacity.")
        self.rows = rows = np.zeros((capacity, at.mask + self._mask_words), np.float32)
        self._obs = rows[:, : at.action].reshape(capacity, *self.obs_shape)
        self._actions = rows[:, at.action : at.next_obs].reshape(capacity, *self.action_shape)
        self._next_obs = rows[:, at.next_obs : at.reward].reshape(capacity, *self.obs_shape)
        self._rewards, self._discounts, self._dones = rows[:, at.reward : at.mask].T

    @property
    def added(self) -> int:
        """Transitions in all, counting those that have been overwritten."""
        return self._added[0]

    @added.setter
    def added(self, count: int) -> None:
        self._added[0] = count

    def __len__(self) -> int:
        return min(self._added[0], self.capacity)

    def add(
        self, obs: Any, actions: Any, rewards: float, next_obs: Any, dones: bool, discounts: float
    ) -> None:
        """Store one transition of `NStepAccumulator`, over the oldest if the buffer is full."""
        checked = {}
        for name, value, shape in (
            ("obs", obs, self.obs_shape),
            ("actions", actions, self.action_shape),
            ("rewards", rewards, ()),
            ("next_obs", next_obs, self.obs_shape),
            ("dones", dones, ()),
            ("discounts", discounts, ()),
        ):
            array = np.asarray(value)
            if array.shape != shape:
                raise InputError(f"{name} has shape {array.shape}, but the buffer holds {shape}.")
            if not np.isfinite(array).all():
                raise InputError(f"{name} holds a NaN or an infinity.")
            checked[name] = array
        if not self.action_shape and checked["actions"] % 1:
            raise InputError(f"actions is {actions}, but an action_shape of () holds integers.")
        row = self.added % self.capacity
        self._obs[row] = checked["obs"]
        self._actions[row] = checked["actions"]
        self._next_obs[row] = checked["next_obs"]
        self._rewards[row] = checked["rewards"]
        self._discounts[row] = checked["discounts"]
        self._dones[row] = checked["dones"]
        self.added += 1

    def sample(self, batch_size: int) -> dict[str, np.ndarray]:
        """Copies of `batch_size` transitions, drawn with replacement, under `add`'s names."""
        if not self.added:
            raise InputError("The replay buffer is empty. Add transitions before sampling.")
        return self._transitions(self.rng.integers(len(self), size=batch_size))

    def _transitions(self, indices: np.ndarray) -> dict[str, Any]:
        actions = self._actions[indices]
        return {
            "obs": self._obs[indices],
            "actions": actions if self.action_shape else actions.astype(np.int64),
            "rewards": self._rewards[indices],
            "next_obs": self._next_obs[indices],
            "dones": self._dones[indices],
            "discounts": self._discounts[indices],
        }
