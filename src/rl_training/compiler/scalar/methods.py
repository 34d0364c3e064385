"""Compiles a method that loops over NumPy arrays, with the methods that it calls.

NumPy takes about a microsecond for each operation, however few the rows, so work on a few rows is
written as plain loops and compiled. They mean the same when Python runs them, within these rules:

- Attributes are read once, by `compiled`. What changes afterwards must be in an array, or be read
  through `current`. An attribute may be assigned.
- A branch on None, a bool or an empty sequence is decided then, and a loop over one is unrolled.
- Numbers are int64 or float64, and a variable keeps the type of its first value.
- Indices are not negative, and `//` and `%` are unsigned. Only vectors are copied whole.
- Python runs a function that is marked `in_python` or is from another package, and any other
  callable. Its result can be tested, passed on, returned, or given to `int` or `float`.
- A parameter may be any object, which also takes `type`, `len` and, if it is a tuple, an index.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.compiler.ir.elements import F64, I64
from rl_training.compiler.runtime.calling import built_in
from rl_training.compiler.scalar.code import kind_of
from rl_training.compiler.scalar.inliner import Inliner
from rl_training.compiler.scalar.unit import Native, Unit
from rl_training.compiler.targets.llvm.builder import POINTER, Register
from rl_training.compiler.targets.llvm.loading import address
from rl_training.compiler.targets.target import host_target

_PARAMETERS = {int: I64, bool: I64, float: F64, object: POINTER}


def counters(count: int) -> Any:
    """An array of integers that Python reads and writes quickly, and as plain ints."""
    return np.zeros(count, np.int64).data


def _compile(unit: Unit, function: Callable[..., Any], *bound: Any) -> Callable[..., int]:
    code = unit.code
    left = list(inspect.signature(function).parameters.values())[len(bound) :]
    kinds = [_PARAMETERS[parameter.annotation] for parameter in left]
    parameters = [Register(f"%p{number}", kind) for number, kind in enumerate(kinds)]
    known = [code.from_table(x, kind_of(x)) if type(x) in (int, float) else x for x in bound]
    result = Inliner(unit, function, [*known, *parameters]).result
    source = code.source(parameters, code.cast(result or 0, I64))
    table = np.array(code.table, np.int64)
    method = address(source, "method", host_target(), optimise=True)
    native = Native(method, table, kinds, code.kept)
    return built_in(method, [table.ctypes.data], kinds, kept=native)


def compiled(function: Callable[..., Any], *bound: Any) -> Callable[..., int]:
    """`functools.partial(function, *bound)` as machine code.

    The parameters that are left are annotated `int`, `bool`, `float` or `object`. The result is
    an integer.
    """
    return _compile(Unit(function), function, *bound)


def compiled_with_test(
    function: Callable[..., Any],
) -> tuple[Callable[..., int], Callable[[], int]]:
    """The same, and a quick test of whether the attributes that it has read are unchanged."""
    unit = Unit(function)
    return _compile(unit, function), unit.test()
