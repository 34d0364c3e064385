"""A function's counter, such as the number of its step. A recording notes how that is used.

Arithmetic on it is remembered as a formula. A formula that meets a tensor becomes an input of the
program. One that Python needs the value of, as in a branch, becomes a guard: the program is used
only for counts that give it the same value.
"""

import contextlib
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.trace.sources import current_line

BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
# Each value of a guard needs a program of its own.
_MOST_VALUES, _COUNTS_AHEAD = 16, 4096


class Counter(NamedTuple):
    """Where a function finds its counter: an integer attribute, which the caller advances."""

    owner: Any
    attribute: str

    @classmethod
    def unused(cls) -> "Counter":
        return cls(types.SimpleNamespace(count=0), "count")

    @contextlib.contextmanager
    def replaced(self, uses: "Uses") -> Iterator[None]:
        """Meanwhile, the attribute is a stand-in that tells `uses` what is done with it."""
        setattr(self.owner, self.attribute, Symbolic(uses, Formula()))
        try:
            yield
        finally:
            left = getattr(self.owner, self.attribute)
            setattr(self.owner, self.attribute, getattr(left, "value", left))


class Formula(NamedTuple):
    function: Callable[..., Any] = operator.pos
    operands: tuple[Any, ...] = ()  # formulas and numbers. With none, the counter is the operand

    def evaluator(self) -> Callable[[int], Any]:
        function, operands = self
        if not operands:
            return function
        first, *rest = (x.evaluator() if type(x) is Formula else lambda _, x=x: x for x in operands)
        if not rest:
            return lambda n: function(first(n))
        (second,) = rest
        return lambda n: function(first(n), second(n))


class Guard(NamedTuple):
    formula: Formula
    value: Any
    where: str | None


class Uses:
    """What one recording did with the counter."""

    def __init__(self, number: int) -> None:
        self.number, self.open = number, True
        self.guards: list[Guard] = []
        self.cells: list[tuple[Formula, Tensor]] = []

    def require_few_values(self) -> None:
        for formula, value, where in self.guards:
            values, evaluate = {value}, formula.evaluator()
            for number in () if isinstance(value, bool) else range(_COUNTS_AHEAD):
                with contextlib.suppress(ArithmeticError):
                    values.add(evaluate(self.number + number))
                if len(values) > _MOST_VALUES:
                    raise UnsupportedError("takes the counter into Python", where)


class Symbolic:
    def __init__(self, uses: Uses, formula: Formula) -> None:
        self.uses, self.formula, self.value = uses, formula, formula.evaluator()(uses.number)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` gives the same answer as for the number."""
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.fixed() if hasattr(self.value, name) else self.value, name)

    def fixed(self) -> Any:
        """The value, with a guard on it."""
        if self.uses.open:
            self.uses.guards.append(Guard(self.formula, self.value, current_line()))
        return self.value

    def as_input(self, wide: bool) -> Tensor:
        kind = np.int64 if type(self.value) is int else None  # NumPy 1 on Windows would take int32
        narrow = isinstance(self.value, float) and not wide
        cell = torch.from_numpy(np.array(self.value, np.float32 if narrow else kind))
        self.uses.cells.append((self.formula, cell))
        return cell

    def derive(self, function: Callable[..., Any], *others: Any, swapped: bool = False) -> Any:
        uses = self.uses
        operands: tuple[Any, ...] = (*others, self) if swapped else (self, *others)
        if not uses.open or not all(isinstance(x, int | float | np.number) for x in others):
            if uses.open and hasattr(others[0], "__torch_function__"):
                return NotImplemented
            return function(*map(plain, operands))
        if function is operator.pow:  # a guard on the sign that decides the type of the result
            bool(operands[isinstance(operands[1], int)] < 0)
        parts = (
            x.formula if type(x) is Symbolic and x.uses is uses else plain(x) for x in operands
        )
        return Symbolic(uses, Formula(function, tuple(parts)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets PyTorch take it for a tensor. A recording replaces it before this is reached."""
        fixed = map_leaves((args, kwargs or {}), lambda x: x.fixed() if isinstance(x, cls) else x)
        return func(*fixed[0], **fixed[1])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or len(inputs) > 2:
            return getattr(ufunc, method)(*map(plain, inputs), **options)
        swapped = inputs[0] is not self
        return self.derive(ufunc, *(inputs[:1] if swapped else inputs[1:]), swapped=swapped)

    def __bool__(self) -> bool:
        return bool(plain(self.derive(bool)))

    def __int__(self) -> int:
        return int(plain(self.derive(int)))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.derive(operator.floordiv, other), self.derive(operator.mod, other)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)


def plain(number: Any) -> Any:
    return number.fixed() if isinstance(number, Symbolic) else number


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([map_leaves(item, function) for item in tree])
    if kind is dict:
        return {key: map_leaves(item, function) for key, item in tree.items()}
    return function(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(tree, lambda x: found.append(x) if isinstance(x, Tensor) else None)
    return found


def _define(name: str, function: Callable[..., Any], swapped: bool = False) -> None:
    setattr(Symbolic, name, lambda self, *others: self.derive(function, *others, swapped=swapped))


def _define_fixed(name: str, function: Callable[..., Any]) -> None:
    setattr(Symbolic, name, lambda self, *others: function(self.fixed(), *others))


for _function in (operator.index, float, hash, format, repr):
    _define_fixed(f"__{_function.__name__}__", _function)
for _name in BINARY_OPERATORS.split():
    _define(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _define(f"__r{_name}__", getattr(operator, f"__{_name}__"), swapped=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    _define(f"__{_name}__", getattr(operator, _name))
for _rounding in (math.floor, math.ceil, math.trunc, round):
    _define(f"__{_rounding.__name__}__", _rounding)
