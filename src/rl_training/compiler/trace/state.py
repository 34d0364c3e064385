"""The Python values that recorded code can have read or changed.

From some roots, every attribute whose name the code mentions is followed, and every collection.
"""

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import io
import itertools
import mmap
import operator
import random
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rl_training.compiler.trace import hooks
from rl_training.compiler.trace.counter import Symbolic
from rl_training.compiler.trace.record import Recording
from rl_training.compiler.trace.sources import is_extension, is_users

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
NEW_ATTRIBUTE, IO = "the set of attributes", "does I/O"

_EXTENSION = "uses a C extension, whose state cannot be seen"
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_SIMPLE = (bool, int, float, str, bytes, type(None), np.generic)
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, *_MAPPINGS)
_BUFFERS = (memoryview, bytearray, array.array, mmap.mmap, ctypes.c_int.__mro__[-2])  # any ctype
_BY_COMPUTED_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "model_dump"}
_DECORATORS = (property, functools.cached_property, staticmethod, classmethod)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_WRAPPED = ("fget", "fset", "func", "__func__")  # where those keep their functions
_MOST_ITEMS = 10_000  # of a collection, that are looked into

_parts_of = operator.attrgetter("_modules", "_parameters", "_buffers")
_hooks_of = operator.attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_requires_grad = operator.attrgetter("requires_grad")
_training = operator.attrgetter("training")
_gradient_hooks = operator.attrgetter("_backward_hooks")


class Slot(NamedTuple):
    name: str  # of the attribute or variable through which code gets to it
    read: Callable[[], Any]
    value: Any

    def changed(self) -> bool:
        return not _same(self.read(), self.value)

    def holds(self, value: Any) -> bool:
        return _same(value, self.value)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or type(a) is Symbolic:
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _SIMPLE) and bool(a == b)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    if isinstance(tensor, _LAZY) or tensor.is_nested or tensor.layout != torch.strided:
        return (tensor.requires_grad,)
    return tensor.requires_grad, tensor.shape, tensor.stride()


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().untyped_storage())
    if isinstance(generator, random.Random):
        return hash(generator.getstate())
    bits = getattr(generator, "bit_generator", None)
    return repr(bits.state if bits else generator.get_state())


