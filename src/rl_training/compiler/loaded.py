"""A program joined to memory and threads, to be called from Python or from a compiled loop."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.errors import FaultError, UnsupportedError
from rl_training.compiler.passes.draws import WORDS
from rl_training.compiler.passes.lower import FAULT
from rl_training.compiler.passes.memory import Slot
from rl_training.compiler.plan import Call, Code
from rl_training.compiler.program import Program
from rl_training.compiler.runtime.calling import built_in
from rl_training.compiler.runtime.pages import zeroed_bytes
from rl_training.compiler.runtime.runner import runner
from rl_training.compiler.runtime.threads import ThreadPool
from rl_training.compiler.scalar.methods import compiled
from rl_training.compiler.scalar.twister import Twister
from rl_training.compiler.targets.llvm.loading import address


class Workspace:
    """The temporary memory and the threads of programs that never run at the same time."""

    def __init__(self, threads: int = 1) -> None:
        self.threads, self.generator, self._slots = threads, torch.Generator(), dict[Slot, Any]()

    @functools.cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool(self.threads)

    def addresses(self, slots: list[Slot]) -> dict[Slot, int]:
        new = [slot for slot in slots if slot not in self._slots]
        self._slots.update(zip(new, zeroed_bytes([form[0] for form, _ in new]), strict=True))
        return {slot: self._slots[slot].ctypes.data for slot in slots}


def _require_fitting(program: Program, inputs: Mapping[int, Tensor], threads: int) -> None:
    if lacking := program.target.lacking_here():
        raise ValueError(f"This CPU cannot run the program, as it has no {lacking}.")
    if threads != program.threads:
        raise ValueError(f"The program needs a workspace of {program.threads} threads.")
    spans = []
    for number, (dtype, size, written) in program.inputs.items():
        x, length = inputs.get(number), size * dtype.itemsize
        if x is None or not x.is_cpu or x.dtype != dtype or x.untyped_storage().nbytes() < length:
            raise ValueError(f"Input {number} must be a CPU tensor on {size} numbers of {dtype}.")
        spans += [(x.untyped_storage().data_ptr(), length, written)] if length else []
    # The compiler takes different storages for different memory.
    for (start, size, written), (later, _, also) in itertools.combinations(sorted(spans), 2):
        if later < start + size and (written or also):
            raise UnsupportedError("writes to memory that two tensors made from NumPy share")


def no_kernel() -> Callable[[], Any]:
    """Like one of `LoadedProgram.kernels`, with nothing to do."""
    task = np.zeros(1, np.uint64)
    return built_in(runner().run, [task.ctypes.data], kept=task)


class LoadedProgram:
    """`inputs` are `recording.inputs()`, or others that lie in their storages as those do."""

    def __init__(
        self, program: Program, inputs: Mapping[int, Tensor], workspace: Workspace | None = None
    ) -> None:
        self.program, self._workspace = program, workspace or Workspace(program.threads)
        _require_fitting(program, inputs, self._workspace.threads)
        self.guards = [(formula.evaluator(), value) for formula, value, _ in program.guards]
        own: dict[Any, Tensor] = {name: draw.empty() for name, draw in program.draws.items()}
        own |= {n: torch.zeros((), dtype=dtype) for n, (_, dtype) in program.cells.items()}
        own[FAULT] = torch.zeros(1, dtype=torch.int32)
        self._memory, self._tables = own, list[np.ndarray]()
        own |= {number: inputs[number].detach() for number in program.inputs}
        self._cells = [(f.evaluator(), own[n].numpy()) for n, (f, _) in program.cells.items()]
        self._fault = own[FAULT].numpy().data
        self._fills = [draw.filler(own[name]) for name, draw in program.draws.items()]
        self._run = self._bind(program.code)
        self._twister: Twister | None = None
        if program.drawing:
            code, (length, shuffles) = program.drawing
            self._twister = twister = Twister(length + 1, shuffles)
            self._memory[WORDS] = torch.from_numpy(twister.memory.view(np.int32))
            self._seed, self._transform = compiled(twister.fill), self._bind(code)
            if not self._draws_as_torch_does():
                self._twister = None

    def _table(self, numbers: list[int]) -> int:
        self._tables.append(np.array(numbers, np.uint64))
        return int(self._tables[-1].ctypes.data)

    def _task(self, calls: list[Call], starts: dict[Any, int]) -> int:
        arguments = self._table([starts[n] + byte for call in calls for n, byte in call.arguments])
        entries = []
        for call in calls:
            entries += [address(call.source, "kernel", self.program.target), arguments, call.first]
            arguments += 8 * len(call.arguments)
        return self._table([*entries, 0])

    def _starts(self, code: Code) -> dict[Any, int]:
        starts = {name: x.untyped_storage().data_ptr() for name, x in self._memory.items()}
        return starts | self._workspace.addresses(code.slots)

    def _bind(self, code: Code) -> Callable[[], Any]:
        starts = self._starts(code)
        tasks = [self._task(calls, starts) for calls in code.tasks]
        if len(tasks) == 1:
            return built_in(runner().run, tasks, unlocked=True)
        stages = len(tasks) // self.program.threads
        return functools.partial(self._workspace.pool.run, self._table(tasks), stages)

    def _draw(self, seed: int | None, by_torch: bool) -> None:
        if seed is None or by_torch:
            generator = None if seed is None else self._workspace.generator.manual_seed(seed)
            for fill in self._fills:
                fill(generator=generator)
        else:
            self._seed(seed & 0xFFFFFFFF)
            self._transform()

    def _draws_as_torch_does(self) -> bool:
        """Some builds of torch draw otherwise, as with MKL. One more word shows the count too."""
        self._draw(0, by_torch=False)
        ours = {n: self._memory[n].to(torch.float64, copy=True) for n in self.program.draws}
        self._draw(0, by_torch=True)
        following = torch.randint(2**24, (), generator=self._workspace.generator)
        return bool(following == self._memory[WORDS][-1] % 2**24) and all(
            torch.allclose(x, self._memory[name].double(), 1e-4, 1e-5 * float(x.abs().max()))
            for name, x in ours.items()
            if x.numel()
        )

    def fault(self) -> str:
        """What the last run has met."""
        return f"{self.program.faults[self._fault[0]]}."

    def draws(self) -> list[Tensor]:
        return [self._memory[name] for name in self.program.draws]

    def kernels(self) -> Iterator[tuple[str | None, Callable[[], Any]]]:
        """Each kernel's line and what runs it alone, in the order of one thread's run."""
        starts = self._starts(self.program.code)
        for call in itertools.chain(*self.program.code.tasks):
            yield call.where, built_in(runner().run, [self._task([call], starts)])

    def plain(self) -> Callable[[], Any] | None:
        """The same as `run`, if that has nothing to do in Python."""
        return None if self._cells or self._fills or self.program.faults else self._run

    def run(self, counter: int = 0, seed: int | None = None) -> None:
        """The caller sees to the `guards`. With no seed, it draws from torch's global generator."""
        for formula, cell in self._cells:
            cell[()] = formula(counter)
        if self._fills:
            self._draw(seed, self._twister is None)
        self._run()
        if self._fault[0]:
            raise FaultError(self.fault())

    def needs_python(self) -> bool:
        """Whether it has cells to compute, or draws that only torch can make."""
        return bool(self._cells) or (bool(self._fills) and self._twister is None)

    def step(self, seed: int) -> bool:
        """`run` for compiled code, unless it `needs_python`. It gives False after a `fault`."""
        if self._twister is not None:
            self._seed(seed)
            self._transform()
        self._run()
        return not self._fault[0]
