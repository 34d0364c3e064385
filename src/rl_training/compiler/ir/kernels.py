"""A kernel: a nest of loops around stores, with at most one reduction inside."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rl_training.compiler.ir.elements import BYTES, PRODUCTS
from rl_training.compiler.ir.graph import Lanes, Memory
from rl_training.compiler.ir.index import Atom, Index, Lookup, Part, Variable


@dataclass(eq=False)
class Buffer:
    """With lanes, it is laid out as [block of samples][row][sample within the block]."""

    name: str
    kind: str
    size: int
    lanes: Lanes | None = None
    width: int = 1  # samples in a block
    external: Memory | None = None

    @property
    def block_stride(self) -> int:
        """In elements: an odd number of cache lines, so that blocks do not share cache sets."""
        if self.lanes is None:
            return 0
        return 16 * (-(-self.size // self.lanes.size * self.width // 16) | 1)

    @property
    def elements(self) -> int:
        return -(-self.lanes.size // self.width) * self.block_stride if self.lanes else self.size


class Access(NamedTuple):
    buffer: Buffer
    first: int  # row
    row: Index  # counted from `first`. A plain buffer's rows are its elements
    sample: Index | None

    @property
    def variables(self) -> frozenset[Variable]:
        return self.row.variables() | (self.sample or Index()).variables()

    @property
    def first_byte(self) -> int:
        return self.first * self.buffer.width * BYTES[self.buffer.kind]

    def overlaps(self, other: "Access") -> bool:
        ends = (self.first + self.row.largest, other.first + other.row.largest)
        return max(self.first, other.first) <= min(ends)


@dataclass(eq=False)
class Expression:
    kind: str
    variables: frozenset[Variable]


@dataclass(eq=False)
class Literal(Expression):
    value: float


@dataclass(eq=False)
class Position(Expression):
    index: Index


@dataclass(eq=False)
class Load(Expression):
    access: Access


@dataclass(eq=False)
class Apply(Expression):
    name: str
    arguments: tuple[Expression, ...]


@dataclass(eq=False)
class Fold(Expression):
    name: str
    over: tuple[Variable, ...]
    body: Expression

    @property
    def factors(self) -> tuple[Expression, ...] | None:
        body = self.body
        is_product = self.name == "add" and isinstance(body, Apply) and body.name in PRODUCTS
        return body.arguments if is_product and isinstance(body, Apply) else None

    @property
    def in_pairs(self) -> bool:
        """Whether its factors are pairs of bfloat16."""
        return isinstance(self.body, Apply) and self.body.name == "dot"


class Store(NamedTuple):
    access: Access
    value: Expression
    accumulate: bool = False


def _looked_up(index: Index | None) -> Iterator[Expression]:
    for atom, _ in index.terms if index else ():
        if isinstance(atom, Lookup):
            yield atom.expression
        elif isinstance(atom, Part):
            yield from _looked_up(atom.whole)


def _parts(item: Expression | Access) -> list[Expression]:
    if isinstance(item, Load):
        item = item.access
    if isinstance(item, Access):
        return [*_looked_up(item.row), *_looked_up(item.sample)]
    if isinstance(item, Position):
        return list(_looked_up(item.index))
    return list(item.arguments) if isinstance(item, Apply) else []


def walk(roots: list[Expression], into_folds: bool) -> list[Expression]:
    """Each expression once, after its parts."""
    found: dict[Expression, None] = {}

    def visit(expression: Expression) -> None:
        if expression not in found:
            inside = [expression.body] if into_folds and isinstance(expression, Fold) else []
            for part in inside + _parts(expression):
                visit(part)
            found[expression] = None

    for root in roots:
        visit(root)
    return list(found)


@dataclass(eq=False)
class Kernel:
    variables: tuple[Variable, ...]  # the outer loops
    stores: tuple[Store, ...]
    passes: tuple[Variable, ...] = ()  # loops of the reduction, moved outside
    where: str | None = None  # the line that most of its work comes from

    @property
    def roots(self) -> list[Expression]:
        return [x for store in self.stores for x in (*_parts(store.access), store.value)]

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        return walk(self.roots, into_folds=True)

    @functools.cached_property
    def fold(self) -> Fold | None:
        return next((x for x in self.expressions if isinstance(x, Fold)), None)

    @functools.cached_property
    def loads(self) -> list[Access]:
        return [x.access for x in self.expressions if isinstance(x, Load)]

    @functools.cached_property
    def accesses(self) -> list[Access]:
        """One for each of the kernel's arguments, in their order."""
        return list(dict.fromkeys([*(store.access for store in self.stores), *self.loads]))

    @functools.cached_property
    def in_place(self) -> set[Buffer]:
        read = {access.buffer for access in self.loads}
        return {s.access.buffer for s in self.stores if s.accumulate or s.access.buffer in read}

    @functools.cached_property
    def text(self) -> str:
        """Kernels with the same text share their machine code."""
        names = {x: f"v{number}" for number, x in enumerate(self.expressions)}

        def atom(a: Atom) -> str:
            if isinstance(a, Part):
                return f"({index(a.whole)}){'%' if a.remainder else '//'}{a.divisor}"
            return f"{names[a.expression]}<{a.size}" if isinstance(a, Lookup) else str(a)

        def index(i: Index) -> str:
            terms = [f"{f}*{atom(a)}" if f != 1 else atom(a) for a, f in i.terms]
            return " + ".join(terms + [str(i.offset)] * bool(i.offset)) or "0"

        def access(a: Access) -> str:
            sample = "" if a.sample is None else f" | {index(a.sample)} by {a.buffer.block_stride}"
            mark = "!" if a.buffer in self.in_place else ""
            return f"p{self.accesses.index(a)}{mark}[{index(a.row)}{sample}]"

        def loops(variables: tuple[Variable, ...]) -> str:
            return ", ".join(f"{variable}<{variable.size}" for variable in variables)

        def value(x: Expression) -> str:
            if isinstance(x, Apply):
                return f"{x.name}({', '.join(names[part] for part in x.arguments)})"
            if isinstance(x, Fold):
                return f"{x.name} of {names[x.body]} over {loops(x.over)}"
            if isinstance(x, Load):
                return access(x.access)
            return index(x.index) if isinstance(x, Position) else repr(vars(x)["value"])

        lines = [f"for {loops(self.passes + self.variables)}"]
        lines += [f"{name}: {x.kind} = {value(x)}" for x, name in names.items()]
        lines += [f"{access(a)} {'+' * add}= {names[x]}" for a, x, add in self.stores]
        return "\n  ".join(lines)