@functools.cache
def _bare_module_attributes() -> frozenset[str]:
    """These are watched in other ways, or are torch's own caches."""
    return frozenset({*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"})


class Conditions:
    """What must be as it was for a recording to hold, and the `training` flags that it leaves."""

    def __init__(
        self, state: "State", written: set[str], recording: Recording, counter: str
    ) -> None:
        """An array may change if the code comes to it as a tensor, as it does to a learning rate,
        unless the user's code names it or the code has `written` it.
        """
        named = state.users_names | written
        found = hooks.storage_keys(state.tensors.values())
        inputs = (recording.storages[n] for key, n in recording.numbers.items() if key in found)
        starts = {one.tensor.untyped_storage().data_ptr() for one in inputs if one.external}
        self._slots = [
            slot
            for at, slot in enumerate(state.slots)
            if not (type(slot.value) is Symbolic and slot.name == counter)
            and (state.arrays.get(at) not in starts or slot.name in named)
        ]
        self._reads, self._values = [s.read for s in self._slots], [s.value for s in self._slots]
        self._modules, self._flags = list(state.modes), list(state.modes.values())
        self.switched = [(m, m.training) for m, mode in state.modes.items() if m.training != mode]
        self._sized: list[Mapping[Any, Any]] = [*state.namespaces, *state.hooks]
        self._tensors = list(state.tensors.values())
        self._layout = self._current_layout()

    def _current_layout(self) -> list[Any]:
        return [
            *map(len, self._sized),
            *map(torch.Tensor.data_ptr, self._tensors),
            *map(_requires_grad, self._tensors),
            *map(bool, map(_gradient_hooks, self._tensors)),
        ]

    def hold(self) -> bool:
        same = all(map(operator.is_, [read() for read in self._reads], self._values))
        if not (same and self._current_layout() == self._layout) and self.broken():
            return False
        return list(map(_training, self._modules)) == self._flags

    def broken(self) -> list[str]:
        moved = ["a hook, a tensor's data or requires_grad, or a new attribute"] * (
            self._current_layout() != self._layout
        )
        return [slot.name for slot in self._slots if slot.changed()] + moved


class State:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.modes: dict[nn.Module, bool] = {}
        self.namespaces: list[Mapping[str, Any]] = []
        self.hooks: list[Mapping[int, Any]] = []
        self.tensors: dict[int, torch.Tensor] = {}
        self._forms: list[tuple[str, torch.Tensor, tuple[Any, ...]]] = []  # as they were found
        self.unseen: dict[str, str] = {}  # names whose state cannot be seen, and what their use is
        self._reasons: dict[int, str] = {}  # the same, by the objects' ids
        self._sizes: list[int] = []  # of the namespaces, when they were found
        self._names: set[str] = set()
        self.users_names: set[str] = set()
        self._waiting: dict[str, list[Mapping[str, Any]]] = collections.defaultdict(list)
        self.arrays: dict[int, int] = {}  # the address of each slot that has an array's contents
        self._seen: dict[tuple[int, str], Any] = {}

    def mention(self, names: Iterable[str], by_user: bool) -> None:
        """Note names that code which is about to run may use."""
        names = list(names)
        self._names.update(names)
        if by_user:
            self.users_names.update(names)
        for name in list(self._waiting) if self.users_names & _BY_COMPUTED_NAME else names:
            for namespace in self._waiting.pop(name, ()):
                self.add_attribute(namespace, name)

    def restore_modes(self) -> None:
        for module, training in self.modes.items():
            module.training = training

    def reshaped(self) -> list[str]:
        """The tensors whose shape or `requires_grad` is not what it was."""
        return [name for name, tensor, form in self._forms if _form(tensor) != form]

    def arrays_written(self, recording: Recording) -> list[str]:
        """The arrays that the user's code names, and that share memory with what tensors write."""
        written = [recording.storages[n].tensor.untyped_storage() for n in recording.backups]
        spans = [range(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in written]
        names = ((self.slots[at].name, start) for at, start in self.arrays.items())
        return [n for n, start in names if n in self.users_names and any(start in s for s in spans)]

    def has_grown(self) -> bool:
        return list(map(len, self.namespaces)) != self._sizes

    def _is_new(self, thing: Any, name: str = "") -> bool:
        new = (id(thing), name) not in self._seen
        self._seen[id(thing), name] = thing
        return new

    def _add(self, name: str, read: Callable[[], Any]) -> Any:
        self.slots.append(Slot(name, read, value := read()))
        return value

    def add_attribute(self, namespace: Mapping[str, Any], name: str) -> None:
        if self._is_new(namespace, name):
            self.look_into(self._add(name, functools.partial(namespace.get, name)), name)

    def _add_namespace(self, namespace: Mapping[str, Any], skipped: Iterable[str] = ()) -> None:
        self.namespaces.append(namespace)
        self._sizes.append(len(namespace))
        for name in [name for name in namespace if name not in skipped and name[:2] != "__"]:
            if name in self._names or self.users_names & _BY_COMPUTED_NAME:
                self.add_attribute(namespace, name)
            else:
                self._waiting[name].append(namespace)

    def look_into(self, thing: Any, name: str) -> None:
        if id(thing) in self._reasons:  # under a further name
            self.unseen[name] = self._reasons[id(thing)]
        if type(thing) in weakref.ProxyTypes:  # a method that is got through it is its object's
            with contextlib.suppress(ReferenceError):
                self.look_into(getattr(thing.__repr__, "__self__", None), name)
            return
        if isinstance(thing, _SIMPLE) or not self._is_new(thing):
            return
        if isinstance(thing, np.ndarray):
            self.arrays[len(self.slots)] = thing.ctypes.data
            self._add(name, thing.tobytes)
            if thing.dtype == object:
                self.look_into(tuple(thing.flat), name)
        elif is_extension(thing):
            self.unseen[name] = self._reasons[id(thing)] = _EXTENSION
        elif isinstance(thing, _BUFFERS):
            self._add(name, functools.partial(bytes, thing))
        elif isinstance(thing, weakref.ref):
            self.look_into(thing(), name)
        elif isinstance(thing, contextvars.ContextVar):
            self.look_into(self._add(name, functools.partial(thing.get, None)), name)
        elif isinstance(thing, torch.Tensor):
            self.tensors[id(thing)] = thing
            self._forms.append((name, thing, _form(thing)))
            if vars(thing):
                self._add_namespace(vars(thing))
        elif isinstance(thing, GENERATORS):
            self._add(name, functools.partial(_generator_state, thing))
        elif isinstance(thing, _COLLECTIONS):
            parts = (thing, thing.values()) if isinstance(thing, _MAPPINGS) else (thing,)
            if not isinstance(thing, tuple | frozenset):
                self._add(name, lambda: tuple(itertools.chain(*parts)))
            for item in itertools.islice(parts[-1], _MOST_ITEMS):
                self.look_into(item, name)
            if is_users(type(thing).__module__):
                self._look_into_object(thing)
        elif isinstance(thing, types.ModuleType | type):
            if is_users(thing.__module__ if isinstance(thing, type) else thing.__name__):
                self._add_namespace(vars(thing))
                if isinstance(thing, type):  # code calls special methods without naming them
                    special = (x for key, x in vars(thing).items() if key[:2] == "__")
                    self.look_into((*filter(callable, special), *thing.__bases__), name)
        elif isinstance(thing, types.FunctionType):
            self._look_into_function(thing)
        elif isinstance(thing, functools.partial):
            self.look_into((thing.func, thing.args, tuple(thing.keywords.values())), name)
        elif isinstance(thing, _METHODS):
            self.look_into((thing.__self__, getattr(thing, "__func__", None)), name)
        elif isinstance(thing, _DECORATORS):
            self.look_into(tuple(getattr(thing, part, None) for part in _WRAPPED), name)
        elif isinstance(thing, io.IOBase):
            self.unseen[name] = self._reasons[id(thing)] = IO
        elif isinstance(thing, Iterator) and not is_users(type(thing).__module__):
            self.unseen[name] = self._reasons[id(thing)] = "takes from an iterator that it keeps"
        else:
            self._look_into_object(thing)

    def _look_into_function(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            read = functools.partial(_contents, cell)
            self.look_into(self._add(name, read), name)
        if is_users(function.__module__ or ""):
            defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
            self.look_into(defaults, function.__name__)
            self._add_namespace(vars(function))

    def _look_into_object(self, thing: Any) -> None:
        for cls in type(thing).__mro__[:-1]:
            self.look_into(cls, "")
            for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(member, types.MemberDescriptorType) and name[:2] != "__":
                    read = functools.partial(getattr, thing, name, None)
                    self.look_into(self._add(name, read), name)
        if isinstance(thing, nn.Module):
            self.modes[thing] = thing.training
            self.hooks += _hooks_of(thing)
            self.look_into(tuple(hook for hooks in _hooks_of(thing) for hook in hooks.values()), "")
            for part in _parts_of(thing):
                for name in part:
                    self.add_attribute(part, name)
            self._add_namespace(vars(thing), skipped=_bare_module_attributes())
        elif isinstance(namespace := getattr(thing, "__dict__", None), dict):
            self._add_namespace(namespace)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return None
