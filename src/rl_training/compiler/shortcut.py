"""The usual call of a compiled function as machine code: its tests, its inputs and its programs.

Formulas go through Python's own operators, as chains of `map`. That needs no interpreter, and gives
the very numbers that Python does.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

from rl_training.compiler.errors import FaultError
from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.loaded import LoadedProgram
from rl_training.compiler.scalar.methods import compiled
from rl_training.compiler.segments import Cell
from rl_training.compiler.trace.counter import Counter
from rl_training.compiler.variants import Variant

# It takes a seed. It gives False, and has done nothing, if the call needs Python.
Shortcut = Callable[[int], Any]

NO_SEED = -1


def no_shortcut(seed: int) -> bool:
    return False


def _each_time(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    """Calls `function` with the operands, of which an iterator stands for its next item."""
    streams = (x if isinstance(x, Iterator) else repeat(x) for x in operands)
    return map(function, *streams).__next__


def _filler(cell: Cell, counts: Iterator[int]) -> Callable[[], Any]:
    return _each_time(operator.setitem, cell.memory, (), cell.formula.stream(counts))


class _Way:
    """One variant. `holds` and `run` are written to be compiled."""

    def __init__(self, variant: Variant, counter: Counter) -> None:
        self._variant, self._probe, self._conditions = variant, variant.probe, variant.conditions
        self._counts = counts = map(getattr, repeat(counter.owner), repeat(counter.attribute))
        self._reads = [
            _each_time(setattr, source, "value", itertools.starmap(source.read, repeat(())))
            for source in variant.guards.sources
        ]
        self._failures = [
            _each_time(operator.ne, formula.stream(counts), value)
            for formula, value, _ in variant.guards.guards
        ]
        self._programs = [
            ([_filler(cell, counts) for cell in segment.cells], segment.program)
            for segment in variant.segments.segments
            if segment.program is not None
        ]
        self._draws = any(program.program.draws for _, program in self._programs)

    def holds(self) -> bool:
        for read in self._reads:
            read()
        for fails in self._failures:
            if fails():
                return False
        return self._conditions is None or self._conditions.hold()

    def run(self, seed: int) -> bool:
        variant = self._variant
        if self._draws and seed == NO_SEED:
            return False
        if self._conditions is not None:
            if current(variant.calls) + 1 == variant.check_at:
                return False
            variant.calls += 1
            for module, training in self._conditions.switched:
                module.training = training
        for fills, program in self._programs:
            for fill in fills:
                fill()
            if not program.step(seed):
                self._fail(program)
        if variant.handover is not None or (self._probe is not None and self._probe.flag[0]):
            self._finish()
        return True

    @in_python
    def _fail(self, program: LoadedProgram) -> None:
        raise self._variant.explained(FaultError(program.fault()))

    @in_python
    def _finish(self) -> None:
        self._variant.finish(next(self._counts))


def _take(ways: list[_Way], calls: Any, seed: int) -> bool:
    for way in ways:
        if way.holds():
            is_taken = way.run(seed)
            calls[0] += is_taken
            return is_taken
    return False


def shortcut_through(variants: Sequence[Variant], counter: Counter, calls: Any) -> Shortcut:
    """It adds the calls that it makes to `calls[0]`, and drops their results."""
    ways = [_Way(variant, counter) for variant in variants if variant.segments.are_all_compiled()]
    return compiled(_take, ways, calls) if ways else no_shortcut
