"""A function of a learner's that is recorded when it is first called, and compiled from then on."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_training.algorithms.learner import Learner
from rl_training.compiler.check import DiffersError, Effects, run_checked, run_unrecorded
from rl_training.compiler.ir.graph import UnsupportedError
from rl_training.compiler.runtime.pages import return_free_pages
from rl_training.compiler.runtime.program import Program, Workspace
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.compiler.trace.calls import READS
from rl_training.compiler.trace.record import Recording, run_recorded
from rl_training.compiler.trace.scalars import Guard, Symbolic, Uses
from rl_training.compiler.trace.sources import raising_line
from rl_training.compiler.trace.state import Conditions
from rl_training.compiler.trace.watch import Watch

_MOST_VARIANTS = 32
_MOST_CHANGES, _WITHIN_CALLS = 8, 1000  # from outside, of a value that the function reads
_CHECK_GROWTH = 8  # the user's code is checked again at a variant's calls 2, 16, 128, ...
_TOO_LATE = ". Earlier updates may differ from torch's too"


class RefusedError(Exception):
    """The function cannot be compiled. This call has run on torch, and `undo` takes it back."""

    def __init__(self, cause: UnsupportedError, undo: Callable[[], None]) -> None:
        super().__init__(str(cause))
        self.undo = undo


_Trace = list[tuple[str, str | None]]  # each operation and its line: the same for one variant


class _Variant:
    def __init__(
        self, program: Program, guards: list[Guard], conditions: Conditions | None, trace: _Trace
    ) -> None:
        self.program, self.conditions, self.trace = program, conditions, trace
        self.guards = [(formula, value) for formula, value, _ in guards]
        self.calls, self.check_at, self.replaces = 1, 2, False


class CompiledFunction:
    """`function` takes and gives nothing: it reads and writes tensors that stay where they are.

    The learner is `watched` for changes if the user's code can reach it. Its loss always is.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[], None],
        learner: Learner,
        batch_axes: Sequence[tuple[Tensor, int]],
        workspace: Workspace,
        watched: bool,
    ) -> None:
        self._name, self._function, self._learner = name, function, learner
        self._batch_axes, self._workspace, self._watched = batch_axes, workspace, watched
        self._variants: list[_Variant] = []
        self._changed: set[str] = set()
        self._calls = 0
        self._always: Callable[[], Any] | None = None  # a program that needs no checks or inputs
        self._outdated_at: collections.deque[int] = collections.deque(maxlen=_MOST_CHANGES)

    def call(self, seed: int | None) -> Any:
        if self._always is not None:
            return self._always()
        number = self._learner.updates
        self._calls += 1
        for variant in self._variants:
            for formula, value in variant.guards:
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
        learner, outdated = self._learner, self._drop_outdated()
        number = learner.updates
        recording, watch = (
            Recording(Uses(number)),
            Watch(learner if self._watched else learner.loss_fn),
        )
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
                what = f"reads {name}, which changes between updates. Keep it in a tensor"
                raise UnsupportedError(what, where)
            program = self._compile(recording, watch, expected)
        except UnsupportedError as error:
            raise RefusedError(error, recording.roll_back) from None
        if not (self._watched or watch.users_code):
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
                    return run_unrecorded(self._function, recording)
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
            raise RefusedError(error, error.undo) from None

    @contextlib.contextmanager
    def _on_torch(self, seed: int | None, generator_state: Tensor) -> Iterator[None]:
        """Draws follow from the seed or else from that state, and leave the generator as it was."""
        with torch_threads(1), seeded(seed or 0, self._learner.device):
            if seed is None:
                torch.set_rng_state(generator_state)
            yield

    def _run_instead(
        self, error: Exception, recording: Recording, watch: Watch, seed: int | None
    ) -> RefusedError:
        """The user's own error is raised again here. If none is, recording was the cause."""
        watch.state.restore_modes()
        with torch_threads(1), seeded(seed, self._learner.device):
            self._function()
        cause = UnsupportedError(f"cannot be recorded: {error!r}", raising_line(error))
        return RefusedError(cause, recording.roll_back)

    def _run_recorded(self, recording: Recording, watch: Watch, seed: int | None) -> None:
        learner = self._learner
        learner.updates = Symbolic(recording.uses)  # type: ignore[assignment]
        try:
            with (
                torch_threads(1),
                seeded(seed, learner.device),
                watch.tracing(lambda: recording.resumed()),
            ):
                run_recorded(self._function, recording)
        finally:
            learner.updates = getattr(learner.updates, "value", learner.updates)
            watch.replace_stored_numbers()

    def _drop_outdated(self) -> str | None:
        """Forget the variants that read a value which has changed, and name one such value."""
        broken = {v: v.conditions.broken() if v.conditions else [] for v in self._variants}
        self._variants = [variant for variant, names in broken.items() if not names]
        return next((names[0] for names in broken.values() if names), None)

    def _outdated_often(self) -> bool:
        times = self._outdated_at
        times.append(self._calls)
        return len(times) == _MOST_CHANGES and self._calls - times[0] < _WITHIN_CALLS

    def _compile(self, recording: Recording, watch: Watch, expected: _Variant | None) -> Program:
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
        checked = self._watched or bool(watch.users_code)
        trace = [(str(op), op.where) for op in recording.operations] if checked else []
        if expected is not None and not changes:
            if trace == expected.trace:
                return expected.program
            self._give_up_on(expected, trace)
        program = Program(self._name, recording, self._batch_axes, self._workspace)
        if not changes:
            conditions = Conditions(watch.state, self._changed, recording) if checked else None
            variant = _Variant(program, recording.uses.guards, conditions, trace)
            variant.replaces = expected is not None
            if not checked and not variant.guards:
                self._always = program.plain()
            self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]
        return program

    def _give_up_on(self, variant: _Variant, trace: _Trace) -> None:
        """A second recording may differ once, as where the first has filled a hidden cache."""
        self._variants.remove(variant)
        if variant.calls > 2 or variant.replaces:
            pairs = zip(trace, variant.trace, strict=False)
            what = "depends on something in Python that changes between updates"
            what += _TOO_LATE * (variant.calls > 2)
            raise UnsupportedError(what, next((a[1] for a, b in pairs if a != b), None))
