"""What the user's Python reads and does besides tensor operations.

A recording runs Python once, and the program then runs without it. So the objects that the code
can reach are compared before and after, each line of the user's is checked for calls whose results
or effects cannot be repeated, and the values that it read are checked before every run.
"""

import builtins
import collections
import contextlib
import dis
import functools
import gc
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rl_training.algorithms.learner import Learner
from rl_training.algorithms.trainable import Trainable
from rl_training.backends.compiled.graph import UnsupportedError
from rl_training.backends.compiled.scalars import Symbolic
from rl_training.backends.compiled.sources import is_users, line_of, module_of

_DRAWS = "draws random numbers outside torch"
_IMPURE = {"numpy.random": _DRAWS, "random": _DRAWS, "secrets": _DRAWS, "uuid": _DRAWS}
_IMPURE |= dict.fromkeys(("time", "datetime"), "reads the clock")
_IMPURE |= dict.fromkeys(("logging", "_io", "io", "pathlib", "os", "posix", "nt"), "does I/O")
_IMPURE |= {"torch.random": "sets torch's seed", "torch.serialization": "does I/O"}
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_SIMPLE = (bool, int, float, str, bytes, type(None), np.generic)
_COLLECTIONS = (list, tuple, set, frozenset, dict, collections.deque)
_OPEN_TO_VIEW = (Learner, Trainable, nn.Module, types.SimpleNamespace)
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_MOST_ITEMS = 10_000  # of a collection, that are looked into

_hooks_of = operator.attrgetter("_forward_hooks", "_forward_pre_hooks")
_training = operator.attrgetter("training")


class Slot(NamedTuple):
    name: str  # of the attribute or variable through which code gets to it
    read: Callable[[], Any]
    value: Any

    def changed(self) -> bool:
        return not _same(self.read(), self.value)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _SIMPLE) and bool(a == b)


def _impurity(thing: Any) -> str | None:
    if thing is print or thing is input:
        return "does I/O"
    owner = getattr(thing, "__self__", None)
    if isinstance(thing, _GENERATORS) or isinstance(owner, _GENERATORS):
        return _DRAWS
    return _module_impurity(getattr(thing, "__module__", None))


def _module_impurity(module: Any) -> str | None:
    parts = str(module).split(".")
    return _IMPURE.get(parts[0]) or _IMPURE.get(".".join(parts[:2]))


@functools.lru_cache(maxsize=256)
def _names_by_line(code: types.CodeType) -> dict[int | None, list[list[str]]]:
    """Each dotted name that a line loads, as its parts."""
    lines: dict[int | None, list[list[str]]] = collections.defaultdict(list)
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(value)
        elif name.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            chain = [value[-1] if isinstance(value, tuple) else value]
            lines[line_at.get(instruction.offset)].append(chain)
        else:
            chain = []
    return lines


class Conditions:
    """What must be as it was for a recording to hold, and the `training` flags that it leaves."""

    def __init__(self, slots: list[Slot], modules: list[nn.Module], flags: list[bool]) -> None:
        self._slots, self._modules, self._flags = slots, modules, flags
        self._reads, self._values = [s.read for s in slots], [s.value for s in slots]
        self._hooks = [hooks for module in modules for hooks in _hooks_of(module)]
        self._hook_counts = list(map(len, self._hooks))
        pairs = zip(modules, flags, strict=True)
        self.switched = [(one, one.training) for one, flag in pairs if one.training != flag]

    def hold(self) -> bool:
        same = all(map(operator.is_, [read() for read in self._reads], self._values))
        if not same and self.broken():
            return False
        same_hooks = list(map(len, self._hooks)) == self._hook_counts
        return same_hooks and list(map(_training, self._modules)) == self._flags

    def broken(self) -> list[str]:
        return [slot.name for slot in self._slots if slot.changed()]


