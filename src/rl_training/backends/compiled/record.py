"""The first pass: run a function on torch, and list its ATen operations, autograd's included."""

import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from rl_training.backends.compiled import hooks, substitutes
from rl_training.backends.compiled.graph import Shape, UnsupportedError
from rl_training.backends.compiled.rules import DRAWS, RULES
from rl_training.backends.compiled.scalars import Symbolic, Uses, map_leaves
from rl_training.backends.compiled.sources import called_from, current_line

MOST_OPERATIONS = 20_000

_READS = "reads a tensor's value into Python"
_REFUSED = dict.fromkeys(
    ("tolist", "numpy", "__array__", "__repr__", "__format__", "data_ptr", "__dlpack__"), _READS
)
_REFUSED["backward"] = "calls backward. Use descend, which takes the gradients itself"
_ABOUT_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Reference(NamedTuple):
    """A tensor, as a window on a storage."""

    storage: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int

    def __repr__(self) -> str:
        return f"s{self.storage}+{self.offset}{self.shape}{self.strides}:{str(self.dtype)[6:]}"


class Operation(NamedTuple):
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Reference | None]
    where: str | None

    def __str__(self) -> str:
        return f"{self.results} = {self.name} {self.args} {self.kwargs or ''}  # {self.where}"


class Storage(NamedTuple):
    tensor: Tensor  # the first that was seen on it
    external: bool  # whether it was there before the function ran

    @property
    def size(self) -> int:
        return self.tensor.untyped_storage().nbytes() // self.tensor.element_size()


@dataclass
class Recording:
    uses: Uses
    operations: list[Operation] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    numbers: dict[int, int] = field(default_factory=dict)  # of the storages, by their keys
    refusal: UnsupportedError | None = None
    backups: dict[int, torch.UntypedStorage] = field(default_factory=dict)

    def roll_back(self) -> None:
        """Undo what the function wrote to external tensors."""
        for number, backup in self.backups.items():
            self.storages[number].tensor.untyped_storage().copy_(backup)

    def lines(self) -> Iterator[str]:
        return map(str, self.operations)


