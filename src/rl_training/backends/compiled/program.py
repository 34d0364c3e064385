"""The passes in order, from a recording to machine code that is ready to run."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rl_training.backends.compiled.emit import emit
from rl_training.backends.compiled.fuse import fuse
from rl_training.backends.compiled.lanes import find_lanes
from rl_training.backends.compiled.loops import build_kernels
from rl_training.backends.compiled.lower import lower
from rl_training.backends.compiled.memory import Arena, allocate
from rl_training.backends.compiled.pack import pack
from rl_training.backends.compiled.record import Recording
from rl_training.backends.compiled.runner import runner
from rl_training.backends.compiled.schedule import Job, schedule
from rl_training.backends.compiled.threads import ThreadPool
from rl_training.errors import TrainingError
from rl_training.native.loading import address

_functions: dict[tuple[object, ...], int] = {}
_printed = itertools.count(1)


def _function(job: Job, count: int) -> int:
    key = (job.kernel.text, job.split, count)
    if key not in _functions:
        _functions[key] = address(emit(job.kernel, job.vectors, job.split, count), "kernel")
    return _functions[key]


def _printer(name: str) -> Callable[[str, Iterable[str]], None]:
    """With RL_TRAINING_PRINT_PASSES=FOLDER, each pass's output is written to a file there."""
    root = os.environ.get("RL_TRAINING_PRINT_PASSES")
    folder = root and Path(root, f"{next(_printed)}-{name}")

    def show(title: str, lines: Iterable[str]) -> None:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text("\n".join(lines) + "\n", encoding="utf-8")

    return show


class Workspace:
    """The memory and the threads of programs that never run at the same time."""

    def __init__(self, threads: int) -> None:
        self.threads, self.arena, self.generator = threads, Arena(), torch.Generator()

    @functools.cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool(self.threads)


class Program:
    def __init__(
        self,
        name: str,
        recording: Recording,
        batch_axes: Sequence[tuple[Tensor, int]],
        workspace: Workspace,
    ) -> None:
        show = _printer(name)
        show("1-record.txt", recording.lines())
        lowered = lower(recording, batch_axes)
        show("2-lower.txt", lowered.lines())
        graph = pack(lowered.graph)
        show("3-pack.txt", graph.lines())
        fusion = fuse(nodes := graph.needed(), find_lanes(nodes))
        show("4-fuse.txt", fusion.lines())
        jobs = schedule(build_kernels(fusion), workspace.threads)
        allocate(jobs, workspace.arena)
        show("5-schedule.txt", (line for job in jobs for line in job.lines()))
        show("6-emit.ll", (emit(j.kernel, j.vectors, j.split, j.shares[0][1]) for j in jobs))

        self._workspace, self._inputs = workspace, recording.uses.inputs
        self._draws, self._faults = lowered.draws, lowered.faults
        self._fault = lowered.fault.numpy().data
        self._memory: list[Tensor | np.ndarray] = list(lowered.memory)
        stages = [list(group) for _, group in itertools.groupby(jobs, lambda job: job.stage)] or [
            []
        ]
        tasks = [self._task(stage, share) for stage in stages for share in range(workspace.threads)]
        if any(job.split for job in jobs):
            self._run = functools.partial(workspace.pool.run, self._table(tasks), len(stages))
        else:
            self._run = functools.partial(runner().run, tasks[0])

    def _table(self, numbers: list[int]) -> int:
        self._memory.append(table := np.array(numbers, np.uint64))
        return int(table.ctypes.data)

    def _task(self, jobs: list[Job], share: int) -> int:
        calls = [(job, *job.shares[share]) for job in jobs if share < len(job.shares)]
        start = self._table([a.address for job, _, _ in calls for a in job.kernel.accesses])
        entries = []
        for job, first, count in calls:
            entries += [_function(job, count), start, first] if count else []
            start += 8 * len(job.kernel.accesses)
        return self._table([*entries, 0])

    def run(self, number: int, seed: int | None) -> None:
        for formula, cell in self._inputs:
            cell[()] = formula(number)
        if self._draws:
            generator = self._workspace.generator.manual_seed(seed or 0)
            for draw in self._draws:
                draw(generator=generator)
        self._run()
        if self._fault[0]:
            raise TrainingError(f"{self._faults[self._fault[0]]}.")
