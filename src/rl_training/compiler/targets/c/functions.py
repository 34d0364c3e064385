"""The elementwise operations as C expressions, which have no undefined behaviour on NaN."""

import math
from collections.abc import Sequence

import numpy as np

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.ir.elements import (
    BOOL,
    F32,
    F64,
    FLOATS,
    FROM_LIBRARY,
    I32,
    I64,
    POLYNOMIALS,
    U8,
)

TYPES = {F32: "float", F64: "double", I64: "int64_t", I32: "int32_t", U8: "uint8_t", BOOL: "bool"}

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LOGICAL = {"and": "&&", "mul": "&&", "min": "&&", "or": "||", "add": "||", "max": "||"}
_LIBM = {name: name for name in (*POLYNOMIALS, *FROM_LIBRARY, "sqrt", "floor", "ceil", "trunc")}
_LIBM |= {"abs": "fabs", "roundeven": "rint", "fmod": "fmod"}
# The bodies of functions of x and y, for floats and for integers. NaN spreads, as in PyTorch.
_HELPERS = {
    "max": ("(x > y || x != x) ? x : y", "x > y ? x : y"),
    "min": ("(x < y || x != x) ? x : y", "x < y ? x : y"),
    "div": ("", "y == 0 ? x : x / y"),
    "fmod": ("", "y == 0 ? 0 : x % y"),
}


def literal(value: float, kind: str) -> str:
    if kind not in FLOATS:
        return "INT64_MIN" if value == -(2**63) else str(int(value))
    number = np.float32(value) if kind == F32 else np.float64(value)
    if not math.isfinite(number):
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return str(number) + "f" * (kind == F32)


class Functions:
    """`helpers` gathers the definitions that the expressions so far need."""

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}

    def _helper(self, name: str, result: str, kind: str, body: str, values: Sequence[str]) -> str:
        name = f"{name}_{TYPES[kind].removesuffix('_t')}"
        parameters = ", ".join(f"{TYPES[kind]} {x}" for x in "xy"[: len(values)])
        self.helpers[name] = f"static {TYPES[result]} {name}({parameters}) {{ return {body}; }}"
        return f"{name}({', '.join(values)})"

    def _cast(self, value: str, given: str, kind: str) -> str:
        if kind == BOOL:
            return f"({value} != 0)"
        if given in FLOATS and kind not in FLOATS:
            body = "(x > -9e18f && x < 9e18f) ? (int64_t)x : 0"
            value = self._helper("truncate", I64, given, body, [value])
        return f"(({TYPES[kind]}){value})"

    def apply(self, name: str, values: Sequence[str], given: str, kind: str) -> str:
        """`given` is the kind of the first operand, and `kind` that of the result."""
        if name == "where":
            return "({} ? {} : {})".format(*values)
        if name == "cast":
            return self._cast(values[0], given, kind)
        if name == "fmuladd":
            return "({} * {} + {})".format(*values)
        if given == BOOL and name in (*_LOGICAL, "xor"):
            return f"({values[0]} {_LOGICAL.get(name, '!=')} {values[1]})"
        if name in _OPERATORS or (name == "div" and given in FLOATS):
            text = f"({values[0]} {_OPERATORS.get(name, '/')} {values[1]})"
            return f"((uint8_t){text})" if kind == U8 else text
        if name in _LIBM and given in FLOATS:
            return f"{_LIBM[name]}{'f' * (given == F32)}({', '.join(values)})"
        if name in _HELPERS:
            return self._helper(name, kind, given, _HELPERS[name][given not in FLOATS], values)
        raise UnsupportedError(f"needs the operation {name}, which has no form in C")
