"""Discrete, MultiDiscrete and Box actions, as learners see them."""

import functools
import math
import reprlib
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from rl_training.errors import ConfigError, InputError
from rl_training.spaces import values
from rl_training.spaces.leaves import space_of_choices
from rl_training.storage.tree import Tree

MAX_COMBINATIONS = 1024  # of a MultiDiscrete space: each needs its own output


def _or_all(allowed: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """An ended episode may allow nothing, which then counts as everything."""
    nothing = np.count_nonzero(allowed, axis=1, keepdims=True) == 0
    if (nothing[:, 0] & ~ended).any():
        raise InputError("action_mask allows no action, but the episode has not ended.")
    return allowed | nothing


class DiscreteActions:
    """A Discrete space, or a MultiDiscrete one with each combination as one action."""

    continuous, has_choices = False, True
    width = 1

    def __init__(self, counts: Any, starts: Any = 0) -> None:
        self._counts, self._starts = np.array(counts, np.int64), np.array(starts, np.int64)
        self.sides = self._counts.ravel().tolist()
        self.size = math.prod(self.sides)
        if self._counts.ndim and self.size > MAX_COMBINATIONS:
            raise ConfigError(
                f"Actions with {reprlib.repr(self.sides)} choices have {self.size:,} combinations, "
                f"and an algorithm for discrete actions takes at most {MAX_COMBINATIONS:,}. Use "
                "auto, sac or td3, whose cost grows only with the number of parts."
            )
        self.start = None if self._counts.ndim else int(self._starts)  # of a Discrete space

    def rows_of(self, actions: np.ndarray) -> list[Any]:
        """A view of each row, in the form that `decode` reads soonest."""
        return [row.data for row in actions]

    def decode(self, action: Any) -> Any:
        if self.start is None:
            return self._digits(np.asarray(action))[0]
        return int(action[0]) + self.start

    def decode_batch(self, actions: np.ndarray) -> Any:
        if self.start is None:
            return self._digits(actions)
        numbers = actions.astype(np.int64).ravel()
        return numbers + self.start if self.start else numbers

    def _digits(self, actions: np.ndarray) -> np.ndarray:
        digits = np.stack(np.unravel_index(actions.astype(np.int64).ravel(), self.sides), axis=-1)
        return digits.reshape(len(digits), *self._counts.shape) + self._starts

    def encode_batch(self, actions: Any, rows: int, what: str) -> np.ndarray:
        array = values.as_numbers(actions, what)
        values.require_shape(array, (rows, *self._counts.shape), what)
        digits = values.indices_of(array, self._starts, self._counts, what).reshape(rows, -1)
        return np.ravel_multi_index(tuple(digits.T), self.sides).astype(np.float32)[:, None]

    @functools.cached_property
    def joined_columns(self) -> np.ndarray:
        """(size, entries): where each action's choices are in the entries' masks, end to end."""
        digits = np.stack(np.unravel_index(np.arange(self.size), self.sides), axis=-1)
        return digits + np.cumsum([0, *self.sides[:-1]])

    def _combined(self, flags: np.ndarray, joined: bool) -> np.ndarray:
        return np.asarray(flags[..., self.joined_columns].all(-1)) if joined else flags

    def _is_joined(self, length: int) -> bool:
        """Whether a flat mask has a flag for each choice of each entry, not for each action."""
        joined = len(self.sides) > 1 and length == sum(self.sides)
        if joined and length == self.size:
            raise InputError(
                f"action_mask has {length} flags, which for MultiDiscrete({self.sides}) could be "
                "one for each combination, or the entries' masks end to end. Give a tuple with a "
                f"mask for each entry, or use Discrete({length}) to mask combinations."
            )
        return joined

    def _is_in_parts(self, mask: Any) -> bool:
        if self.start is not None or not isinstance(mask, tuple | list | np.ndarray):
            return False
        is_sequence = getattr(mask, "ndim", 1) > 0
        return is_sequence and len(mask) == len(self.sides) and np.ndim(mask[0]) > 0

    def _flags(self, mask: Any) -> np.ndarray:
        if self.start is not None:
            return values.flags_of(mask, self.size, "action_mask")
        if self._is_in_parts(mask):
            pairs = zip(mask, self.sides, strict=True)
            parts = [values.flags_of(part, side, "action_mask") for part, side in pairs]
            return self._combined(np.concatenate(parts), True)
        joined = self._is_joined(values.as_numbers(mask, "action_mask").size)
        length = sum(self.sides) if joined else self.size
        return self._combined(values.flags_of(mask, length, "action_mask"), joined)

    def allowed(self, mask: Any, ended: bool) -> np.ndarray:
        """A checked mask. MultiDiscrete actions may have one for each entry, apart or joined."""
        flags = self._flags(mask)
        return flags if np.count_nonzero(flags) else _or_all(flags[None], np.array([ended]))[0]

    def allowed_batch(self, masks: Any, ended: np.ndarray) -> np.ndarray:
        """(N, size). In a list of masks, None allows everything."""
        rows = len(ended)

        def checked(mask: Any, size: int) -> np.ndarray:
            array = np.atleast_1d(values.as_numbers(mask, "action_mask"))
            if len(array) != rows:
                raise InputError(f"action_mask has {len(array)} rows, but N is {rows}.")
            values.require_shape(array, (rows, size), "action_mask")
            return values.as_flags(array, "action_mask")

        if isinstance(masks, tuple) and self._is_in_parts(masks):
            allowed = self._combined(np.hstack(list(map(checked, masks, self.sides))), True)
        elif isinstance(masks, list) or getattr(masks, "dtype", None) == np.dtype(object):
            everything = np.ones(self.size, bool)
            each = [everything if mask is None else self._flags(mask) for mask in masks]
            allowed = checked(each, self.size)
        else:
            array = np.atleast_1d(values.as_numbers(masks, "action_mask"))
            if array.ndim == 3 and len(array) and self._is_in_parts(array[0]):
                array, joined = array.reshape(len(array), -1), True
            else:
                joined = self._is_joined(array.shape[-1])
            length = sum(self.sides) if joined else self.size
            allowed = self._combined(checked(array, length), joined)
        return _or_all(allowed, ended)

    def require_valid(self, actions: np.ndarray) -> None:
        values.indices_of(actions, 0, self.size, "A stored action")

    def space(self) -> Space:
        return space_of_choices(self._counts, self._starts)

    def describe(self) -> Tree:
        return {"type": "Discrete", "n": self._counts.tolist(), "start": self._starts.tolist()}


class BoxActions:
    continuous, has_choices = True, False

    def __init__(self, low: np.ndarray, high: np.ndarray, dtype: DTypeLike = np.float32) -> None:
        low, high = low.astype(float), high.astype(float)
        bounds = f"{low.tolist()} to {high.tolist()}"
        if not (np.abs([low, high]) < 1e30).all():
            raise ConfigError(
                f"The action bounds must be finite, not infinite: got {bounds}. "
                "Give each action the range that it is really used in."
            )
        if not low.size or not (low < high).all():
            problem = f"Each action's low bound must be below its high bound: got {bounds}."
            raise ConfigError(problem)
        self._dtype, self._shape = np.dtype(dtype), low.shape
        self.size = self.width = low.size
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

    def whole_steps(self) -> np.ndarray:
        """The steps between each action's bounds if it takes whole numbers, and otherwise 0."""
        return 2 * self.half_range.astype(float) * self._whole

    def rows_of(self, actions: np.ndarray) -> list[Any]:
        return list(actions)

    def decode(self, action: Any) -> np.ndarray:
        if self._symmetric and action.shape == self._shape and self._dtype == action.dtype:
            return action * self.half_range
        return self._scale(action.reshape(self._shape))

    def decode_batch(self, actions: Any) -> np.ndarray:
        return self._scale(np.reshape(actions, (len(actions), *self._shape)))

    def encode_batch(self, actions: Any, rows: int, what: str) -> np.ndarray:
        array = values.as_numbers(actions, what)
        if self.size == 1 and array.shape == (rows,):
            array = array.reshape(rows, *self._shape)
        values.require_finite(values.require_shape(array, (rows, *self._shape), what), what)
        unit = (array.astype(float) - self.center) / self.half_range
        if (np.abs(unit) > 1.001).any():
            raise InputError(
                f"{what} has the value {array[np.abs(unit) > 1.001][0]:g}, outside the bounds "
                f"{self.low.tolist()} to {self.high.tolist()}. Give actions as they were "
                "applied, in the environment's units."
            )
        return unit.clip(-1, 1).astype(np.float32).reshape(rows, self.size)

    def allowed(self, mask: Any, ended: Any) -> np.ndarray:
        raise InputError("action_mask needs discrete actions, and these are continuous.")

    allowed_batch = allowed

    def require_valid(self, actions: np.ndarray) -> None:
        values.require_finite(actions, "A stored action")

    def space(self) -> Space:
        return spaces.Box(self.low, self.high, self._shape, self._dtype.type)

    def describe(self) -> Tree:
        low, high = self.low.tolist(), self.high.tolist()
        return {"type": "Box", "low": low, "high": high, "dtype": self._dtype.name}
