"""The first pass: run a function on torch, and list its ATen operations, autograd's included."""

import contextlib
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.ir.graph import Shape
from rl_training.compiler.runtime.pages import return_free_pages
from rl_training.compiler.torch_state import seeded
from rl_training.compiler.trace import hooks, substitutes
from rl_training.compiler.trace.calls import Calls
from rl_training.compiler.trace.counter import Counter, Formula, Uses, map_leaves, tensors_in
from rl_training.compiler.trace.overloads import rule_for
from rl_training.compiler.trace.sources import current_line

MOST_OPERATIONS = 20_000

_TRIM_EVERY = 2**23  # elements of new tensors, after which freed memory is returned
_MANY_OPERATIONS, _ELEMENTS_PER_OPERATION = 2_000, 5_000  # so many elements cost as much as one
_ABOUT_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class Reference(NamedTuple):
    """A tensor, as a window on a storage."""

    storage: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int

    def __repr__(self) -> str:
        return f"s{self.storage}+{self.offset}{self.shape}{self.strides}:{str(self.dtype)[6:]}"


class Original(NamedTuple):
    """An operation as torch was given it."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    written: list[Reference]


class Operation(NamedTuple):
    name: str  # of its rule
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Reference | None]
    where: str | None
    original: Original

    def __str__(self) -> str:
        return f"{self.results} = {self.name} {self.args} {self.kwargs or ''}  # {self.where}"


class Storage(NamedTuple):
    tensor: Tensor  # the first that was seen on it if it is external, and else an empty one
    external: bool  # whether it was there before the function ran
    size: int  # in elements
    claim: object  # lets its memory be freed, but keeps its key from being given to another


def put_back(memory: torch.UntypedStorage, backup: torch.UntypedStorage) -> None:
    """The memory may have grown since, as that of an `out` argument can."""
    memory[: backup.nbytes()].copy_(backup)


@dataclass
class Recording:
    uses: Uses
    operations: list[Operation] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    numbers: dict[int, int] = field(default_factory=dict)  # of the storages, by their keys
    refusal: UnsupportedError | None = None
    backups: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    # The user's functions are run within this, so that they are recorded whoever calls them.
    resumed: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def roll_back(self) -> None:
        """Undo what the function wrote to external tensors."""
        for number, backup in self.backups.items():
            put_back(self.storages[number].tensor.untyped_storage(), backup)

    def cells(self) -> dict[int, Formula]:
        """The storages that hold a formula of the counter."""
        keys = {hooks.storage_key(cell): formula for formula, cell in self.uses.cells}
        return {self.numbers[key]: formula for key, formula in keys.items() if key in self.numbers}

    def inputs(self) -> dict[int, Tensor]:
        """A tensor on each of the other external storages, by the storage's number."""
        storages, cells = enumerate(self.storages), self.cells()
        return {n: one.tensor for n, one in storages if one.external and n not in cells}

    def is_large(self) -> bool:
        """Whether torch is likely to take more than a few tenths of a second for it."""
        made = sum(storage.size for storage in self.storages if not storage.external)
        return len(self.operations) + made // _ELEMENTS_PER_OPERATION > _MANY_OPERATIONS

    def lines(self) -> Iterator[str]:
        return map(str, self.operations)


