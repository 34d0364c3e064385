"""Writes a kernel as plain loops in C."""

import collections
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rl_training.compiler.ir.elements import BOOL, FLOATS, U8
from rl_training.compiler.ir.index import Atom, Index, Part, Variable
from rl_training.compiler.ir.kernels import (
    Access,
    Apply,
    Expression,
    Fold,
    Kernel,
    Literal,
    Load,
    Position,
)
from rl_training.compiler.targets.c.functions import TYPES, Functions, literal

Place = Callable[[Access], tuple[str, int]]  # an array's name, and where the access begins in it

_LONGEST_INLINED = 60  # characters of an expression, before it gets a line of its own


def _neutral(name: str, kind: str) -> str:
    if name in ("add", "mul"):
        return literal(name == "mul", kind)
    if kind in FLOATS:
        return literal(math.inf if name == "min" else -math.inf, kind)
    if kind in (BOOL, U8):
        return "0" if name == "max" else "1" if kind == BOOL else "255"
    return TYPES[kind].upper().replace("_T", "_MAX" if name == "min" else "_MIN")


def _bare(text: str) -> str:
    """Without the brackets that an operation has around it."""
    return text[1:-1] if text.startswith("(") else text


class _Emitter:
    def __init__(self, kernel: Kernel, place: Place, functions: Functions) -> None:
        self._kernel, self._place, self._functions = kernel, place, functions
        self.lines: list[str] = []
        self._depth = self._values = 0
        self._known: dict[Expression, str] = {}
        applied = (x for x in kernel.expressions if isinstance(x, Apply))
        self._uses = collections.Counter(part for x in applied for part in x.arguments)
        self._counters: dict[Variable, str] = {}
        for letter, loops in (
            ("i", kernel.variables),
            ("k", kernel.fold.over if kernel.fold else ()),
        ):
            self._counters |= {x: letter + str(at or "") for at, x in enumerate(loops)}

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def _loops(self, variables: tuple[Variable, ...]) -> Iterator[None]:
        known = dict(self._known)
        counters = ((self._counters[x], x.size) for x in variables)
        heads = [f"for (int32_t {i} = 0; {i} < {size}; ++{i}) {{" for i, size in counters] or ["{"]
        for head in heads:
            self._line(head)
            self._depth += 1
        yield
        for _ in heads:
            self._depth -= 1
            self._line("}")
        self._known = known

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return self._counters[atom]
        if isinstance(atom, Part):
            return f"(({self._index(atom.whole)}) {'%' if atom.remainder else '/'} {atom.divisor})"
        return self._value(atom.expression)

    def _index(self, index: Index, offset: int = 0) -> str:
        terms = [f"{f} * " * (f != 1) + self._atom(atom) for atom, f in index.terms]
        offset += index.offset
        return " + ".join(terms + [str(offset)] * bool(offset)) or "0"

    def _element(self, access: Access) -> str:
        name, offset = self._place(access)
        return f"{name}[{self._index(access.row, offset)}]"

    def _fold(self, fold: Fold) -> str:
        self._line(f"{TYPES[fold.kind]} total = {_neutral(fold.name, fold.kind)};")
        with self._loops(fold.over):
            term = self._value(fold.body)
            if fold.name == "add" and fold.kind != BOOL:
                self._line(f"total += {_bare(term)};")
            else:
                both = self._functions.apply(fold.name, ["total", term], fold.kind, fold.kind)
                self._line(f"total = {_bare(both)};")
        return "total"

    def _value(self, x: Expression) -> str:
        if x in self._known:
            return self._known[x]
        if isinstance(x, Literal):
            text = literal(x.value, x.kind)
            return f"({text})" if text.startswith("-") else text
        if isinstance(x, Position):
            return f"(({TYPES[x.kind]})({self._index(x.index)}))"
        if isinstance(x, Load):
            return self._element(x.access)
        assert isinstance(x, Apply)
        values = [self._value(part) for part in x.arguments]
        text = self._functions.apply(x.name, values, x.arguments[0].kind, x.kind)
        if self._uses[x] > 1 or len(text) > _LONGEST_INLINED:
            self._values += 1
            self._line(f"const {TYPES[x.kind]} v{self._values} = {_bare(text)};")
            text = self._known[x] = f"v{self._values}"
        return text

    def write(self) -> None:
        kernel = self._kernel
        with self._loops(kernel.variables):
            if kernel.fold is not None:
                self._known[kernel.fold] = self._fold(kernel.fold)
            for access, value, accumulate in kernel.stores:
                text, element = _bare(self._value(value)), self._element(access)
                self._line(f"{element} {'+' * accumulate}= {text};")


def emit(kernel: Kernel, place: Place, functions: Functions) -> list[str]:
    """The kernel's buffers must have no lanes."""
    (emitter := _Emitter(kernel, place, functions)).write()
    return emitter.lines


def operations(kernel: Kernel) -> int:
    """Its arithmetic. A multiplication that is added to a sum counts as one."""
    fold, everything = kernel.fold, kernel.expressions
    inner = [x for x in everything if fold and x.variables & {*fold.over} and isinstance(x, Apply)]
    outer = sum(isinstance(x, Apply) for x in everything) - len(inner)
    terms = math.prod(x.size for x in fold.over) * (len(inner) + (not fold.factors)) if fold else 0
    return math.prod(x.size for x in kernel.variables) * (outer + terms)
