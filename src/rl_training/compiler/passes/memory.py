"""Gives each temporary buffer a slot of memory, which is reused once no thread can need it."""

import collections
from collections.abc import Sequence
from typing import Any

from rl_training.compiler.ir.elements import BYTES
from rl_training.compiler.ir.kernels import Buffer
from rl_training.compiler.passes.schedule import Job

Form = tuple[int, int]  # bytes in all, and from one block of samples to the next
Slot = tuple[Form, int]


def allocate(jobs: Sequence[Job]) -> dict[Buffer, Slot]:
    last: dict[Buffer, Job] = {}
    owners: dict[tuple[Buffer, int], set[Any]] = collections.defaultdict(set)  # by stage
    for job in jobs:
        for access in job.kernel.accesses:
            if access.buffer.external is None:
                last[access.buffer] = job
                owners[access.buffer, job.stage].add(job.owner(access))

    def form(buffer: Buffer) -> Form:
        width = BYTES[buffer.kind]
        return buffer.elements * width, buffer.block_stride * width

    def can_follow(old: Buffer, new: Buffer, stage: int) -> bool:
        both = owners[old, stage] | owners[new, stage]
        return last[old].stage < stage or (len(both) == 1 and None not in both)

    free: dict[Form, list[Buffer]] = collections.defaultdict(list)
    slots: dict[Buffer, Slot] = {}
    counts: collections.Counter[Form] = collections.Counter()
    for job in jobs:
        buffers = list(dict.fromkeys(access.buffer for access in job.kernel.accesses))
        for buffer in (buffer for buffer in buffers if buffer in last and buffer not in slots):
            pool = free[form(buffer)]
            old = next((old for old in reversed(pool) if can_follow(old, buffer, job.stage)), None)
            if old is None:
                slots[buffer] = form(buffer), counts[form(buffer)]
                counts[form(buffer)] += 1
            else:
                pool.remove(old)
                slots[buffer] = slots[old]
        for buffer in buffers:
            if last.get(buffer) is job:
                free[form(buffer)].append(buffer)
    return slots
