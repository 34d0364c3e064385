"""Gives each temporary buffer an address, and reuses it as soon as no thread can still need it."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_training.backends.compiled.kernels import Buffer
from rl_training.backends.compiled.schedule import Job
from rl_training.native.builder import BYTES

_LINE, _PAGE = 64, 4096

Form = tuple[int, int]  # bytes in all, and from one block of samples to the next


class Arena:
    """Temporary memory, which programs that never run at the same time can share."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[Form, int], np.ndarray] = {}

    def address(self, form: Form, number: int) -> int:
        if (form, number) not in self._arrays:
            size = form[0]
            # Large arrays begin at different places in a page, so as not to share cache sets.
            boundary = _PAGE if size > 4 * _PAGE else _LINE
            array = np.zeros(size + boundary + _LINE, np.uint8)
            wanted = 5 * _LINE * len(self._arrays)
            self._arrays[form, number] = array[(wanted - array.ctypes.data) % boundary :]
        return int(self._arrays[form, number].ctypes.data)


def allocate(jobs: Sequence[Job], arena: Arena) -> None:
    last: dict[Buffer, Job] = {}
    owners: dict[tuple[Buffer, int], set[Any]] = collections.defaultdict(set)  # by stage
    for job in jobs:
        for access in job.kernel.accesses:
            if access.buffer.address is None:
                last[access.buffer] = job
                owners[access.buffer, job.stage].add(job.owner(access))

    def form(buffer: Buffer) -> Form:
        width = BYTES[buffer.kind]
        return -(-buffer.elements * width // _LINE) * _LINE, buffer.block_stride * width

    def can_follow(old: Buffer, new: Buffer, stage: int) -> bool:
        both = owners[old, stage] | owners[new, stage]
        return last[old].stage < stage or (len(both) == 1 and None not in both)

    free: dict[Form, list[Buffer]] = collections.defaultdict(list)
    counts: collections.Counter[Form] = collections.Counter()
    for job in jobs:
        buffers = list(dict.fromkeys(access.buffer for access in job.kernel.accesses))
        for buffer in (buffer for buffer in buffers if buffer.address is None):
            pool = free[form(buffer)]
            old = next((old for old in reversed(pool) if can_follow(old, buffer, job.stage)), None)
            if old is None:
                buffer.address = arena.address(form(buffer), counts[form(buffer)])
                counts[form(buffer)] += 1
            else:
                pool.remove(old)
                buffer.address = old.address
        for buffer in buffers:
            if last.get(buffer) is job:
                free[form(buffer)].append(buffer)