class Watch:
    def __init__(self, root: object) -> None:
        self.saw_users_code = self._importing = False
        self.refusal: UnsupportedError | None = None
        self._root, self._slots = root, list[Slot]()
        self._seen: dict[tuple[int, str], Any] = {}
        self._modules: dict[nn.Module, bool] = {}
        self._names = {"loss_fn", "settings"}  # and all that the user's code names
        self._code: dict[types.CodeType, str] = {}
        self.last_line: str | None = None
        self._changed_at: dict[int, str | None] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        found, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # finalisers are Python too, but no part of the update
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(found)
            if collecting:
                gc.enable()
            self._note_changes()

    def changes(self) -> dict[str, str | None]:
        """The names of what the code left changed, each with the line that changed it."""
        slots = ((self._slots[at], line) for at, line in self._changed_at.items())
        return {slot.name: line for slot, line in slots if slot.changed()}

    def conditions(self) -> Conditions | None:
        if not self.saw_users_code:
            return None
        # Any float counts, since torch's own code reads such as a dropout's probability.
        read = [s for s in self._slots if s.name in self._names or type(s.value) is float]
        read = [slot for slot in read if type(slot.value) is not Symbolic]
        return Conditions(read, list(self._modules), list(self._modules.values()))

    def line_naming(self, name: str) -> str | None:
        return self._first_lines.get(name)

    @functools.cached_property
    def _first_lines(self) -> dict[str, str]:
        return {
            name: f"{code.co_filename}:{line}"
            for code in reversed(self._code)
            for line, chains in reversed(_names_by_line(code).items())
            for name in itertools.chain(*chains)
        }

    def _refuse(self, what: str | None, where: str | None) -> None:
        if what and self.refusal is None:
            self.refusal = UnsupportedError(what, where)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        module, code, caller = module_of(frame), frame.f_code, frame.f_back
        if self._importing:
            return None
        if module.startswith(("importlib", "_frozen_importlib")):
            self._importing = True
            return self._in_import
        if not is_users(module):
            if caller is not None and caller.f_code in self._code:
                self._refuse(_module_impurity(module), line_of(caller))
            return None
        if not self.saw_users_code:
            self.saw_users_code = True
            self._look_into(self._root, "self")
        if code not in self._code:
            self._code[code] = module
            self._names.update(code.co_names, code.co_freevars)
            self._names.update(text for text in code.co_consts if isinstance(text, str))
            names = [name for name in code.co_names if not hasattr(builtins, name)]
            self._add_attributes(frame.f_globals, names)
        return self._on_line

    def _in_import(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._importing = event != "return"
        return self._in_import

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._note_changes()
        self.last_line = line_of(frame)
        if event == "line":
            scope = collections.ChainMap(frame.f_locals, frame.f_globals, vars(builtins))
            for first, *rest in _names_by_line(frame.f_code).get(frame.f_lineno, ()):
                self._check_name(scope.get(first), rest)
        elif event == "return" and frame.f_back is not None and frame.f_back.f_code in self._code:
            self.last_line = line_of(frame.f_back)
        return self._on_line

    def _check_name(self, thing: Any, attributes: list[str]) -> None:
        for name in attributes:
            if isinstance(thing, types.ModuleType):
                thing = getattr(thing, name, None)
            elif isinstance(found := getattr(thing, "__dict__", None), Mapping) and name in found:
                thing = found[name]
            else:
                break
        if callable(thing) or isinstance(thing, _GENERATORS):
            self._refuse(_impurity(thing), self.last_line)
        if isinstance(thing, Iterator) and any(key[0] == id(thing) for key in self._seen):
            self._refuse("takes from an iterator that outlives the update", self.last_line)

    def _note_changes(self) -> None:
        for at, slot in enumerate(self._slots):
            if slot.read() is not slot.value and at not in self._changed_at and slot.changed():
                self._changed_at[at] = self.last_line

    def _add(self, name: str, read: Callable[[], Any]) -> None:
        self._slots.append(Slot(name, read, read()))

    def _add_attributes(self, attributes: Mapping[str, Any], names: list[str]) -> None:
        for name in names:
            if self._is_new(attributes, name):
                self._add(name, functools.partial(attributes.get, name))
                self._look_into(attributes.get(name), name)

    def _is_new(self, thing: Any, name: str) -> bool:
        new = (id(thing), name) not in self._seen
        self._seen[id(thing), name] = thing
        return new

    def _look_into(self, thing: Any, name: str) -> None:
        if isinstance(thing, _SIMPLE):
            return
        is_data = isinstance(thing, (*_COLLECTIONS, np.ndarray, *_GENERATORS))
        if not self._is_new(thing, name if is_data else ""):
            return
        if isinstance(thing, np.ndarray):
            self._add(name, thing.tobytes)
        elif isinstance(thing, np.random.Generator):
            self._add(name, lambda: repr(thing.bit_generator.state))
        elif isinstance(thing, _COLLECTIONS):
            parts = (thing, thing.values()) if isinstance(thing, dict) else (thing,)
            if not isinstance(thing, tuple | frozenset):
                self._add(name, lambda: tuple(itertools.chain(*parts)))
            for item in itertools.islice(parts[-1], _MOST_ITEMS):
                self._look_into(item, name)
        elif isinstance(thing, functools.partial):
            self._look_into((thing.func, thing.args, thing.keywords), name)
        elif isinstance(thing, types.MethodType):
            self._look_into((thing.__self__, thing.__func__), name)
        elif isinstance(thing, types.FunctionType):
            self._look_into_function(thing)
        elif isinstance(thing, types.ModuleType | type):
            if is_users(
                thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
            ):
                self._look_into_namespace(vars(thing), deep=isinstance(thing, type))
        elif isinstance(thing, _OPEN_TO_VIEW) or is_users(type(thing).__module__):
            self._look_into_object(thing)

    def _look_into_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add(name, functools.partial(getattr, cell, "cell_contents", None))
            self._look_into(self._slots[-1].value, name)
        if is_users(function.__module__ or ""):
            self._look_into((function.__defaults__, function.__kwdefaults__), code.co_name)
            self._look_into_namespace(vars(function))

    def _look_into_namespace(self, attributes: Mapping[str, Any], deep: bool = True) -> None:
        """Of a Python module, only the data: its functions are looked into when they run."""
        self._add("a new attribute", attributes.__len__)
        self._add_attributes(
            attributes,
            [
                name
                for name, value in attributes.items()
                if not name.startswith("__")
                and (deep or isinstance(value, (*_SIMPLE, *_COLLECTIONS, np.ndarray)))
            ],
        )

    def _look_into_object(self, thing: Any) -> None:
        for cls in type(thing).__mro__:
            self._look_into(cls, "")
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                    self._add(name, functools.partial(getattr, thing, name, None))
                    self._look_into(self._slots[-1].value, name)
        attributes = getattr(thing, "__dict__", {})
        if not isinstance(thing, nn.Module):
            self._look_into_namespace(attributes)
            return
        self._modules[thing] = thing.training
        for part in _MODULE_PARTS:
            self._add_attributes(attributes[part], list(attributes[part]))
        self._look_into(tuple(hook for hooks in _hooks_of(thing) for hook in hooks.values()), "")
        self._add("a new attribute", attributes.__len__)
        own = attributes.keys() - _bare_module_attributes()
        self._add_attributes(attributes, [name for name in attributes if name in own])


@functools.cache
def _bare_module_attributes() -> set[str]:
    return {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
