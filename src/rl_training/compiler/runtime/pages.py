"""Memory for arrays that compiled code goes through in every run."""

import ctypes
import sys
from collections.abc import Sequence

import numpy as np

_LINE, _PAGE, _HUGE_PAGE = 64, 4096, 2**21


def zeroed_bytes(sizes: Sequence[int]) -> list[np.ndarray]:
    """Arrays side by side, each from the start of a cache line.

    Large ones begin at different places in a page, so as not to share cache sets. NumPy asks the
    system for huge pages from 4 MB on, and pages that are never touched cost nothing.
    """
    starts, end = [], 0
    for number, size in enumerate(sizes):
        boundary = _PAGE if size > 4 * _PAGE else _LINE
        starts.append(end + (5 * _LINE * number - end) % boundary)
        end = starts[-1] + size
    boundary = _HUGE_PAGE if end > _HUGE_PAGE // 4 else _PAGE
    whole = np.zeros((-(-end // boundary) + 1) * boundary, np.uint8)
    whole = whole[-whole.ctypes.data % boundary :]
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def return_free_pages() -> None:
    """glibc keeps freed blocks of up to 32 MB that lie between live ones, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
