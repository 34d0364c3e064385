"""The passes in order, from a recording to calls of machine code. Nothing here has an address."""

import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rl_training.compiler.ir.graph import Lanes
from rl_training.compiler.ir.kernels import Access
from rl_training.compiler.passes.fuse import fuse
from rl_training.compiler.passes.lanes import find_lanes
from rl_training.compiler.passes.loops import build_kernels
from rl_training.compiler.passes.lower import Input, lower
from rl_training.compiler.passes.memory import Slot, allocate
from rl_training.compiler.passes.pack import pack
from rl_training.compiler.passes.prune import prune
from rl_training.compiler.passes.schedule import Job, schedule
from rl_training.compiler.targets.llvm.emit import emit
from rl_training.compiler.targets.llvm.loading import address
from rl_training.compiler.trace.record import Recording

_MOST_PLANS = 256  # kept for other agents of the same kind


class Call(NamedTuple):
    function: int
    arguments: list[tuple[int, int]]  # each a number among the inputs and slots, and a byte in it
    first: int


class Plan(NamedTuple):
    inputs: list[Input]
    slots: list[Slot]
    tasks: list[list[Call]]  # by stage, and within it by thread
    faults: dict[int, str]


_functions: dict[tuple[object, ...], int] = {}
_plans: dict[str, Plan] = {}
_printed = itertools.count(1)


def _function(job: Job, count: int) -> int:
    key = (job.kernel.text, job.split, count)
    if key not in _functions:
        _functions[key] = address(emit(job.kernel, job.vectors, job.split, count), "kernel")
    return _functions[key]


def _compile(
    recording: Recording,
    lanes: dict[int, Lanes],
    threads: int,
    show: Callable[[str, Iterable[str]], None],
) -> Plan:
    show("1-record.txt", recording.lines())
    lowered = lower(recording, lanes)
    show("2-lower.txt", lowered.graph.lines())
    graph = pack(prune(lowered.graph))
    show("3-pack.txt", graph.lines())
    fusion = fuse(nodes := graph.needed(), find_lanes(nodes))
    show("4-fuse.txt", fusion.lines())
    jobs = schedule(build_kernels(fusion), threads)
    show("5-schedule.txt", (line for job in jobs for line in job.lines()))
    slot_of = allocate(jobs)
    show("6-memory.txt", (f"{buffer.name}: {slot}" for buffer, slot in slot_of.items()))
    show("7-emit.ll", (emit(job.kernel, job.vectors, job.split, job.shares[0][1]) for job in jobs))

    slots = list(dict.fromkeys(slot_of.values()))
    numbers = {slot: number for number, slot in enumerate(slots, len(lowered.inputs))}

    def argument(access: Access) -> tuple[int, int]:
        external = access.buffer.external
        return numbers[slot_of[access.buffer]] if external is None else external, access.first_byte

    threads = max((len(job.shares) for job in jobs), default=1)
    stages = 1 + max((job.stage for job in jobs), default=0)
    tasks: list[list[Call]] = [[] for _ in range(stages * threads)]
    for job in jobs:
        arguments = list(map(argument, job.kernel.accesses))
        for task, (first, count) in enumerate(job.shares, job.stage * threads):
            tasks[task] += [Call(_function(job, count), arguments, first)] if count else []
    return Plan(lowered.inputs, slots, tasks, lowered.faults)


def plan_for(name: str, recording: Recording, lanes: dict[int, Lanes], threads: int) -> Plan:
    """With RL_TRAINING_PRINT_PASSES=FOLDER, each pass's output is written to a file there."""
    if root := os.environ.get("RL_TRAINING_PRINT_PASSES"):
        folder = Path(root, f"{next(_printed)}-{name}")
        folder.mkdir(parents=True, exist_ok=True)

        def write(title: str, lines: Iterable[str]) -> None:
            (folder / title).write_text("\n".join(lines) + "\n", encoding="utf-8")

        return _compile(recording, lanes, threads, write)
    storages = [(one.external, one.size, one.tensor.dtype) for one in recording.storages]
    key = "\n".join([*recording.lines(), f"{storages} {lanes} {threads}"])
    plan = _plans.get(key) or _compile(recording, lanes, threads, lambda title, lines: None)
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan
