"""A recording as compiled segments, with torch's operations and Python's statements between."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_training.compiler.errors import FaultError, UncoveredError, UnsupportedError
from rl_training.compiler.loaded import LoadedProgram, Workspace
from rl_training.compiler.program import BatchAxes, build
from rl_training.compiler.targets.target import Target
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.compiler.trace import hooks
from rl_training.compiler.trace.counter import Formula, Uses, map_leaves
from rl_training.compiler.trace.recording import (
    PYTHON,
    TORCH,
    Operation,
    Recording,
    Reference,
    elements,
)

_MOST_PAUSES = 200


class Cell(NamedTuple):
    """An input that is computed from the counter."""

    formula: Formula
    evaluate: Callable[[int], Any]
    memory: Any


class Segment(NamedTuple):
    """It is a program, or else one operation."""

    operations: list[Operation]
    cells: list[Cell]  # to compute first
    program: LoadedProgram | None
    run: Callable[[int], None]  # takes the counter, and draws from torch's global generator


def _torch_call(operation: Operation, window: Callable[[Reference], Tensor]) -> Callable[..., None]:
    operator, *given, _ = operation.original
    args, kwargs = map_leaves(given, lambda x: window(x) if isinstance(x, Reference) else x)
    operands = {place.storage for place in (*operation.operands(), *operation.original.written)}
    places = [None if x is None or x.storage in operands else window(x) for x in operation.results]

    def call(counter: int) -> None:
        with torch_threads(1):
            result = operator(*args, **kwargs)
        for place, x in zip(places, _listed(result), strict=False):
            if place is not None:
                if x.shape != place.shape:
                    what = f"{operation.label()} gave a result of another shape than before"
                    raise FaultError(f"{what}, at {operation.where}. It cannot be compiled.")
                place.copy_(x)

    return call


def _listed(result: Any) -> Any:
    return result if isinstance(result, list | tuple) else [result]


def _groups(operations: list[Operation]) -> list[list[Operation]]:
    groups: list[list[Operation]] = []
    for pauses, group in itertools.groupby(operations, lambda one: one.name in (TORCH, PYTHON)):
        run = list(group)
        groups += [[one] for one in run] if pauses else [run]
    return groups


class Segments:
    """What lives from one segment to the next gets memory of its own."""

    def __init__(
        self, recording: Recording, target: Target, workspace: Workspace, axes: BatchAxes, name: str
    ) -> None:
        recording.uses.require_few_values()
        self._recording, self._options = recording, (target, workspace, axes, name)
        self.in_bfloat16, operations = bool(target.products), recording.operations
        while True:
            try:
                self.segments = self._split(operations)
                break
            except UncoveredError as error:
                uncovered = set(map(id, error.operations))
                if not recording.calls_out:
                    raise
                operations = [
                    x._replace(name=TORCH) if id(x) in uncovered else x for x in operations
                ]
        self.operations = operations
        self.written = [recording.storages[number].whole() for number in recording.backups]
        self.has_statements = any(one.name == PYTHON for one in operations)
        tags = (one.original.operator.tags for one in operations if one.name == TORCH)
        programs = [segment.program for segment in self.segments if segment.program]
        drawing = [program for program in programs if program.program.draws]
        self._torch_draws = len(drawing) > 1 or any(
            torch.Tag.nondeterministic_seeded in x for x in tags
        )
        del self._recording

    def _split(self, operations: list[Operation]) -> list[Segment]:
        recording, groups = self._recording, _groups(operations)
        pauses = [group[0] for group in groups if group[0].name in (TORCH, PYTHON)]
        for last in pauses[_MOST_PAUSES:][:1]:
            what = f"uses {last.label()} and other operations that are not compiled"
            raise UnsupportedError(f"{what}, over {_MOST_PAUSES} times", last.where)
        places = [[place for one in group for place in one.places()] for group in groups]
        used = [{place.storage for place in each} for each in places]
        shared = {place.storage for one in pauses for place in one.places()} | set(recording.kept)
        seen: set[int] = set()
        for numbers in used:
            shared |= seen & numbers
            seen |= numbers
        storages, axes = list(recording.storages), list(self._options[2])
        numbers_of = dict(recording.numbers)
        drawn = (one.results[0] for one in pauses if one.label().endswith("randint"))
        samples = {x.shape[axis] for x, axis in axes} or {
            x.shape[0] for x in drawn if x and x.shape
        }
        for place in itertools.chain(*places):
            if place.storage in shared and not (storage := storages[place.storage]).external:
                tensor = recording.kept.get(place.storage)
                tensor = torch.zeros(storage.size, dtype=place.dtype) if tensor is None else tensor
                tensor = elements(tensor.untyped_storage(), place.dtype)
                storages[place.storage] = storage._replace(tensor=tensor, external=True)
                numbers_of[hooks.storage_key(tensor)] = place.storage
                found = (axis for axis, size in enumerate(place.shape) if size in samples)
                axes += [(tensor.as_strided(*place[2:]), axis) for axis in found][:1]
        whole = dataclasses.replace(recording, uses=Uses(0), storages=storages, numbers=numbers_of)
        cells, segments = recording.cells(), []
        for group, numbers in zip(groups, used, strict=True):
            due = [(cells.pop(n), storages[n].tensor.numpy()) for n in sorted(numbers & set(cells))]
            own = [Cell(formula, formula.evaluator(), memory) for formula, memory in due]
            segments.append(Segment(group, own, *self._runner(whole, group, numbers, axes)))
        return segments

    def _runner(
        self, whole: Recording, group: list[Operation], used: set[int], axes: BatchAxes
    ) -> tuple[LoadedProgram | None, Callable[[int], None]]:
        def window(place: Reference) -> Tensor:
            memory = whole.storages[place.storage].tensor.untyped_storage()
            return elements(memory, place.dtype).as_strided(*place[2:])

        if group[0].name == PYTHON:
            return None, group[0].original.operator
        if group[0].name == TORCH:
            return None, _torch_call(group[0], window)
        target, workspace, _, name = self._options
        storages = [
            x._replace(external=x.external and n in used) for n, x in enumerate(whole.storages)
        ]
        outputs = (x for one in group for x in (*one.original.written, *filter(None, one.results)))
        written: dict[int, Any] = dict.fromkeys(place.storage for place in outputs)
        part = dataclasses.replace(whole, operations=group, storages=storages, backups=written)
        built = build(part, target, workspace.threads, axes, name)
        program = LoadedProgram(built, part.inputs(), workspace)
        return program, program.run

    def plain(self) -> Callable[[], Any] | None:
        """The same as `run`, if that has nothing to do in Python."""
        only = self.segments[0] if len(self.segments) == 1 else None
        return only.program.plain() if only and only.program and not only.cells else None

    def are_all_compiled(self) -> bool:
        programs = (segment.program for segment in self.segments)
        return not self._torch_draws and all(x and not x.needs_python() for x in programs)

    def draws(self) -> Iterator[Tensor]:
        """Those of the last call's programs, in their order."""
        for segment in self.segments:
            yield from segment.program.draws() if segment.program else ()

    def run(self, counter: int, seed: int | None, statements: bool = True) -> None:
        if self._torch_draws and seed is not None:
            with seeded(seed):
                return self.run(counter, None, statements)
        for operations, cells, program, run in self.segments:
            for _, evaluate, memory in cells:
                memory[()] = evaluate(counter)
            if program is not None:
                program.run(counter, seed)
            elif statements or operations[0].name != PYTHON:
                run(counter)
        return None
