"""Actions as learners see them (0 to A - 1, or [-1, 1]), to and from an environment's units."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from rl_training.envs.values import as_numbers, finite_copy, flags_of, indices_of, require_shape
from rl_training.errors import ConfigError, InputError
from rl_training.storage.tree import Tree

Mask = np.ndarray | None  # for each discrete action, whether it is allowed; None allows all

MAX_COMBINATIONS = 1024  # of a MultiDiscrete space: each needs its own output


class DiscreteActions:
    """A Discrete space, or a MultiDiscrete one with each combination as one action."""

    continuous = False
    stored_shape: tuple[int, ...] = ()

    def __init__(self, counts: Any, starts: Any = 0) -> None:
        self._counts, self._starts = np.array(counts, np.int64), np.array(starts, np.int64)
        self._sides = self._counts.ravel().tolist()
        self.size = math.prod(self._sides)
        if self._counts.ndim and self.size > MAX_COMBINATIONS:
            raise ConfigError(
                f"MultiDiscrete actions {self._counts.tolist()} have {self.size:,} combinations. "
                f"At most {MAX_COMBINATIONS:,} are supported."
            )
        self._start = None if self._counts.ndim else int(self._starts)

    def decode(self, action: Any) -> Any:
        return self.decode_batch([action])[0] if self._start is None else action + self._start

    def decode_batch(self, actions: Any) -> np.ndarray:
        if self._start is not None:
            return np.array(actions, np.int64) + self._start
        digits = np.stack(np.unravel_index(actions, self._sides), axis=-1)
        return digits.reshape(len(actions), *self._counts.shape) + self._starts

    def encode_batch(self, actions: Any, rows: int, what: str) -> list[int]:
        array = require_shape(as_numbers(actions, what), (rows, *self._counts.shape), what)
        digits = indices_of(array, self._starts, self._counts, what).reshape(rows, -1)
        return np.ravel_multi_index(tuple(digits.T), self._sides).tolist()

    def rows_of(self, masks: Any) -> Sequence[Any]:
        """A batch of masks, one at a time."""
        if self._start is None and isinstance(masks, tuple):
            return list(zip(*(as_numbers(part, "action_mask") for part in masks), strict=False))
        return (
            masks
            if isinstance(masks, list)
            else list(np.atleast_1d(as_numbers(masks, "action_mask")))
        )

    def allowed(self, mask: Any, ended: bool) -> Mask:
        """A checked mask. For MultiDiscrete actions it may be a tuple, with one for each entry."""
        if self._start is None and isinstance(mask, tuple) and len(mask) == len(self._sides):
            pairs = zip(mask, self._sides, strict=True)
            parts = [np.array(flags_of(part, side, "action_mask")) for part, side in pairs]
            allowed = functools.reduce(np.logical_and.outer, parts).ravel()
        else:
            allowed = np.array(flags_of(mask, self.size, "action_mask"))
        if allowed.any():
            return allowed
        if ended:
            return None
        raise InputError("action_mask allows no action, but the episode has not ended.")

    def from_stored(self, actions: np.ndarray) -> list[int]:
        return indices_of(actions, 0, self.size, "A stored action").tolist()

    def describe(self) -> Tree:
        return {"type": "Discrete", "n": self._counts.tolist(), "start": self._starts.tolist()}


class BoxActions:
    continuous = True

    def __init__(self, low: np.ndarray, high: np.ndarray, dtype: DTypeLike = np.float32) -> None:
        low, high = low.astype(float), high.astype(float)
        bounds = f"{low.tolist()} to {high.tolist()}"
        if not (np.abs([low, high]) < 1e30).all():
            raise ConfigError(
                f"The action bounds must be finite, not infinite: got {bounds}. "
                "Give each action the range that it is really used in."
            )
        if not low.size or not (low < high).all():
            raise ConfigError(
                f"Each action's low bound must be below its high bound: got {bounds}."
            )
        self._dtype, self._shape = np.dtype(dtype), low.shape
        self.size, self.stored_shape = low.size, (low.size,)
        self.low, self.high = low.astype(dtype), high.astype(dtype)
        self._whole = self._dtype.kind != "f"
        exact = float if self._whole else dtype
        self.center = ((high + low) / 2).astype(exact)
        self.half_range = ((high - low) / 2).astype(exact)
        self._symmetric = not self._whole and not self.center.any()

    def _scale(self, actions: np.ndarray) -> np.ndarray:
        scaled = actions * self.half_range
        if not self._symmetric:
            scaled = scaled + self.center
            scaled = np.rint(scaled) if self._whole else scaled
            scaled = np.minimum(np.maximum(scaled, self.low), self.high)  # rounding may overshoot
        return np.asarray(scaled, self._dtype)

    def decode(self, action: Any) -> np.ndarray:
        if self._symmetric and action.shape == self._shape and self._dtype == action.dtype:
            return action * self.half_range
        return self._scale(action.reshape(self._shape))

    def decode_batch(self, actions: Any) -> np.ndarray:
        return self._scale(np.reshape(actions, (len(actions), *self._shape)))

    def encode_batch(self, actions: Any, rows: int, what: str) -> list[np.ndarray]:
        array = as_numbers(actions, what)
        if self.size == 1 and array.shape == (rows,):
            array = array.reshape(rows, *self._shape)
        finite_copy(require_shape(array, (rows, *self._shape), what), what)
        unit = (array.astype(float) - self.center) / self.half_range
        if (np.abs(unit) > 1.001).any():
            raise InputError(
                f"{what} has the value {array[np.abs(unit) > 1.001][0]:g}, outside the bounds "
                f"{self.low.tolist()} to {self.high.tolist()}. Give actions as they were "
                "applied, in the environment's units."
            )
        return list(unit.clip(-1, 1).astype(np.float32).reshape(rows, self.size))

    def rows_of(self, masks: Any) -> Sequence[Any]:
        return [self.allowed(masks, False)]

    def allowed(self, mask: Any, ended: bool) -> Mask:
        raise InputError("action_mask needs discrete actions, and these are continuous.")

    def from_stored(self, actions: np.ndarray) -> list[np.ndarray]:
        return list(actions)

    def describe(self) -> Tree:
        low, high = self.low.tolist(), self.high.tolist()
        return {"type": "Box", "low": low, "high": high, "dtype": self._dtype.name}


Actions = DiscreteActions | BoxActions


def actions_for(space: Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return DiscreteActions(space.nvec, space.start)
    if isinstance(space, spaces.Box):
        return BoxActions(space.low, space.high, space.dtype)
    raise ConfigError(
        f"{type(space).__name__} actions are not supported. Use Box, Discrete or MultiDiscrete."
    )


def actions_from(description: Tree) -> Actions:
    if description["type"] == "Discrete":
        return DiscreteActions(description["n"], description["start"])
    dtype = np.dtype(description["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not a type of action")
    return BoxActions(np.array(description["low"]), np.array(description["high"]), dtype)
