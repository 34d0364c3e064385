"""Checked copies of the numbers that callers and environments hand over."""

import reprlib
from typing import Any

import numpy as np

from rl_training.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)
_MOST_SUMMED = 8192
_PLAIN_NUMBERS = {float, int, np.float64, np.float32}


def as_numbers(value: Any, what: str) -> np.ndarray:
    """A list, tuple, array, tensor or scalar as an array, which may share its memory."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    elif isinstance(value, (list, tuple)) and value and hasattr(value[0], "detach"):
        value = [as_numbers(item, what) for item in value]
    try:
        array = np.asarray(value)
        if array.dtype == object:  # such as a table's row, whose columns have several types
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise InputError(f"{what} must be numbers, not {reprlib.repr(value)}.")
    return array


def require_finite(array: np.ndarray, what: str) -> np.ndarray:
    """Refuses NaN, infinity, and numbers that float32 would turn into that."""
    if array.dtype.kind != "f":
        return array
    # One operation settles the usual case. Larger sums would wake the threads of NumPy's BLAS.
    if array.size <= _MOST_SUMMED and float(np.vdot(array, array)) < FLOAT32_MAX:
        return array
    if not (fine := np.abs(array) <= np.float32(FLOAT32_MAX)).all():
        bad = array[~fine].flat[0]
        kind = "NaN" if np.isnan(bad) else "infinite" if np.isinf(bad) else f"too large ({bad:g})"
        raise InputError(f"{what} must be finite, but a value is {kind}.")
    return array


def require_shape(array: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    if array.shape != shape:
        raise InputError(f"{what} has shape {array.shape}, but must have shape {shape}.")
    return array


def one_reward(value: Any) -> float:
    if type(value) in _PLAIN_NUMBERS and -FLOAT32_MAX < value < FLOAT32_MAX:
        return float(value)
    return float(rewards_of(value, 1, "The reward")[0])


def rewards_of(values: Any, rows: int, what: str = "rewards") -> np.ndarray:
    return require_finite(_column(values, rows, what), what)


def one_flag(value: Any, what: str) -> bool:
    return bool(value if type(value) in (bool, np.bool_) else flags_of(value, 1, what)[0])


def flags_of(values: Any, rows: int, what: str) -> np.ndarray:
    return as_flags(_column(values, rows, what), what)


def as_flags(array: np.ndarray, what: str) -> np.ndarray:
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise InputError(f"{what} must be true or false, not {reprlib.repr(array.tolist())}.")
    return array.astype(bool, copy=False)


def _column(values: Any, rows: int, what: str) -> np.ndarray:
    array = as_numbers(values, what)
    if array.shape == (rows,):
        return array
    if array.size != rows or (array.ndim and len(array) != rows):
        expected = "be a single value" if rows == 1 else f"have shape ({rows},)"
        raise InputError(f"{what} has shape {array.shape}, but must {expected}.")
    return array.reshape(rows)


def indices_of(values: Any, start: Any, count: Any, what: str) -> np.ndarray:
    """Members of `range(start, start + count)`, counted from 0. The limits may be arrays."""
    array = as_numbers(values, what)
    valid = (array >= start) & (array < start + count)
    if array.dtype.kind == "f":
        valid &= array == np.floor(array)
    if not valid.all():
        first, last = np.asarray(start).tolist(), np.asarray(start + count - 1).tolist()
        raise InputError(
            f"{what} must be a whole number from {first} to {last}, not {array[~valid].flat[0]}."
        )
    return array.astype(np.int64) - start
