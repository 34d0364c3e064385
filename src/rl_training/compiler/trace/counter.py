"""Numbers that change between calls, such as a function's counter. A recording notes their use.

Arithmetic on them is remembered as a formula. A formula that meets a tensor becomes an input of the
program. One that Python needs the value of, as in a branch, becomes a guard: the program is used
only where it has the same value.
"""

import contextlib
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.trace.sources import current_instruction, current_line

BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
READS = "reads a tensor's value into Python"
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


class Source:
    """A further number that formulas start from. A call has it from when it sets `value`.

    A `late` one is unknown as the call begins, so no guard can hold it. That of a `tensor` is
    known to the program itself.
    """

    def __init__(
        self, name: str, read: Callable[[], Any], late: bool = False, tensor: Tensor | None = None
    ) -> None:
        self.__name__, self.read, self.value = name, read, read()
        self.late, self.tensor = late or tensor is not None, tensor

    def __call__(self, counter: int) -> Any:
        return self.value


class Formula(NamedTuple):
    function: Callable[..., Any] = operator.pos
    # Formulas and numbers. With none, the function is a `Source` or takes the counter.
    operands: tuple[Any, ...] = ()

    def sources(self) -> list[Source]:
        own = [self.function] if isinstance(self.function, Source) else []
        return own + [s for x in self.operands if type(x) is Formula for s in x.sources()]

    def evaluator(self) -> Callable[[int], Any]:
        function, operands = self
        if not operands:
            return function
        first, *rest = (x.evaluator() if type(x) is Formula else lambda _, x=x: x for x in operands)
        if not rest:
            return lambda n: function(first(n))
        if type(constant := operands[1]) is not Formula:
            return lambda n: function(first(n), constant)
        (second,) = rest
        return lambda n: function(first(n), second(n))

    def stream(self, counts: Iterator[int]) -> Iterator[Any]:
        """Its present value, each time. `counts` gives the present counter in the same way."""
        (function, operands), repeat = self, itertools.repeat
        if isinstance(function, Source):
            return map(getattr, repeat(function), repeat("value"))
        if not operands:
            return counts if function is operator.pos else map(function, counts)
        return map(
            function, *(x.stream(counts) if type(x) is Formula else repeat(x) for x in operands)
        )


class Guard(NamedTuple):
    formula: Formula
    value: Any
    where: str | None


class Uses:
    """What one recording did with the counter and with other changing numbers."""

    def __init__(self, number: int) -> None:
        self.number, self.open = number, True
        self.guards: list[Guard] = []
        self.cells: dict[tuple[Formula, Any], Tensor] = {}  # by their formulas and types
        self.sources: list[Source] = []  # that are read as a call begins
        self.taken: list[Symbolic] | None = None  # those that Python takes while it is not open
        self._latest: tuple[Any, int] = None, 0  # the last instruction with guards, and its first
        self.refusal: UnsupportedError | None = None

    def refuse(self, what: str, where: str | None = None) -> None:
        """Numbers are plain from here on, so the guards are those of the way to this line."""
        if self.refusal is None:
            self.refusal, self.open = UnsupportedError(what, where or current_line()), False

    def follow(self, source: Source) -> "Symbolic":
        if not source.late:
            self.sources.append(source)
            if self.open:
                kind = Formula(type, (Formula(source),))
                self.guards.append(Guard(kind, type(source.value), None))
        return Symbolic(self, Formula(source), source.late)

    def guard(self, formula: Formula, value: Any) -> None:
        if (instruction := current_instruction()) != self._latest[0]:
            self._latest = instruction, len(self.guards)
        self.guards.append(Guard(formula, value, current_line()))

    def drop_parsers_guards(self) -> None:
        """Torch takes an integer's value to choose an overload, before any mode sees the call."""
        if current_instruction() == self._latest[0]:
            del self.guards[self._latest[1] :]
        self._latest = None, 0

    def hold(self, source: Source, where: str | None) -> None:
        """A guard on a value that is no number."""
        self.sources.append(source)
        self.guards.append(Guard(Formula(source), source.value, where))

    def are_mostly_true(self) -> bool:
        """Whether the guards are known to hold in most of the calls to come."""
        guards = [guard for guard in self.guards if guard.formula.function is not type]
        if any(guard.formula.sources() for guard in guards):
            return False
        tests = [(formula.evaluator(), value) for formula, value, _ in guards]
        holding = 0
        for number in range(self.number, self.number + _COUNTS_AHEAD):
            with contextlib.suppress(ArithmeticError):
                holding += all(evaluate(number) == value for evaluate, value in tests)
        return 2 * holding > _COUNTS_AHEAD

    def require_few_values(self) -> None:
        for formula, value, where in self.guards:
            if formula.function is type or (not formula.operands and formula.sources()):
                continue
            values, evaluate = {value}, formula.evaluator()
            for number in () if isinstance(value, bool) else range(_COUNTS_AHEAD):
                with contextlib.suppress(ArithmeticError):
                    values.add(evaluate(self.number + number))
                if len(values) > _MOST_VALUES:
                    raise UnsupportedError("takes the counter into Python", where)


class Symbolic:
    def __init__(self, uses: Uses, formula: Formula, late: bool = False) -> None:
        self.uses, self.formula, self.value = uses, formula, formula.evaluator()(uses.number)
        self.late = late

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
        if self.uses.open and self.late:
            source = next(source for source in self.formula.sources() if source.late)
            changed = f"needs {source.__name__} in Python, after a scheduler has changed it"
            self.uses.refuse(changed if source.tensor is None else READS)
        elif self.uses.open:
            self.uses.guard(self.formula, self.value)
        elif self.uses.taken is not None:
            self.uses.taken.append(self)
        return self.value

    def as_input(self, wide: bool) -> Tensor:
        kind = np.int64 if type(self.value) is int else None  # NumPy 1 on Windows would take int32
        narrow = isinstance(self.value, float) and not wide
        cell = torch.from_numpy(np.array(self.value, np.float32 if narrow else kind))
        return self.uses.cells.setdefault((self.formula, cell.dtype), cell)

    def derive(self, function: Callable[..., Any], *others: Any, swapped: bool = False) -> Any:
        uses = self.uses
        operands: tuple[Any, ...] = (*others, self) if swapped else (self, *others)
        if not uses.open or not all(isinstance(x, int | float | np.number) for x in others):
            if uses.open and hasattr(others[0], "__torch_function__"):
                return NotImplemented
            return function(*map(plain, operands))
        late = any(type(x) is Symbolic and x.uses is uses and x.late for x in operands)
        if function is operator.pow and not late:  # the sign decides the type of the result
            bool(operands[isinstance(operands[1], int)] < 0)
        parts = (
            x.formula if type(x) is Symbolic and x.uses is uses else plain(x) for x in operands
        )
        return Symbolic(uses, Formula(function, tuple(parts)), late)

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
