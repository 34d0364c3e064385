"""Positions in arrays, as sums of loop variables and of what cannot be simplified to those."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Variable(NamedTuple):
    """A loop's counter. A loop over a flat range is split into parts as its accesses need."""

    loop: int  # 0 for a kernel's results, and 1 for its reduction
    step: int  # in the flat range
    size: int

    def __str__(self) -> str:
        return f"{'ik'[self.loop]}{self.step}"


class Part(NamedTuple):
    """The quotient or the remainder of an index."""

    whole: "Index"
    divisor: int
    remainder: bool
    size: int


class Lookup(NamedTuple):
    """A number from 0 to `size` - 1 that is computed from data."""

    expression: Any
    size: int


Atom = Variable | Part | Lookup


class SplitNeeded(Exception):
    def __init__(self, variable: Variable, inner: int) -> None:
        self.loop, self.step = variable.loop, variable.step * inner


class Index(NamedTuple):
    """`offset` plus each atom times its positive factor."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @property
    def largest(self) -> int:
        return self.offset + sum((atom.size - 1) * factor for atom, factor in self.terms)

    @property
    def variable(self) -> Variable | None:
        """The variable that is the whole index, if one is."""
        if len(self.terms) == 1 and not self.offset:
            atom, factor = self.terms[0]
            return atom if factor == 1 and isinstance(atom, Variable) else None
        return None

    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*(variables_of(atom) for atom, _ in self.terms))

    def stride(self, variable: Variable) -> int | None:
        """How far a step of the variable moves the index. None if that varies."""
        stride = 0
        for atom, factor in self.terms:
            if isinstance(atom, Variable):
                stride += factor * (atom == variable)
            elif variable in variables_of(atom):
                return None
        return stride

    def divide(self, divisor: int, may_split: bool = True) -> tuple["Index", "Index"]:
        """The quotient and the remainder."""
        if divisor == 1:
            return self, Index()
        high = tuple((atom, f // divisor) for atom, f in self.terms if f >= divisor)
        low = tuple((atom, f % divisor) for atom, f in self.terms if f % divisor)
        quotient, rest = Index(high, self.offset // divisor), Index(low, self.offset % divisor)
        largest = rest.largest
        if largest < divisor:
            return quotient, rest
        for atom, factor in low if may_split else ():
            inner = divisor // factor
            fits = divisor % factor == 0 and atom.size > inner and atom.size % inner == 0
            if fits and isinstance(atom, Variable):
                raise SplitNeeded(atom, inner)
        (leading, unit), lower = low[0], Index(low[1:], rest.offset)
        if unit > 1 and divisor % unit == 0 and lower.largest < unit:  # the rest cannot carry
            carry, digit = single(leading).divide(divisor // unit, may_split)
            return combine([(quotient, 1), (carry, 1)]), combine([(digit, unit), (lower, 1)])
        carry = single(Part(rest, divisor, False, largest // divisor + 1))
        return combine([(quotient, 1), (carry, 1)]), single(Part(rest, divisor, True, divisor))


def variables_of(atom: Atom) -> frozenset[Variable]:
    if isinstance(atom, Variable):
        return frozenset([atom])
    return atom.whole.variables() if isinstance(atom, Part) else atom.expression.variables


def single(atom: Atom) -> Index:
    return Index(((atom, 1),) if atom.size > 1 else ())


def combine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of indices, each times a factor."""
    factors: dict[Atom, int] = {}
    for index, scale in parts:
        if scale:
            offset += index.offset * scale
            for atom, factor in index.terms:
                factors[atom] = factors.get(atom, 0) + factor * scale
    return Index(tuple(sorted(factors.items(), key=lambda term: -term[1])), offset)


def through(
    flat: Index, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, may_split: bool
) -> Index:
    """Where element number `flat` of a strided array lies."""
    parts = []
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        flat, digit = flat.divide(size, may_split)
        parts.append((digit, stride))
    return combine([*parts, *zip([flat], strides[:1], strict=False)], offset)
