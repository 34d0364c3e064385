"""Holds a program to torch: both start from the same tensors and random numbers.

Where they agree, the program's results stay, so a run is the same with the check as without it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rl_training.compiler.errors import FaultError, UnsupportedError
from rl_training.compiler.trace import hooks
from rl_training.compiler.trace.counter import tensors_in
from rl_training.compiler.trace.recording import Recording, elements, put_back
from rl_training.compiler.trace.sources import current_line

Roughly = Callable[[int], dict[int, Tensor]]  # `rounding.roughly`, of an attempt's number

_OF_CHANGE, _OF_VALUE, _LEAST = 1e-4, 2e-6, 1e-30  # differences that need no explanation
_OF_CHANGE_IF_BRIEF = 0.1
_MARGIN = 4  # times what rounding was seen to do
_TRIES = 16  # each has an even chance to tip a near tie the way that compiled code did
_FEW = 64  # numbers of a storage, up to which each is compared by itself

_DIFFERS = "gives other results compiled than on torch"


class Written(NamedTuple):
    """A storage that outlives the function."""

    tensor: Tensor  # on all of it
    before: Tensor
    after: Tensor
    where: str | None


Effects = dict[int, Written]  # by the storages' keys


def undo(effects: Effects) -> None:
    for written in effects.values():
        put_back(written.tensor.untyped_storage(), written.before.untyped_storage())


def _redo(effects: Effects) -> None:
    for written in effects.values():
        written.tensor.copy_(written.after)


def _effects_of(recording: Recording) -> Effects:
    """For just after it was recorded."""
    lines = {p.storage: op.where for op in recording.operations for p in op.original.written}
    effects = {}
    for number, backup in recording.backups.items():
        first = recording.storages[number].tensor
        tensor, before = (elements(x, first.dtype) for x in (first.untyped_storage(), backup))
        effects[hooks.storage_key(first)] = Written(tensor, before, tensor.clone(), lines[number])
    return effects


class _Journal:
    """Lets every operation run as it is, and notes what is overwritten."""

    def __init__(self, recording: Recording) -> None:
        numbers, storages = recording.numbers.items(), recording.storages
        self._leftovers = {key for key, number in numbers if not storages[number].external}
        self._own: set[int] = set()
        self.effects: Effects = {}
        self.met_leftover = False  # a tensor that the recorded call made, as in a hidden cache

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _keys((args, kwargs))
        self.met_leftover |= not self._leftovers.isdisjoint(given)
        for x in hooks.arguments(operator, args, kwargs)[2] if hooks.writes(operator) else ():
            for key in _keys(x) - self._own - self.effects.keys():
                tensor = elements(x.untyped_storage(), x.dtype)
                self.effects[key] = Written(tensor, tensor.clone(), tensor, current_line())
        result = operator(*args, **kwargs)
        is_literal = hooks.full_name(operator) == "lift_fresh"
        self._own |= given if is_literal else _keys(result) - given
        return result


def _keys(tree: Any) -> set[int]:
    return hooks.storage_keys(tensors_in(tree))


def run_unrecorded(function: Callable[[], None], recording: Recording) -> Effects | None:
    """What the function does with none of the recorder's stand-ins, which is then undone.

    Gives None if it turns out that the recorded call has left it something to go on from.
    """
    journal = _Journal(recording)
    try:
        with hooks.dispatch_mode(journal):
            function()
        effects = {key: w._replace(after=w.tensor.clone()) for key, w in journal.effects.items()}
    finally:
        undo(journal.effects)
    return None if journal.met_leftover else effects


def _measure(x: np.ndarray) -> np.ndarray:
    """The size of each element if there are few, and else of all together."""
    if len(x) <= _FEW:
        return np.abs(x)
    length = np.sqrt(np.einsum("i,i", x, x))
    return np.asarray(length if 1e-15 < length < np.inf else np.linalg.norm(x.astype(np.float64)))


def _distance(a: Tensor, b: Tensor) -> np.ndarray:
    x, y = (t.numpy() if t.is_floating_point() else t.double().numpy() for t in (a, b))
    if np.isfinite(distance := _measure(gaps := x - y)).all():
        return distance
    # An infinity may spread further in compiled code, as NaN.
    both = not np.isfinite(x).all() and not np.isfinite(y).all()
    return _measure(np.where(np.isfinite(gaps), gaps, 0 if both else np.inf))


def _tolerance(written: Written, of_change: float) -> np.ndarray:
    """What is overwritten says nothing of the size of the new value, so the smaller counts."""
    if not written.after.is_floating_point():
        return np.zeros(())
    after = written.after.numpy()
    changes = after - written.before.numpy()
    parts = changes, after if len(after) <= _FEW else after * (changes != 0)
    change, size = map(_measure, parts)
    if not np.isfinite(change + size).all():
        change, size = (_measure(np.nan_to_num(x, posinf=0, neginf=0)) for x in parts)
    return np.asarray(of_change * np.minimum(change, size) + _OF_VALUE * size + _LEAST)


def _unexplained(
    recording: Recording, recorded: Effects, expected: Effects, roughly: Roughly, brief: bool
) -> list[Written]:
    """The storages that differ from what is expected by more than rounding can make them."""
    excess = {}
    for key, written in expected.items():
        if (gap := _distance(written.tensor, written.after)).any():
            gap = gap - _tolerance(written, _OF_CHANGE_IF_BRIEF if brief else _OF_CHANGE)
        if (gap > 0).any():
            excess[key] = gap
    for attempt in range(_TRIES):
        if not excess or excess.keys() - recorded.keys():
            break
        try:
            rough = roughly(attempt)
        except (RuntimeError, IndexError):
            continue
        for key, gap in list(excess.items()):
            spread = _distance(rough[recording.numbers[key]], recorded[key].after)
            excess[key] = np.where(gap <= _MARGIN * spread, 0, gap)
            if not excess[key].any():
                del excess[key]
    return [expected[key] for key in excess]


class DiffersError(UnsupportedError):
    """Torch's results are in place, and `undo` takes them back."""

    def __init__(self, what: str, where: str | None, effects: Effects) -> None:
        super().__init__(what, where)
        self.undo = functools.partial(undo, effects)


def run_checked(
    program: Callable[[], None],
    recording: Recording,
    on_torch: Callable[[], Effects | None],
    roughly: Roughly,
    brief: bool,
) -> None:
    """Runs the program in place of the call that has just been recorded, or raises `DiffersError`.

    `on_torch` gives what to expect, or None if the recorded call has to stand for that. A `brief`
    check looks only for gross differences from the recorded call, so that it seldom needs to run
    torch at all.
    """
    recorded = _effects_of(recording)
    recording.roll_back()
    expected = None if brief else on_torch()
    if expected is None:
        expected = recorded
    else:  # what only the recording wrote must be as it was
        expected = {key: w._replace(after=w.before) for key, w in recorded.items()} | expected
    try:
        program()
    except FaultError as error:
        what, where = f"fails compiled, but not on torch: {error}".rstrip("."), None
    else:
        with np.errstate(all="ignore"):
            differing = _unexplained(recording, recorded, expected, roughly, brief)
        if not differing:
            return
        what, where = _DIFFERS, differing[0].where
    _redo(expected)
    raise DiffersError(what if where else f"the code {what}", where, expected)
