"""Shares kernels among threads, and groups them into stages that the threads finish together.

A kernel on samples is split by blocks of samples, so a thread goes through a whole forward and
backward pass on its own. Any other is split by its results. No sum is ever split.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl_training.compiler.ir.index import Index, Variable
from rl_training.compiler.ir.kernels import Access, Buffer, Kernel
from rl_training.compiler.targets.target import Target
from rl_training.compiler.targets.tiling import Pattern, Vectors, distance, pattern, vectorise

_FEWEST_CYCLES = 500  # that are worth sharing
_FEWEST_CYCLES_FOR_A_STAGE = 100_000
_LARGE_WEIGHT = 100_000  # elements, of which each thread had better read only a part
_WIDE_TILE = 4  # vectors. A narrower one in bfloat16 waits for its loads

_vectors: dict[tuple[str, Target], Vectors] = {}


@dataclass(eq=False)
class Job:
    kernel: Kernel
    vectors: Vectors
    split: Variable | None
    shares: list[tuple[int, int]]  # each thread's first step of that loop, and its count
    stage: int = 0

    def owner(self, access: Access) -> Any:
        """Accesses with the same owner have each element on the same thread. None is unknown."""
        if self.split is None:
            return "first"
        samples = _samples_in_a_step(access, self.split, self.vectors)
        if samples and samples % access.buffer.width == 0:
            return tuple(first * samples for first, _ in self.shares)
        plain = access.sample is None and all(isinstance(a, Variable) for a, _ in access.row.terms)
        same_way = (self.split, self.split in self.vectors[:2], access.first, access.row)
        return same_way if plain and _is_apart(access, self.split) else None

    def lines(self) -> Iterator[str]:
        arguments = ", ".join(f"{a.buffer.name}+{a.first}" for a in self.kernel.accesses)
        computed, stored, cycles, _ = self.vectors
        yield f"stage {self.stage}, about {cycles:,.0f} cycles, on ({arguments})"
        yield f"  lanes {computed}, transposed to {stored}, split {self.split} {self.shares}"
        yield f"  {self.kernel.text}"


def _samples_in_a_step(access: Access, variable: Variable, vectors: Vectors) -> int:
    """0 unless the steps of the loop take the samples in order, each a run of its own."""
    terms, offset = access.sample or Index()
    if not terms or terms[0][0] != variable or Index(terms[1:], offset).largest >= terms[0][1]:
        return 0
    return terms[0][1] * (vectors.target.lanes if variable in vectors[:2] else 1)


def _is_apart(access: Access, variable: Variable) -> bool:
    """Whether different steps of the loop reach different elements."""
    if access.sample and access.sample.variable == variable:
        return True
    stride = access.row.stride(variable)
    others = [(atom, factor) for atom, factor in access.row.terms if atom != variable]
    if not stride or sum((a.size - 1) * f for a, f in others if f <= stride) >= stride:
        return False
    return not any(factor % (stride * variable.size) for _, factor in others if factor > stride)


def _split(kernel: Kernel, vectors: Vectors, threads: int) -> Variable | None:
    loops = [v for v in kernel.variables if vectors.steps(v) > 1]
    loops = [v for v in loops if all(_is_apart(store.access, v) for store in kernel.stores)]
    for variable in filter(vectors[:2].__contains__, loops):
        if any(pattern(access, variable) is Pattern.BLOCK for access in kernel.accesses):
            shared = [a.row.largest for a in kernel.loads if variable not in a.variables]
            if len(loops) == 1 or vectors.cycles < _FEWEST_CYCLES_FOR_A_STAGE:
                return variable
            blocks = 4 if max(shared, default=0) > _LARGE_WEIGHT else 1  # that a thread should have
            if vectors.steps(variable) >= blocks * threads:
                return variable
            loops.remove(variable)
            break
    if vectors.cycles < _FEWEST_CYCLES or not loops:
        return None
    for variable, access in itertools.product(loops, () if kernel.fold else kernel.loads):
        samples = _samples_in_a_step(access, variable, vectors)
        if samples > access.buffer.width and variable.size % threads == 0:
            return variable  # so that each thread pairs its own samples

    in_pairs = kernel.fold is not None and kernel.fold.in_pairs

    def rank(variable: Variable) -> tuple[float, bool, int]:
        steps = vectors.steps(variable)
        busiest = math.ceil(steps / threads) / steps
        narrows = in_pairs and variable == vectors.computed and steps < _WIDE_TILE * threads
        return round(busiest * threads * 4), narrows, -distance(kernel.stores[0].access, variable)

    return min(loops, key=rank)


def _job(kernel: Kernel, target: Target, threads: int) -> Job:
    if (key := (kernel.text, target)) not in _vectors:
        _vectors[key] = vectorise(kernel, target)
    vectors = _vectors[key]
    split = _split(kernel, vectors, threads) if threads > 1 else None
    if split is None:
        return Job(kernel, vectors, None, [(0, 1)])
    ends = [-(-vectors.steps(split) * share // threads) for share in range(threads + 1)]
    return Job(kernel, vectors, split, [(a, b - a) for a, b in itertools.pairwise(ends)])


def schedule(kernels: Sequence[Kernel], target: Target, threads: int) -> list[Job]:
    """The jobs in the order that they run, each in the earliest stage that it can be in."""
    jobs = [_job(kernel, target, threads) for kernel in kernels]
    History = dict[Buffer, list[tuple[Job, Access, Any]]]
    reads: History = collections.defaultdict(list)
    writes: History = collections.defaultdict(list)
    for job in jobs if threads > 1 else ():
        stored = [store.access for store in job.kernel.stores]
        entries = [(job, access, job.owner(access)) for access in job.kernel.accesses]
        for _, access, owner in entries:
            earlier = writes[access.buffer] + (reads[access.buffer] if access in stored else [])
            for other, theirs, their_owner in earlier:
                if other.stage >= job.stage and access.overlaps(theirs):
                    job.stage = other.stage + (owner is None or owner != their_owner)
        for entry in entries:
            (writes if entry[1] in stored else reads)[entry[1].buffer].append(entry)
    return sorted(jobs, key=lambda job: job.stage)
