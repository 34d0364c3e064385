"""Uniform replay. A transition is one float32 row, so reading it costs few cache misses."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_training.errors import InputError
from rl_training.machine import require_memory
from rl_training.storage.tree import Tree, count, read_into

__all__ = ["ReplayBuffer"]


class RowLayout(NamedTuple):
    """The first column of each field of a row."""

    obs: int
    action: int
    next_obs: int
    reward: int
    discount: int
    done: int


class Draw(NamedTuple):
    """All that one update reads. `indices` and `noise` are refilled in place before each."""

    rows: np.ndarray
    layout: RowLayout
    indices: np.ndarray  # (batch,)
    noise: np.ndarray  # (numbers per sample, batch), standard normal


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


class ReplayBuffer:
    """The last `capacity` transitions. An `action_shape` of `()` means integer actions."""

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
        self._layout = RowLayout(0, obs_size, next_obs, reward, reward + 1, reward + 2)
        require_memory(
            4 * self.capacity * (reward + 3),
            f"A replay of {capacity:,} transitions",
            "Lower buffer_capacity.",
        )
        self._rows = rows = np.zeros((self.capacity, reward + 3), np.float32)
        self._obs = rows[:, :obs_size].reshape(capacity, *self.obs_shape)
        self._actions = rows[:, obs_size:next_obs].reshape(capacity, *self.action_shape)
        self._next_obs = rows[:, next_obs:reward].reshape(capacity, *self.obs_shape)
        self._rewards, self._discounts, self._dones = rows[:, reward:].T
        self._added = 0
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(
        self, obs: Any, actions: Any, rewards: float, next_obs: Any, dones: bool, discounts: float
    ) -> None:
        """Store one transition of `NStepAccumulator`, over the oldest if the buffer is full."""
        checked = []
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
            checked.append(array)
        if not self.action_shape and checked[1] % 1:
            raise InputError(f"actions is {actions}, but an action_shape of () holds integers.")
        self._store(*checked)

    def _store(
        self, obs: Any, actions: Any, rewards: Any, next_obs: Any, dones: Any, discounts: Any
    ) -> None:
        row = self._added % self.capacity
        self._obs[row] = obs
        self._actions[row] = actions
        self._next_obs[row] = next_obs
        self._rewards[row] = rewards
        self._discounts[row] = discounts
        self._dones[row] = dones
        self._added += 1

    def sample(self, batch_size: int) -> dict[str, np.ndarray]:
        """Copies of `batch_size` transitions, drawn with replacement, under `add`'s names."""
        if not self._added:
            raise InputError("The replay buffer is empty. Add transitions before sampling.")
        indices = self._rng.integers(len(self), size=batch_size)
        actions = self._actions[indices]
        return {
            "obs": self._obs[indices],
            "actions": actions if self.action_shape else actions.astype(np.int64),
            "rewards": self._rewards[indices],
            "next_obs": self._next_obs[indices],
            "dones": self._dones[indices],
            "discounts": self._discounts[indices],
        }


class AgentReplay(ReplayBuffer):
    """For an agent, which has checked what it adds, reads the rows in place and must save them."""

    def add(
        self, obs: Any, actions: Any, rewards: Any, next_obs: Any, dones: Any, discounts: Any
    ) -> None:
        self._store(obs, actions, rewards, next_obs, dones, discounts)

    def make_draw(self, batch_size: int, noise_size: int) -> Draw:
        room = np.zeros(noise_size * batch_size + 16, np.float32)  # kernels read whole vectors
        noise = room[: noise_size * batch_size].reshape(noise_size, batch_size)
        return Draw(self._rows, self._layout, np.zeros(batch_size, np.intp), noise)

    def redraw(self, draw: Draw) -> None:
        # Several times quicker than Generator.integers at these sizes.
        uniform = self._rng.random(len(draw.indices))
        uniform *= len(self)
        draw.indices[:] = uniform
        if len(draw.noise):
            self._rng.standard_normal(dtype=np.float32, out=draw.noise)

    def state(self) -> Tree:
        return {"added": self._added, "rows": self._rows[: len(self)]}

    def restore(self, state: Tree) -> None:
        self._added = count(state["added"])
        read_into(self._rows[: len(self)], state["rows"])
