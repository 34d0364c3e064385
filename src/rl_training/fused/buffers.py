"""Memory for kernels, laid out for vectors and caches."""

import math

import numpy as np
from numpy.typing import DTypeLike

from rl_training.fused.simd import LANES

LINE = 16  # float32 numbers in a cache line


def aligned(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros that begin on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def stride_for(columns: int) -> int:
    """An odd number of cache lines: rows a power of two apart would evict each other."""
    return (-(-columns // LINE) | 1) * LINE


def split(count: int, shards: int) -> np.ndarray:
    """Bounds of `shards` near-equal parts of `range(count)`, each beginning at a whole vector."""
    vectors = -(-count // LANES)
    bounds = [-(-vectors * shard // shards) * LANES for shard in range(shards + 1)]
    return np.minimum(bounds, count).astype(np.intp)
