"""A plain replay buffer, for loops that use no agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_training.errors import InputError
from rl_training.machine import require_memory
from rl_training.replay.schema import Schema


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


class ReplayBuffer:
    """The last `capacity` transitions, sampled uniformly.

    Args:
        capacity: How many transitions it holds.
        obs_shape: The shape of one observation.
        action_shape: The shape of one action. `()` means integer actions.
        seed: For `sample`.

    Examples:
        >>> replay = ReplayBuffer(10_000, obs_shape=4, action_shape=())
        >>> replay.add(obs, 1, 0.5, next_obs, False, 0.99)
        >>> batch = replay.sample(32)
    """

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
        self.capacity, self.added, self.rng = int(capacity), 0, np.random.default_rng(seed)
        self.obs_shape, self.action_shape = obs, actions = _shape(obs_shape), _shape(action_shape)
        shapes = {"obs": obs, "actions": actions, "rewards": (), "next_obs": obs}
        self._schema = Schema(shapes | {"dones": (), "discounts": ()})
        what = f"A replay of {capacity:,} transitions"
        require_memory(4 * self.capacity * self._schema.width, what, "Lower capacity.")
        self._rows = np.zeros((self.capacity, self._schema.width), np.float32)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(
        self, obs: Any, actions: Any, rewards: float, next_obs: Any, dones: bool, discounts: float
    ) -> None:
        """Store one transition of `NStepAccumulator`, over the oldest if the buffer is full."""
        arrays = [np.asarray(x) for x in (obs, actions, rewards, next_obs, dones, discounts)]
        for (name, shape), array in zip(self._schema.shapes.items(), arrays, strict=True):
            if array.shape != shape:
                raise InputError(f"{name} has shape {array.shape}, but the buffer holds {shape}.")
            if not np.isfinite(array).all():
                raise InputError(f"{name} holds a NaN or an infinity.")
        if not self.action_shape and arrays[1] % 1:
            raise InputError(f"actions is {actions}, but an action_shape of () holds integers.")
        self._rows[self.added % self.capacity] = np.concatenate([x.ravel() for x in arrays])
        self.added += 1

    def sample(self, batch_size: int) -> dict[str, np.ndarray]:
        """Copies of `batch_size` transitions, drawn with replacement, under `add`'s names."""
        if not self.added:
            raise InputError("The replay buffer is empty. Add transitions before sampling.")
        fields = self._schema.split(self._rows[self.rng.integers(len(self), size=batch_size)])
        if not self.action_shape:
            fields["actions"] = fields["actions"].astype(np.int64)
        return {name: np.ascontiguousarray(field) for name, field in fields.items()}
