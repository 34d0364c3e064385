"""The kinds of element, and the costs of operations on them."""

import math

F32, F64, I64, I32, U8, BOOL = "float", "double", "i64", "i32", "i8", "i1"
FLOATS = (F32, F64)
BYTES = {F32: 4, F64: 8, I64: 8, I32: 4, U8: 1, BOOL: 1}
RANGES: dict[str, tuple[float, float]] = {
    F32: (-math.inf, math.inf),
    F64: (-math.inf, math.inf),
    I64: (-(2**63), 2**63 - 1),
    I32: (-(2**31), 2**31 - 1),
    U8: (0, 255),
    BOOL: (0, 1),
}

# Products of matrices and of convolutions, whose factors `passes/bfloat16.py` may round.
ROUNDABLE = ("matmul", "convolve")
PRODUCTS = ("mul", "dot")  # `dot` multiplies two pairs of bfloat16, and adds the two products

POLYNOMIALS = ("exp", "expm1", "tanh", "log", "log1p", "erf", "sin", "cos")  # in float32
FROM_LIBRARY = ("tan", "asin", "acos", "atan", "sinh", "cosh", "atan2", "pow")


def cost(name: str) -> int:
    """Roughly, the cycles that an operation takes on one vector."""
    if name in FROM_LIBRARY or name == "fmod":
        return 200
    return 20 if name in POLYNOMIALS else {"div": 6, "sqrt": 8, "pair": 2}.get(name, 1)
