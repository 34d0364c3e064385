"""A plan joined to memory and threads, ready to run."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.ir.graph import Lanes, UnsupportedError
from rl_training.compiler.passes.lower import FAULT, Input
from rl_training.compiler.passes.memory import Arena
from rl_training.compiler.plan import Call, plan_for
from rl_training.compiler.runtime.calling import built_in
from rl_training.compiler.runtime.runner import runner
from rl_training.compiler.runtime.threads import ThreadPool
from rl_training.compiler.trace import hooks
from rl_training.compiler.trace.record import Recording
from rl_training.errors import TrainingError


class Workspace:
    """The memory and the threads of programs that never run at the same time."""

    def __init__(self, threads: int) -> None:
        self.threads, self.arena, self.generator = threads, Arena(), torch.Generator()

    @functools.cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool(self.threads)


def _require_apart(recording: Recording) -> None:
    """The compiler takes different storages for different memory."""
    spans = sorted(
        (memory.data_ptr(), memory.nbytes(), number in recording.backups)
        for number, storage in enumerate(recording.storages)
        if storage.external and (memory := storage.tensor.untyped_storage()).nbytes()
    )
    for (start, size, written), (later, _, also_written) in itertools.combinations(spans, 2):
        if later < start + size and (written or also_written):
            raise UnsupportedError("writes to memory that two tensors made from NumPy share")


class Program:
    """`batch_axes` names the inputs' axes that run over samples."""

    def __init__(
        self,
        name: str,
        recording: Recording,
        batch_axes: Sequence[tuple[Tensor, int]],
        workspace: Workspace,
    ) -> None:
        _require_apart(recording)
        lanes = {
            recording.numbers[key]: Lanes(tensor.stride(axis), tensor.shape[axis])
            for tensor, axis in batch_axes
            if (key := hooks.storage_key(tensor)) in recording.numbers and tensor.shape[axis] > 1
        }
        plan = plan_for(name, recording, lanes, workspace.threads)
        self._workspace, self._cells, self._faults = workspace, recording.uses.inputs, plan.faults
        self._fault = np.zeros(1, np.int32).data
        self._draws: list[Callable[..., Any]] = []
        self._tensors = [self._tensor(source, recording) for source in plan.inputs]
        self._tables: list[np.ndarray] = []
        starts = [tensor.untyped_storage().data_ptr() for tensor in self._tensors]
        starts += workspace.arena.addresses(plan.slots)
        tasks = [self._task(calls, starts) for calls in plan.tasks]
        self._run: Callable[[], Any] = built_in(runner().run, tasks[:1], unlocked=True)
        if len(tasks) > 1:
            stages = len(tasks) // workspace.threads
            self._run = functools.partial(workspace.pool.run, self._table(tasks), stages)

    def _tensor(self, source: Input, recording: Recording) -> Tensor:
        if source == FAULT:
            return torch.from_numpy(np.asarray(self._fault))
        if isinstance(source, int):
            return recording.storages[source].tensor
        (result,) = filter(None, source.results)
        buffer = torch.empty_strided(result.shape, result.strides, dtype=result.dtype)
        self._draws.append(
            functools.partial(torch.randperm, *source.args, out=buffer)
            if source.name == "randperm"
            else functools.partial(getattr(buffer, source.name), *source.args[1:])
        )
        return buffer

    def _table(self, numbers: list[int]) -> int:
        self._tables.append(np.array(numbers, np.uint64))
        return int(self._tables[-1].ctypes.data)

    def _task(self, calls: list[Call], starts: list[int]) -> int:
        arguments = self._table([starts[n] + byte for call in calls for n, byte in call.arguments])
        entries = []
        for call in calls:
            entries += [call.function, arguments, call.first]
            arguments += 8 * len(call.arguments)
        return self._table([*entries, 0])

    def plain(self) -> Callable[[], Any] | None:
        """The same as `run`, if that has nothing to do in Python."""
        return None if self._cells or self._draws or self._faults else self._run

    def run(self, number: int, seed: int | None) -> None:
        """Without a seed it draws from torch's global generator, as the code itself would."""
        for formula, cell in self._cells:
            cell[()] = formula(number)
        if self._draws:
            generator = None if seed is None else self._workspace.generator.manual_seed(seed)
            for draw in self._draws:
                draw(generator=generator)
        self._run()
        if self._fault[0]:
            raise TrainingError(f"{self._faults[self._fault[0]]}.")
