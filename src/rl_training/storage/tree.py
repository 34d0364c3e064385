"""State as parts hand it over: a tree of JSON values and arrays.

In a tree that was read from a file, each array is a `StoredArray` that is not read until asked.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rl_training.errors import CheckpointError, DamagedCheckpointError, InputError, describe
from rl_training.storage.open_file import OpenFile

Tree = dict[str, Any]

_CHUNK = 1 << 22
_BAD_CONTENT = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError


def bytes_of(array: np.ndarray) -> np.ndarray:
    """A view of a contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class StoredArray:
    """An array in an open file. The file closes when the last of its arrays is dropped."""

    source: OpenFile
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    checksum: int

    def stream(self, out: np.ndarray | None = None) -> None:
        """Check the array's bytes, a chunk at a time, and leave them in `out` if it is given."""
        size = missing = math.prod(self.shape) * self.dtype.itemsize
        checksum = 0
        for start in range(0, size, _CHUNK):
            chunk = self.source.read(self.offset + start, min(_CHUNK, size - start))
            checksum, missing = zlib.crc32(chunk, checksum), missing - len(chunk)
            if out is not None:
                out[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
        if checksum == self.checksum and not missing:
            return
        path = self.source.path
        if self.source.was_overwritten():
            raise CheckpointError(
                f"{path} was overwritten after it was loaded, and before {self.name} was read "
                "from it. Load it again."
            )
        problem = f"{path} is corrupt: the checksum of {self.name} does not match."
        raise DamagedCheckpointError(problem)


def _require(array: StoredArray | np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if (array.shape, array.dtype) != (shape, dtype):
        raise ValueError(f"found {array.dtype}{array.shape} in place of {dtype}{shape}")


def read(
    array: StoredArray | np.ndarray, shape: tuple[int, ...], dtype: DTypeLike = np.float32
) -> np.ndarray:
    """A copy of an array that must have this shape and type."""
    _require(array, shape, np.dtype(dtype))
    out = np.empty(shape, dtype)
    read_into(out, array)
    return out


def read_into(out: np.ndarray, array: StoredArray | np.ndarray) -> None:
    """Fill `out`, with no second copy in memory if it is contiguous."""
    _require(array, out.shape, out.dtype)
    if not isinstance(array, StoredArray):
        out[...] = array
    elif out.flags.c_contiguous:
        array.stream(bytes_of(out))
    else:
        out[...] = read(array, out.shape, out.dtype)


def count(value: Any, limit: float = math.inf) -> int:
    """`value`, if it is a whole number from 0 to `limit`."""
    if type(value) is not int or not 0 <= value <= min(limit, 2**62):
        raise ValueError(f"{value!r} is not a valid count")
    return value


@contextlib.contextmanager
def checkpoint_errors(path: Path) -> Iterator[None]:
    """Turn any error in reading a tree's contents into one error that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except InputError as error:
        raise CheckpointError(f"Cannot load {path}. {error}") from error
    except _BAD_CONTENT as error:
        problem = f"{path} does not hold a valid rl-training state ({describe(error)})."
        raise CheckpointError(problem) from error
