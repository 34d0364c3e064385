"""The passes in order, from a graph to the kernels' sources. Nothing here has an address."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from rl_training.compiler.ir.graph import Graph, Memory
from rl_training.compiler.ir.kernels import Access, Buffer
from rl_training.compiler.passes.bfloat16 import round_products
from rl_training.compiler.passes.fuse import fuse
from rl_training.compiler.passes.lanes import find_lanes
from rl_training.compiler.passes.loops import build_kernels
from rl_training.compiler.passes.memory import Slot, allocate
from rl_training.compiler.passes.pack import pack
from rl_training.compiler.passes.prune import prune
from rl_training.compiler.passes.schedule import Job, schedule
from rl_training.compiler.targets.llvm.emit import emit
from rl_training.compiler.targets.target import Target

Show = Callable[[str, Iterable[str]], None]  # is given a pass's name and its output


class Plan(NamedTuple):
    """Loop nests and their temporary memory, in no language yet."""

    jobs: list[Job]
    slots: dict[Buffer, Slot]


class Call(NamedTuple):
    source: str  # of the kernel, in LLVM's language
    arguments: list[tuple[Memory | Slot, int]]  # each with the byte at which it begins
    first: int
    where: str | None


class Code(NamedTuple):
    slots: list[Slot]
    tasks: list[list[Call]]  # by stage, and within it by thread


_sources: dict[tuple[object, ...], str] = {}


def hide(title: str, lines: Iterable[str]) -> None:
    """Shows nothing."""


def plan(graph: Graph, target: Target, threads: int = 1, show: Show = hide) -> Plan:
    graph = prune(graph)
    graph = pack(round_products(graph, target) if target.products else graph, target)
    show("3-pack.txt", graph.lines())
    fusion = fuse(nodes := graph.needed(), find_lanes(nodes))
    show("4-fuse.txt", fusion.lines())
    jobs = schedule(build_kernels(fusion, target), target, threads)
    show("5-schedule.txt", (line for job in jobs for line in job.lines()))
    slots = allocate(jobs)
    show("6-memory.txt", (f"{buffer.name}: {slot}" for buffer, slot in slots.items()))
    return Plan(jobs, slots)


def _source(job: Job, count: int) -> str:
    key = (job.kernel.text, job.vectors.target, job.split, count)
    if key not in _sources:
        _sources[key] = emit(job.kernel, job.vectors, job.split, count)
    return _sources[key]


def render(planned: Plan, show: Show = hide) -> Code:
    """For LLVM."""
    jobs, slots = planned
    show("7-emit.ll", (_source(job, job.shares[0][1]) for job in jobs))

    def argument(access: Access) -> tuple[Memory | Slot, int]:
        external = access.buffer.external
        return slots[access.buffer] if external is None else external, access.first_byte

    threads = max((len(job.shares) for job in jobs), default=1)
    stages = 1 + max((job.stage for job in jobs), default=0)
    tasks: list[list[Call]] = [[] for _ in range(stages * threads)]
    for job in jobs:
        arguments = list(map(argument, job.kernel.accesses))
        for task, (first, count) in enumerate(job.shares, job.stage * threads):
            if count:
                tasks[task].append(Call(_source(job, count), arguments, first, job.kernel.where))
    return Code(list(dict.fromkeys(slots.values())), tasks)