class _Recorder:
    """It sees the operations after autograd."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._numbers = recording, recording.numbers
        self._from_numpy: dict[int, Tensor] = {}  # tensors that the function made, by their keys
        self._made = 0  # elements, since memory was last returned
        self.calls = Calls(self._refuse)
        self.dispatch_mode = hooks.dispatch_mode(self._dispatch)

    def _refuse(self, what: str) -> None:
        if self._recording.refusal is None:
            self._recording.refusal = UnsupportedError(what, current_line())

    def _dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found, self.calls.dispatching, tracer = self.calls.dispatching, True, sys.gettrace()
        sys.settrace(None)  # none of this is the user's, and tracing it is slow
        try:
            return self._run(operator, args, kwargs)
        finally:
            self.calls.dispatching = found
            sys.settrace(tracer)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        self.calls.note_operands((args, kwargs))
        name, rule = hooks.full_name(operator), rule_for(operator)
        if name == "_local_scalar_dense":
            number = self.calls.read(args[0])
            return operator(*args, **kwargs) if number is None else number
        if name == "lift_fresh":
            return self._literal(args[0])
        if rule is None:
            with self.dispatch_mode:
                result = substitutes.simplify(operator, args, kwargs)
            if result is not NotImplemented:
                return result
        if any(t.layout != torch.strided or not t.is_cpu for t in tensors_in((args, kwargs))):
            self._refuse("uses a sparse tensor, or one that is not on the CPU")
            return operator(*args, **kwargs)
        return self._note(operator, rule, args, kwargs)

    def _literal(self, tensor: Tensor) -> Tensor:
        if not tensor.untyped_storage().resizable():  # it shares an array's memory
            self._from_numpy[hooks.storage_key(tensor)] = tensor
            return tensor
        self.calls.literals += 1
        with self.dispatch_mode:
            copy = tensor.clone()  # which the code may go on to change
        if self._recording.operations:
            digest = zlib.crc32(copy.reshape(-1).view(torch.uint8).numpy().tobytes())
            self._recording.operations[-1].kwargs["digest"] = digest
        return copy

    def _note(self, operator: Any, rule: str | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        recording, name = self._recording, hooks.full_name(operator)
        positional, named, written = hooks.arguments(operator, args, kwargs)
        named = {key: value for key, value in named.items() if key not in _ABOUT_STORAGE}
        positional, named = map_leaves((positional, named), lambda x: self._reference(x, True))
        places = [self._before_write(x) for x in written] if hooks.writes(operator) else []
        given = map_leaves(kwargs, lambda x: self._reference(x, True))
        known_storages = len(recording.storages)

        result = operator(*args, **kwargs)
        returned = list(result) if isinstance(result, list | tuple) else [result]
        if any(isinstance(t, Tensor) and t.layout != torch.strided for t in returned):
            self._refuse("makes a sparse tensor")
            return result
        results = [self._reference(t, False) if isinstance(t, Tensor) else None for t in returned]
        if name in ("set_", "resize_", "resize_as_"):
            self._refuse(f"changes a tensor's storage with {name}")
        only_a_view = len(recording.storages) == known_storages and all(results)
        if only_a_view and not places and operator.namespace in ("aten", "prims"):
            return result
        if name == "_is_all_true":  # how torch.distributions validates: it raises otherwise
            self.calls.known[hooks.storage_key(result)] = True
        if rule is None:
            self._refuse(f"uses {name}, which the compiler does not cover")
        elif len(recording.operations) < MOST_OPERATIONS:
            original = Original(operator, positional[: len(args)], given, places)
            operation = Operation(rule, positional, named, results, current_line(), original)
            recording.operations.append(operation)
        else:
            self._refuse(f"goes past the limit of {MOST_OPERATIONS:,} operations")
        return result

    def _before_write(self, tensor: Tensor) -> Reference:
        recording, key = self._recording, hooks.storage_key(tensor)
        if key in self._from_numpy:  # the next call may find this array, or a new one
            self._refuse("writes to a tensor that it makes from a NumPy array. Clone that first")
        self.calls.known.pop(key, None)
        self.calls.written.append(tensor)
        place: Reference = self._reference(tensor, external=True)
        if recording.storages[place.storage].external and place.storage not in recording.backups:
            recording.backups[place.storage] = tensor.untyped_storage().clone()
        return place

    def _reference(self, tensor: Any, external: bool) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        key, storages = hooks.storage_key(tensor), self._recording.storages
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if key not in self._numbers:
            self._numbers[key] = len(storages)
            kept = tensor.detach() if external else torch.empty(0, dtype=tensor.dtype, device="cpu")
            storages.append(Storage(kept, external, size, hooks.weak_storage(tensor)))
            self._made += 0 if external else size
            if self._made > _TRIM_EVERY:  # the recording's own small objects lie between them
                self._made = 0
                return_free_pages()
        known = storages[self._numbers[key]]
        if size > known.size and tensor.dtype == known.tensor.dtype:  # as an `out` argument grows
            storages[self._numbers[key]] = known._replace(size=size)
        window = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return Reference(self._numbers[key], tensor.dtype, *window)


def run_recorded(function: Callable[[], None], recording: Recording) -> None:
    """The function takes full effect, whether or not it can be compiled."""
    recorder = _Recorder(recording)
    recording.resumed = recorder.calls.resumed
    try:
        with sdpa_kernel(SDPBackend.MATH), recorder.calls, recorder.dispatch_mode:
            function()
    finally:
        recording.uses.open, recording.resumed = False, contextlib.nullcontext
        recorder.calls.picks.become_views()


def record(function: Callable[[], None], counter: Counter | None = None) -> Recording:
    """Calls the function once, and undoes its writes to tensors. May raise `UnsupportedError`."""
    counter = counter or Counter.unused()
    recording = Recording(Uses(getattr(*counter)))
    try:
        with seeded(0), counter.replaced(recording.uses):
            run_recorded(function, recording)
    finally:
        recording.roll_back()
    if recording.refusal:
        raise recording.refusal
    return recording