def _tensors(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(tree, lambda x: found.append(x) if isinstance(x, Tensor | Symbolic) else None)
    return found


class _Recorder(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording, self._numbers = recording, recording.numbers
        self._known: dict[int, Any] = {}  # storages whose one value may be read
        self._dispatching = False
        self.dispatch_mode = hooks.dispatch_mode(self._dispatch)

    def _refuse(self, what: str) -> None:
        if self._recording.refusal is None:
            self._recording.refusal = UnsupportedError(what, current_line())

    # Before autograd

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._dispatching:
            return func(*args, **kwargs)
        if func is Tensor.all and called_from("torch.distributions.distribution"):
            return hooks.is_all_true(*args)  # as later releases of torch validate
        if name in _REFUSED:
            self._refuse(_REFUSED[name])
        elif name == "__set__" and func.__self__.__name__ in ("data", "grad"):
            self._refuse(f"assigns to a tensor's {func.__self__.__name__}")
        dtypes = [kwargs.get("dtype"), *(x.dtype for x in args if isinstance(x, Tensor))]
        as_tensor = functools.partial(self._as_tensor, wide=torch.float64 in dtypes)
        if func is torch.tensor and isinstance(args[0], Symbolic):
            return as_tensor(args[0]).to(kwargs.get("dtype"), copy=True)
        args, kwargs = map_leaves((tuple(args), kwargs), as_tensor)
        if func in _CONSTRUCTORS and isinstance(args[-1], list | tuple) and _tensors(args[-1]):
            self._refuse(f"{_READS}. Use torch.stack")
        return substitutes.FUNCTIONS.get(func, func)(*args, **kwargs)

    def _as_tensor(self, number: Any, wide: bool) -> Any:
        if not isinstance(number, Symbolic):
            return number
        if not number.uses.open:
            return torch.tensor(number.value)
        tensor = torch.from_numpy(number.as_input(wide))
        self._known[hooks.storage_key(tensor)] = number
        return tensor

    # After it

    def _dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found, self._dispatching, tracer = self._dispatching, True, sys.gettrace()
        sys.settrace(None)  # none of this is the user's, and tracing it is slow
        try:
            return self._run(operator, args, kwargs)
        finally:
            self._dispatching = found
            sys.settrace(tracer)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, name = self._recording, hooks.name_of(operator)
        positional, named, written = hooks.arguments(operator, args, kwargs)
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if name == "_local_scalar_dense":
            known = self._known.get(hooks.storage_key(args[0]))
            if isinstance(known, Symbolic):
                return known.fixed()
            if known is None:
                self._refuse(_READS)
            return operator(*args, **kwargs)
        if name in substitutes.OPERATORS and not written:
            with self.dispatch_mode:
                return substitutes.OPERATORS[name](*args, **kwargs)
        rule = name if name in DRAWS else name.strip("_") if name[:2] == "__" else name.rstrip("_")
        covered = rule in RULES or rule in DRAWS
        if not covered:
            with self.dispatch_mode:
                result = hooks.decompose(operator, args, kwargs)
            if result is not NotImplemented:
                return result
        if name == "lift_fresh" and args[0].untyped_storage().resizable():
            with self.dispatch_mode:  # a literal, which the code may go on to change
                literal = args[0].clone()
            if recording.operations:
                recording.operations[-1].kwargs["digest"] = zlib.crc32(literal.numpy().tobytes())
            return literal

        if any(t.layout != torch.strided or not t.is_cpu for t in _tensors((args, kwargs))):
            self._refuse("uses a sparse tensor, or one that is not on the CPU")
            return operator(*args, **kwargs)
        named = {key: value for key, value in named.items() if key not in _ABOUT_STORAGE}
        written += positional[3:5] if name == "native_batch_norm" else []  # its schema omits them
        positional, named = map_leaves((positional, named), lambda x: self._reference(x, True))
        for tensor in _tensors(written):
            self._known.pop(hooks.storage_key(tensor), None)
            number = self._reference(tensor, external=True).storage
            if recording.storages[number].external and number not in recording.backups:
                recording.backups[number] = tensor.untyped_storage().clone()
        known_storages = len(recording.storages)

        result = operator(*args, **kwargs)
        returned = list(result) if isinstance(result, list | tuple) else [result]
        if any(isinstance(t, Tensor) and t.layout != torch.strided for t in returned):
            self._refuse("makes a sparse tensor")
            return result
        results = [self._reference(t, False) if isinstance(t, Tensor) else None for t in returned]
        only_a_view = len(recording.storages) == known_storages and all(results)
        if only_a_view and (not written or torch.Tag.inplace_view in operator.tags):
            if name in ("set_", "resize_"):
                self._refuse(f"changes a tensor's storage with {name}")
            return result
        if name == "_is_all_true":  # how torch.distributions validates: it raises otherwise
            self._known[hooks.storage_key(result)] = True
        if not covered:
            self._refuse(f"uses {name}, which the compiler does not cover")
        if len(recording.operations) < MOST_OPERATIONS:
            recording.operations.append(Operation(rule, positional, named, results, current_line()))
        else:
            self._refuse(f"goes past the limit of {MOST_OPERATIONS:,} operations")
        return result

    def _reference(self, tensor: Any, external: bool) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        key, storages = hooks.storage_key(tensor), self._recording.storages
        if key not in self._numbers:
            self._numbers[key] = len(storages)
            storages.append(Storage(tensor.detach(), external))
        window = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return Reference(self._numbers[key], tensor.dtype, *window)


def run_recorded(function: Callable[[], None], recording: Recording) -> None:
    """The function takes full effect, whether or not it can be compiled."""
    recorder = _Recorder(recording)
    try:
        with sdpa_kernel(SDPBackend.MATH), recorder, recorder.dispatch_mode:
            function()
    finally:
        recording.uses.open = False
