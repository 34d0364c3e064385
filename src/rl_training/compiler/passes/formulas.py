"""The formulas and guards of a counter as a graph, for a loop that has no Python to compute them.

All are computed in float64, which gives Python's results while integers stay below 2 ** 53.
"""

import functools
import operator
from typing import Any

import torch

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.ir.arrays import Array, external, store
from rl_training.compiler.ir.elements import BOOL, F64, I64
from rl_training.compiler.ir.graph import Graph
from rl_training.compiler.passes.lower import KINDS
from rl_training.compiler.rules import RULES
from rl_training.compiler.trace.counter import Formula, Guard

COUNTER, UNFIT = "counter", "unfit"

# The rules that mean what a function of Python's or NumPy's does, by that function's name.
_SAME = """add sub mul neg abs eq ne lt le gt ge floor ceil trunc exp log sqrt sin cos tanh minimum
    maximum"""
_RULES = {name: name for name in _SAME.split()} | {"int": "trunc", "mod": "remainder"}
_RULES |= {"truediv": "div", "divide": "div", "floordiv": "floor_divide"}
_RULES |= {"multiply": "mul", "subtract": "sub"}


def lower_formulas(cells: dict[int, tuple[Formula, torch.dtype]], guards: list[Guard]) -> Graph:
    """The graph reads `COUNTER`, and writes the cells and `UNFIT`."""
    graph = Graph()
    counter = external(graph, COUNTER, 1, I64).to(F64)
    needed = [counter.abs() < 2**53]

    def value(x: Any) -> Array:
        if isinstance(x, int | float) and abs(x) < 2**53:
            return counter.full(x, (1,))
        name = x.function.__name__ if isinstance(x, Formula) else repr(x)
        if name not in (*_RULES, "pos", "pow", "bool"):
            raise UnsupportedError(f"cannot be called from a loop, as its counter meets {name}")
        result, *others = [value(operand) for operand in x.operands] or [counter]
        if name in _RULES:
            result = RULES[_RULES[name]](None, result, *others)
        elif name != "pos":
            result = result.apply("pow", *others) if name == "pow" else result.to(BOOL)
        needed.append(result.to(F64).abs() < 2**53)
        return result.to(F64)

    for number, (formula, dtype) in cells.items():
        store(external(graph, number, 1, KINDS[dtype]), value(formula))
    holding = [value(formula).equals(float(expected)) for formula, expected, _ in guards]
    store(external(graph, UNFIT, 1, I64), ~functools.reduce(operator.and_, needed + holding))
    return graph
