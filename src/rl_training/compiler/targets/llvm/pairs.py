"""Two bfloat16 numbers in each 32 bits: making such pairs, and multiplying them.

A CPU without the instructions gets the same numbers, bit for bit, from others.
"""

from rl_training.compiler.ir.elements import F32, I32
from rl_training.compiler.targets.llvm.builder import Builder, Register
from rl_training.compiler.targets.target import PAIRS, Target

_HIGH, _QUIET, _EXPONENT = -(2**16), 2**22, 0x7F800000


def _cast(b: Builder, x: Register, kind: str, lanes: int) -> Register:
    return b.pure(f"bitcast {x} to <{lanes} x {kind}>", kind, lanes, x)


def _rounded(b: Builder, x: Register) -> Register:
    """To nearest, with ties to even, in the high half. A subnormal number becomes 0."""
    bits = b.convert("bitcast", x, I32)
    odd = b.binary("and", b.binary("lshr", bits, 16), 1)
    nearest = b.binary("add", b.binary("add", bits, odd), 2**15 - 1)
    is_tiny = b.binary("icmp eq", b.binary("and", bits, _EXPONENT), 0)
    nearest = b.select(is_tiny, b.binary("and", bits, -(2**31)), nearest)
    nearest = b.select(b.binary("fcmp uno", x, x), b.binary("or", bits, _QUIET), nearest)
    return b.binary("and", nearest, _HIGH)


def pair(b: Builder, low: Register, high: Register, target: Target) -> Register:
    low, high = b.alike(low, high)
    if not (lanes := low.lanes) or not target.has(PAIRS):
        return b.binary("or", b.binary("lshr", _rounded(b, low), 16), _rounded(b, high))
    name, returns = "x86.avx512bf16.cvtne2ps2bf16.512", f"<{2 * lanes} x bfloat>"
    both = b.pure(b.call_text(name, returns, [high, low]), "bfloat", 2 * lanes, low, high)
    both = _cast(b, both, "i16", 2 * lanes)
    order = [lane + half for lane in range(lanes) for half in (0, lanes)]
    return _cast(b, b.shuffle(both, both, order), I32, lanes)


def halves(b: Builder, pairs: Register) -> list[Register]:
    """The low and the high number, as float32."""
    bits = b.binary("shl", pairs, 16), b.binary("and", pairs, _HIGH)
    return [b.convert("bitcast", half, F32) for half in bits]


def add_dot(b: Builder, x: Register, y: Register, total: Register, target: Target) -> Register:
    """The product of the high numbers is added first."""
    if not (lanes := total.lanes) or not target.has(PAIRS):
        for factors in zip(halves(b, x)[::-1], halves(b, y)[::-1], strict=True):
            total = b.intrinsic("fmuladd", *factors, total)
        return total
    operands = [total, *(_cast(b, b.splat(z, lanes), "bfloat", 2 * lanes) for z in (x, y))]
    text = b.call_text("x86.avx512bf16.dpbf16ps.512", total.type, operands)
    return b.pure(text, F32, lanes, *operands)
