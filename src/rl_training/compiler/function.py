"""A function that is recorded when it is first called, and compiled from then on."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl_training.compiler.check import DiffersError, Effects, run_checked, run_unrecorded
from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.loaded import LoadedProgram, Workspace
from rl_training.compiler.program import BatchAxes, build
from rl_training.compiler.runtime.pages import return_free_pages
from rl_training.compiler.targets.target import Target, host_target
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.compiler.trace.calls import READS
from rl_training.compiler.trace.counter import Counter, Uses
from rl_training.compiler.trace.record import Recording, run_recorded
from rl_training.compiler.trace.sources import raising_line
from rl_training.compiler.trace.state import Conditions
from rl_training.compiler.trace.watch import Watch

_MOST_VARIANTS = 32
_MOST_CHANGES, _WITHIN_CALLS = 8, 1000  # from outside, of a value that the function reads
_CHECK_GROWTH = 8  # the user's code is checked again at a variant's calls 2, 16, 128, ...
_TOO_LATE = ". Earlier calls may differ from torch's too"


_Trace = list[tuple[str, str | None]]  # each operation and its line: the same for one variant


class RefusedError(Exception):
    """The function cannot be compiled. This call has run on torch, and `undo` takes it back."""

    def __init__(self, cause: UnsupportedError, undo: Callable[[], None]) -> None:
        super().__init__(str(cause))
        self.undo = undo


@dataclass(eq=False)
class _Variant:
    program: LoadedProgram
    conditions: Conditions | None
    trace: _Trace
    replaces: bool  # another, whose second recording differed
    calls: int = 1
    check_at: int = 2


@dataclass(eq=False)
class CompiledFunction:
    """A function that reads and writes tensors in place, with a program for each of its branches.

    Args:
        function: It takes and returns nothing.
        roots: Objects from which the Python values that it reads are found, to be watched for
            changes. By default, the function itself.
        trusted: Spares it that watch and the check against torch, unless it runs a user's code.
        counter: An integer that may differ in each call.
        batch_axes: The inputs' axes that run over samples. They decide only the speed.
        workspace: Its threads and temporary memory.
        target: The CPU to compile for.
        unwatched: Modules whose code reads only values that need no watching.
        wording: Phrases to replace in the message of a `RefusedError`.
    """

    function: Callable[[], None]
    roots: Sequence[object] = ()
    trusted: bool = False
    counter: Counter = field(default_factory=Counter.unused)
    batch_axes: BatchAxes = ()
    workspace: Workspace = field(default_factory=Workspace)
    target: Target = field(default_factory=host_target)
    unwatched: Sequence[str] = ()
    wording: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._variants: list[_Variant] = []
        self._changed: set[str] = set()
        self._calls = 0
        self._owner, self._attribute = self.counter
        self._always: Callable[[], Any] | None = None  # a program that needs no checks or inputs
        self._outdated_at: collections.deque[int] = collections.deque(maxlen=_MOST_CHANGES)

    def call(self, seed: int | None = None) -> Any:
        """With no seed, it draws from torch's global generator. It may raise `RefusedError`."""
        if self._always is not None:
            return self._always()
        number = getattr(self._owner, self._attribute)
        self._calls += 1
        for variant in self._variants:
            for formula, value in variant.program.guards:
                if formula(number) != value:
                    break
            else:
                if conditions := variant.conditions:
                    if not conditions.hold():
                        continue
                    variant.calls += 1
                    if variant.calls == variant.check_at:
                        variant.check_at *= _CHECK_GROWTH
                        return self._record(seed, variant)
                    for module, training in conditions.switched:
                        module.training = training
                return variant.program.run(number, seed)
        return self._record(seed, None)

    def _record(self, seed: int | None, expected: _Variant | None) -> None:
        number, outdated = getattr(*self.counter), self._drop_outdated()
        recording = Recording(Uses(number))
        watch = Watch(self.roots or [self.function], self.unwatched)
        generator_state = torch.get_rng_state()
        try:
            self._run_recorded(recording, watch, seed)
        except Exception as error:
            recording.roll_back()
            raise self._run_instead(error, recording, watch, seed) from error
        try:
            if refusal := watch.refusal or recording.refusal:
                raise refusal
            if outdated and self._outdated_often():
                name, where = watch.use_of(outdated)
                what = f"reads {name}, which changes between calls. Keep it in a tensor"
                raise UnsupportedError(what, where)
            program = self._compile(recording, watch, expected)
        except UnsupportedError as error:
            raise self._refusal(error, recording.roll_back) from None
        if self.trusted and not watch.users_code:
            recording.roll_back()
            recording.backups.clear()  # before the program's own memory is first touched
            return_free_pages()
            return program.run(number, seed)
        as_recorded = functools.partial(self._on_torch, seed, generator_state)

        def unrecorded() -> Effects | None:
            if watch.changes():
                return None  # a second call would not start as this one did
            watch.state.restore_modes()
            try:
                with as_recorded():
                    return run_unrecorded(self.function, recording)
            except Exception as error:
                raise self._run_instead(error, recording, watch, seed) from error

        def compiled() -> None:
            if seed is None:
                torch.set_rng_state(generator_state)
            program.run(number, seed)

        try:
            with torch_threads(1):
                brief = expected is None and recording.is_large()  # the next call is checked too
                run_checked(compiled, recording, unrecorded, as_recorded, brief)
        except DiffersError as error:
            error.what += _TOO_LATE * (expected is not None and expected.calls > 2)
            raise self._refusal(error, error.undo) from None

    @contextlib.contextmanager
    def _on_torch(self, seed: int | None, generator_state: Tensor) -> Iterator[None]:
        """Draws follow from the seed or else from that state, and leave the generator as it was."""
        with torch_threads(1), seeded(seed or 0):
            if seed is None:
                torch.set_rng_state(generator_state)
            yield

    def _run_instead(
        self, error: Exception, recording: Recording, watch: Watch, seed: int | None
    ) -> RefusedError:
        """The user's own error is raised again here. If none is, recording was the cause."""
        watch.state.restore_modes()
        with torch_threads(1), seeded(seed):
            self.function()
        cause = UnsupportedError(f"cannot be recorded: {error!r}", raising_line(error))
        return RefusedError(cause, recording.roll_back)

    def _run_recorded(self, recording: Recording, watch: Watch, seed: int | None) -> None:
        try:
            with (
                self.counter.replaced(recording.uses),
                torch_threads(1),
                seeded(seed),
                watch.tracing(lambda: recording.resumed()),
            ):
                run_recorded(self.function, recording)
        finally:
            watch.replace_stored_numbers()

    def _refusal(self, cause: UnsupportedError, undo: Callable[[], None]) -> RefusedError:
        for phrase, replacement in self.wording.items():
            cause.what = cause.what.replace(phrase, replacement)
        return RefusedError(cause, undo)

    def _drop_outdated(self) -> str | None:
        """Forget the variants that read a value which has changed, and name one such value."""
        broken = {v: v.conditions.broken() if v.conditions else [] for v in self._variants}
        self._variants = [variant for variant, names in broken.items() if not names]
        return next((names[0] for names in broken.values() if names), None)

    def _outdated_often(self) -> bool:
        times = self._outdated_at
        times.append(self._calls)
        return len(times) == _MOST_CHANGES and self._calls - times[0] < _WITHIN_CALLS

    def _compile(
        self, recording: Recording, watch: Watch, expected: _Variant | None
    ) -> LoadedProgram:
        recording.uses.require_few_values()
        for name in watch.state.arrays_written(recording):
            raise UnsupportedError(f"{READS}, through {name}", watch.use_of(name)[1])
        changes = watch.changes()
        for name, where in changes.items():  # once is fine: that is how a value is cached
            if name in self._changed:
                what = f"changes {name} in Python. Keep such state in a tensor, changed in place"
                raise UnsupportedError(what, where)
        self._changed.update(changes)
        if changes:
            self._variants = []
        checked = not self.trusted or bool(watch.users_code)
        trace = [(str(op), op.where) for op in recording.operations] if checked else []
        if expected is not None and not changes:
            if trace == expected.trace:
                return expected.program
            self._give_up_on(expected, trace)
        name = getattr(self.function, "__name__", "program").strip("<>")
        built = build(recording, self.target, self.workspace.threads, self.batch_axes, name)
        program = LoadedProgram(built, recording.inputs(), self.workspace)
        if not changes:
            found = (watch.state, self._changed, recording, self._attribute)
            conditions = Conditions(*found) if checked else None
            variant = _Variant(program, conditions, trace, replaces=expected is not None)
            if not checked and not program.guards:
                self._always = program.plain()
            self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]
        return program

    def _give_up_on(self, variant: _Variant, trace: _Trace) -> None:
        """A second recording may differ once, as where the first has filled a hidden cache."""
        self._variants.remove(variant)
        if variant.calls > 2 or variant.replaces:
            pairs = zip(trace, variant.trace, strict=False)
            what = "depends on something in Python that changes between calls"
            what += _TOO_LATE * (variant.calls > 2)
            raise UnsupportedError(what, next((a[1] for a, b in pairs if a != b), None))
