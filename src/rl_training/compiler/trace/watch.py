"""What the user's Python does besides tensor operations.

A recording runs Python once, and the program then runs without it. So each line of the user's is
traced, for the state that it changes and for calls whose results or effects cannot be repeated.
"""

import builtins
import collections
import contextlib
import dis
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.trace.counter import Guard, Symbolic
from rl_training.compiler.trace.sources import COMPILER, current_line, is_users, line_of, module_of
from rl_training.compiler.trace.state import GENERATORS, IO, NEW_ATTRIBUTE, State

_DRAWS = "draws random numbers outside torch's global generator"
_IMPURE = dict.fromkeys(("numpy.random", "random", "secrets", "uuid"), _DRAWS)
_IMPURE |= dict.fromkeys(("time", "datetime"), "reads the clock")
_IMPURE |= dict.fromkeys(("logging", "_io", "io", "pathlib", "os", "posix", "nt", "queue"), IO)
_IMPURE["torch.serialization"] = IO
_Context = contextlib.AbstractContextManager[None]
_SEEDING = ("manual_seed", "seed", "set_rng_state", "fork_rng")


def _module_impurity(module: Any) -> str | None:
    parts = str(module).split(".")
    return _IMPURE.get(parts[0]) or _IMPURE.get(".".join(parts[:2]))


def _impurity(thing: Any) -> str | None:
    if thing is print or thing is input:
        return IO
    if isinstance(thing, types.ModuleType):
        return _module_impurity(thing.__name__)
    owner = thing.__self__ if isinstance(thing, types.BuiltinMethodType) else thing
    if isinstance(owner, GENERATORS):
        return _DRAWS
    return _module_impurity(getattr(thing, "__module__", None)) if callable(thing) else None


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


class Watch:
    def __init__(self, roots: Sequence[object], unwatched: Sequence[str]) -> None:
        self.state, self._roots, self._unwatched = State(), tuple(roots), (COMPILER, *unwatched)
        self.refusal: UnsupportedError | None = None
        self.users_code: dict[types.CodeType, None] = {}
        self._other_code: set[types.CodeType] = set()
        self._importing = False
        self._line: str | None = None
        self._changed_at: dict[int, str | None] = {}
        self._grown: dict[str, str | None] = {}
        self._around: Callable[[], _Context] = contextlib.nullcontext
        self._entered: list[_Context] = []  # one for each of the user's frames
        self._asked: tuple[str, str | None] = ("", None)  # the user's last call to a library
        self._asked_for: dict[str, tuple[str, str | None]] = {}  # the call that came to each name

    @contextlib.contextmanager
    def tracing(self, around: Callable[[], _Context]) -> Iterator[None]:
        """Each of the user's functions is run within `around`."""
        self._around = around
        self.state.look_into(self._roots, "self")
        found, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # finalisers are Python too, but no part of the function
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
        slots = ((self.state.slots[at], line) for at, line in self._changed_at.items())
        reshaped = {name: self.use_of(name)[1] for name in self.state.reshaped()}
        return {slot.name: line for slot, line in slots if slot.changed()} | self._grown | reshaped

    def replace_stored_numbers(self) -> None:
        """Where the code has kept the counter, it gets a plain one.

        If that is the value that was there before, it may not be in a later call.
        """
        for at, line in self._changed_at.items():
            slot = self.state.slots[at]
            if type(kept := slot.read()) is Symbolic and slot.holds(kept.value):
                kept.uses.guards.append(Guard(kept.formula, kept.value, line))
        for namespace in self.state.namespaces:
            for name, value in namespace.items() if isinstance(namespace, dict) else ():
                if type(value) is Symbolic:
                    namespace[name] = value.value  # type: ignore[index]

    def use_of(self, name: str) -> tuple[str, str | None]:
        """What the user knows a value as, and the line that comes to it."""
        for code in self.users_code:
            for line, chains in _names_by_line(code).items():
                if name in itertools.chain(*chains):
                    return name, f"{code.co_filename}:{line}"
        asked, where = self._asked_for.get(name, (name, None))
        return asked if name.startswith("_") and asked[:1].isalpha() else name, where

    def _refuse(self, what: str | None, where: str | None) -> None:
        if what and self.refusal is None:
            self.refusal = UnsupportedError(what, where)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        module, code, caller = module_of(frame), frame.f_code, frame.f_back
        if self._importing or module.startswith(self._unwatched):
            return None
        if module.startswith(("importlib", "_frozen_importlib")):
            self._importing = True
            return self._in_import
        if is_users(module):
            if code not in self.users_code:
                self._meet_users_code(code, frame.f_globals)
            self._entered.append(self._around())
            self._entered[-1].__enter__()
            return self._on_line
        if caller is not None and caller.f_code in self.users_code:
            self._refuse(_module_impurity(module), line_of(caller))
            self._asked = code.co_name, line_of(caller)
        if module == "torch.random" and code.co_name in _SEEDING:
            self._refuse("sets the state of torch's generator", current_line())
        if code not in self._other_code:
            self._other_code.add(code)
            self._asked_for |= dict.fromkeys(code.co_names, self._asked)
            self.state.mention(code.co_names, by_user=False)
        return None

    def _meet_users_code(self, code: types.CodeType, global_names: dict[str, Any]) -> None:
        self.users_code[code] = None
        texts = [text for text in code.co_consts if isinstance(text, str)]
        self.state.mention([*code.co_names, *code.co_freevars, *texts], by_user=True)
        for name in texts if "globals" in code.co_names else ():
            self.state.add_attribute(global_names, name)
        for name in code.co_names:
            if name in global_names:
                self.state.add_attribute(global_names, name)
            self.state.look_into(sys.modules.get(name), name)  # the code may import it

    def _in_import(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._importing = event != "return"
        return self._in_import

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._note_changes()
        self._line, caller = line_of(frame), frame.f_back
        if event == "line":
            scope = collections.ChainMap(frame.f_locals, frame.f_globals, vars(builtins))
            for names in _names_by_line(frame.f_code).get(frame.f_lineno, ()):
                self._check(scope.get(names[0]), names)
        elif event == "return":
            self._entered.pop().__exit__(None, None, None)
            if caller is not None and caller.f_code in self.users_code:
                self._line = line_of(caller)
        return self._on_line

    def _check(self, thing: Any, names: list[str]) -> None:
        """Each object along a dotted name, as far as that can be had without running code."""
        for name in self.state.unseen.keys() & names:
            self._refuse(self.state.unseen[name], self._line)
        for name in names[1:]:
            self._refuse(_impurity(thing), self._line)
            namespace = getattr(thing, "__dict__", None)
            if isinstance(thing, types.ModuleType):
                thing = getattr(thing, name, None)
            elif isinstance(namespace, Mapping) and name in namespace:
                thing = namespace[name]
            else:
                return
        self._refuse(_impurity(thing), self._line)

    def _note_changes(self) -> None:
        for at, slot in enumerate(self.state.slots):
            if slot.read() is not slot.value and at not in self._changed_at and slot.changed():
                self._changed_at[at] = self._line
        if self.state.has_grown():
            self._grown.setdefault(NEW_ATTRIBUTE, self._line)
