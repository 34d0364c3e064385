"""A function that is recorded when it is first called, and compiled from then on."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_training.compiler.arguments import Arguments
from rl_training.compiler.check import DiffersError
from rl_training.compiler.errors import RefusedError, UnsupportedError
from rl_training.compiler.loaded import Workspace
from rl_training.compiler.nans import NanProbe
from rl_training.compiler.program import BatchAxes
from rl_training.compiler.recorded_call import RecordedCall
from rl_training.compiler.runtime.pages import return_free_pages
from rl_training.compiler.scalar.methods import counters
from rl_training.compiler.segments import Segments
from rl_training.compiler.shortcut import Shortcut, no_shortcut, shortcut_through
from rl_training.compiler.targets.target import Target, host_target
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.compiler.trace import gradients, masks
from rl_training.compiler.trace.conditions import Conditions
from rl_training.compiler.trace.counter import READS, Counter, Uses
from rl_training.compiler.trace.numbers import can_follow
from rl_training.compiler.trace.recording import Recording
from rl_training.compiler.trace.slots import SIMPLE, Place, Slot
from rl_training.compiler.trace.watch import Change, Watch
from rl_training.compiler.variants import Guards, OnTorch, Trace, Variant

CALLS_BEFORE_A_SHORTCUT = 100  # with no recording among them. Making one takes a few milliseconds

_MOST_VARIANTS = 32
_MOST_CHANGES, _WITHIN_CALLS = 8, 1000  # from outside, of a value that the function reads
_MOST_CACHED = 3  # changes by the function itself, as an optimizer makes to its state
_CHECK_GROWTH = 8  # the user's code is checked again at a variant's calls 2, 16, 128, ...
_TOO_LATE = ". Earlier calls may differ from torch's too"


class _Rate:
    def __init__(self, most: int) -> None:
        self._times: collections.deque[int] = collections.deque(maxlen=most)

    def is_too_high(self, call: int) -> bool:
        """With one more event, in that call."""
        self._times.append(call)
        return len(self._times) == self._times.maxlen and call - self._times[0] < _WITHIN_CALLS


@dataclass(eq=False)
class CompiledFunction:
    """A function that reads and writes tensors in place, with a program for each of its branches.

    Args:
        function: It takes nothing.
        roots: Objects from which the Python values that it reads are found, to be watched for
            changes. By default, the function itself.
        trusted: Spares it that watch and the check against torch, unless it runs a user's code.
        counter: An integer that may differ in each call.
        batch_axes: The inputs' axes that run over samples. They decide only the speed.
        workspace: Its threads and temporary memory, or what chooses them.
        target: The CPU to compile for.
        unwatched: Modules whose code reads only values that need no watching.
        wording: Phrases to replace in the message of a `RefusedError`.
        on_torch: If given, a branch that cannot be compiled runs on torch while the others stay
            compiled, and this is told why.
        on_nan: Is told where a user's code first makes a NaN.
        arguments: What it takes its arguments from, if it has any.
        exact: Whether a call that sets up state, such as an optimizer's, has compiled results too.
    """

    function: Callable[[], Any]
    roots: Sequence[object] = ()
    trusted: bool = False
    counter: Counter = field(default_factory=Counter.unused)
    batch_axes: BatchAxes = ()
    workspace: Workspace | Callable[[Recording], Workspace] = field(default_factory=Workspace)
    target: Target = field(default_factory=host_target)
    unwatched: Sequence[str] = ()
    wording: Mapping[str, str] = field(default_factory=dict)
    on_torch: Callable[[str], None] | None = None
    on_nan: Callable[[str], None] | None = None
    arguments: Arguments | None = None
    exact: bool = True

    def __post_init__(self) -> None:
        self.variants: list[Variant] = []
        self.torch_variants: list[OnTorch] = []
        self._changing: set[Place] = set()
        self._set: dict[Place, _Rate] = collections.defaultdict(lambda: _Rate(_MOST_CACHED))
        self._set_names: set[str] = set()
        self._calls = counters(1)
        self.shortcut: Shortcut = no_shortcut
        self._calls_to_shortcut = CALLS_BEFORE_A_SHORTCUT
        self._owner, self._attribute = self.counter
        self._always: Callable[[], Any] | None = None  # a program that needs no checks or inputs
        self._outdated, self._recorded = _Rate(_MOST_CHANGES), _Rate(2 * _MOST_VARIANTS)

    def __call__(self, seed: int | None) -> None:
        """`call` for a caller that tries the `shortcut` first, which may be another afterwards."""
        self.call(seed)
        self._calls_to_shortcut -= 1
        if not self._calls_to_shortcut:
            self.shortcut = shortcut_through(self.variants, self.counter, self._calls)

    def call(self, seed: int | None = None) -> Any:
        """With no seed, it draws from torch's global generator. It may raise `RefusedError`."""
        if self._always is not None:
            return self._always()
        number = getattr(self._owner, self._attribute)
        self._calls[0] += 1
        for variant in self.variants:
            if variant.guards.hold(number):
                if conditions := variant.conditions:
                    if not conditions.hold():
                        continue
                    variant.calls += 1
                    if variant.calls == variant.check_at:
                        variant.check_at *= _CHECK_GROWTH
                        return self._record(seed, variant)
                    for module, training in conditions.switched:
                        module.training = training
                return variant.run(number, seed)
        return self._miss(number, seed)

    def _miss(self, number: int, seed: int | None) -> Any:
        for way in self.torch_variants:
            if way.guards.hold(number) and not any(map(Slot.changed, way.slots)):
                way.calls += 1
                with seeded(seed), torch_threads(1) if self.exact else contextlib.nullcontext():
                    return self.function()
        leaves = [x for one in self.variants if one.conditions for x in one.conditions.leaves]
        if gradients.adopt(leaves):
            self._calls[0] -= 1
            return self.call(seed)
        return self._record(seed, None)

    def _record(self, seed: int | None, expected: Variant | None) -> Any:
        self.shortcut, self._calls_to_shortcut = no_shortcut, CALLS_BEFORE_A_SHORTCUT
        outdated = self._drop_outdated()
        recording = Recording(Uses(getattr(*self.counter)), calls_out=True)
        watch = Watch(recording, self.roots or [self.function], self.unwatched, self._changing)
        call = RecordedCall(self.function, self.arguments, self.counter, watch, seed)
        masks.hold_inputs(recording, [tensor for tensor, _ in self.batch_axes])
        changes = watch.changes()
        followed = {place for place, one in changes.items() if one.slot and can_follow(one.slot)}
        self._changing |= followed
        try:
            if recording.refusal:
                return self._leave_to_torch(call, recording.refusal, bool(followed))
            self._require_steady(call, outdated, expected)
            self._note_changes({x: one for x, one in changes.items() if x not in followed})
            if changes.keys() - followed and not self.exact:
                call.leave_grads_in_buffers()  # where the next program will look for them
                return call.returned
            variant = self._compile(call, expected, bool(changes))
        except UnsupportedError as error:
            raise RefusedError(self._worded(error), recording.roll_back, call.returned) from None
        if variant.conditions is None:
            recording.roll_back()
            recording.backups.clear()  # before the program's own memory is first touched
            return_free_pages()
            return variant.run(recording.uses.number, seed)
        return self._run_checked(call, variant, expected, bool(changes))

    def _run_checked(
        self, call: RecordedCall, variant: Variant, expected: Variant | None, changed: bool
    ) -> Any:
        # Otherwise a second call would not start as this one did, or would be noticed.
        repeatable = not changed and not variant.segments.has_statements
        brief = expected is None and call.recording.is_large()  # the next call is checked too
        try:
            call.check(variant.segments, repeatable, brief)
        except DiffersError as error:
            error.what += _TOO_LATE * (expected is not None and expected.calls > 2)
            raise RefusedError(self._worded(error), error.undo, call.returned) from None
        return variant.finish(call.recording.uses.number)

    def _worded(self, cause: UnsupportedError) -> UnsupportedError:
        for phrase, replacement in self.wording.items():
            cause.what = cause.what.replace(phrase, replacement)
        return cause

    def _leave_to_torch(self, call: RecordedCall, cause: UnsupportedError, followed: bool) -> Any:
        """The call has run there. So will each that takes the same way to that line."""
        uses, slots = call.recording.uses, call.watch.state.slots[: call.watch.met_before_refusal]
        may_be_rare = followed or not self.exact or not uses.are_mostly_true()
        if not self.on_torch or not may_be_rare or self._recorded.is_too_high(self._calls[0]):
            raise cause
        uses.require_few_values()
        simple = [slot for slot in slots if slot.write and isinstance(slot.value, SIMPLE)]
        simple = [slot for slot in simple if slot.name != self._attribute]
        self.torch_variants.append(OnTorch(Guards(uses), simple, self._worded(cause)))
        self.on_torch(str(cause))
        return call.returned

    def _drop_outdated(self) -> str | None:
        """Forget the variants that read a value which has changed, and name one such value.

        A number is followed from now on, and is not named.
        """
        broken = {v: v.conditions.broken() if v.conditions else [] for v in self.variants}
        stale = {way: list(filter(Slot.changed, way.slots)) for way in self.torch_variants}
        self.variants = [variant for variant, slots in broken.items() if not slots]
        self.torch_variants = [way for way, slots in stale.items() if not slots]
        slots = [slot for each in (*broken.values(), *stale.values()) for slot in each]
        self._changing.update(slot.place for slot in slots if can_follow(slot))
        return next((slot.name for slot in slots if not can_follow(slot)), None)

    def _require_steady(
        self, call: RecordedCall, outdated: str | None, expected: Variant | None
    ) -> None:
        """Recording again and again would be far slower than torch."""
        name, where = call.watch.use_of(outdated) if outdated else (None, None)
        for formula, value, line in call.recording.uses.guards:
            if formula.function is not type and not isinstance(value, bool) and not expected:
                name, where = next(((x.__name__, line) for x in formula.sources()), (name, where))
        if name and self._outdated.is_too_high(self._calls[0]):
            what = f"reads {name}, which changes between calls. Keep it in a tensor"
            raise UnsupportedError(what, where)
        if expected is None and self._recorded.is_too_high(self._calls[0]):
            raise UnsupportedError("the code takes too many different ways")
        for array in call.watch.state.arrays_written(call.recording):
            raise UnsupportedError(f"{READS}, through {array}", call.watch.use_of(array)[1])

    def _note_changes(self, changes: dict[Place, Change]) -> None:
        """A few times are fine: that is how a value is cached."""
        for place, (name, where, _) in changes.items():
            self._set_names.add(name)
            if self._set[place].is_too_high(self._calls[0]):
                what = f"changes {name} in Python. Keep such state in a tensor, changed in place"
                raise UnsupportedError(what, where)
        if changes:
            self.variants = []

    def _compile(self, call: RecordedCall, expected: Variant | None, changed: bool) -> Variant:
        recording, watch, handover = call.recording, call.watch, call.handover
        checked = not self.trusted or bool(watch.users_code)
        trace = [(str(op), op.where) for op in recording.operations] if checked else []
        if expected in self.variants:
            self.variants.remove(expected)
        if expected is not None and not changed and trace != expected.trace:
            _require_first_difference(expected, trace)
        probe = conditions = None
        if checked:
            found = (watch.state, self._set_names, recording, self._attribute, handover.at_start)
            conditions = Conditions(*found)
        if checked and self.on_nan:
            probe = NanProbe(recording, call.result.buffers(), self.on_nan)
        if callable(self.workspace):
            self.workspace = self.workspace(recording)
        name = getattr(self.function, "__name__", "program").strip("<>")
        options = self.target, self.workspace, self.batch_axes, name
        segments = Segments(probe.recording if probe else recording, *options)
        parts = Guards(recording.uses), segments, handover if handover.is_needed() else None
        variant = Variant(*parts, call.result, probe, conditions, trace)
        if expected is not None and trace == expected.trace:
            variant.calls, variant.check_at = expected.calls, expected.check_at
        variant.replaces = expected is not None and (trace != expected.trace or expected.replaces)
        if not changed:
            if not checked and not variant.guards and call.returned is None:
                self._always = segments.plain()
            self.variants = [variant, *self.variants[: _MOST_VARIANTS - 1]]
        return variant


def shortcut_of(call: Callable[[int | None], Any]) -> Shortcut:
    return call.shortcut if isinstance(call, CompiledFunction) else no_shortcut


def _require_first_difference(variant: Variant, trace: Trace) -> None:
    """A second recording may differ once, as where the first has filled a hidden cache."""
    if variant.calls > 2 or variant.replaces:
        pairs = zip(trace, variant.trace, strict=False)
        what = "depends on something in Python that changes between calls"
        what += _TOO_LATE * (variant.calls > 2)
        raise UnsupportedError(what, next((a[1] for a, b in pairs if a != b), None))
