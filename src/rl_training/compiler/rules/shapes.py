"""Making, copying, joining and padding tensors. Views need no rule."""

from collections.abc import Sequence
from typing import Any

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.ir.arrays import Array, assemble, concatenate, pad, piece
from rl_training.compiler.ir.elements import BOOL, F64, FLOATS
from rl_training.compiler.ir.graph import Window, contiguous_strides
from rl_training.compiler.rules.table import RULES, Context, Number, define, rule


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(cx: Context, *shape: Any) -> Array:
    return cx.full(0)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(cx: Context, *arguments: Number) -> Array:
    value = arguments[-1]
    return value if isinstance(value, Array) else cx.full(value)


@rule("clone", "_to_copy", "convert_element_type", "lift_fresh_copy", "alias_copy")
def _clone(cx: Context, x: Array, dtype: Any = None, digest: int = 0) -> Array:
    """The recorder adds the `digest` of a literal, so that recordings can be compared."""
    return x


@rule("copy")
def _copy(cx: Context, x: Array, source: Number, non_blocking: bool = False) -> Array:
    return source.expand(x.shape) if isinstance(source, Array) else cx.full(source)


@rule("arange")
def _arange(cx: Context, *limits: float, step: float = 1) -> Array:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else step
    counts = cx.full(0).iota(0)
    if cx.kind not in FLOATS and (start % 1 or step % 1):
        raise UnsupportedError("counts integers in fractional steps")
    return (counts.to(F64) if cx.kind in FLOATS else counts) * step + start


@rule("linspace")
def _linspace(cx: Context, start: Number, end: Number, steps: int) -> Array:
    if cx.kind not in FLOATS:  # rounding decides on which side of a whole number a point falls
        raise UnsupportedError("calls linspace for integers")
    start, end = (x.to(F64) if isinstance(x, Array) else float(x) for x in (start, end))
    counts = cx.full(0).iota(0).to(F64)
    return counts * (end - start) / max(1, steps - 1) + start


define("tril", lambda x, diagonal: (x.iota(-1) - x.iota(-2) <= diagonal).where(x, x.full(0)))
define("triu", lambda x, diagonal: (x.iota(-1) - x.iota(-2) >= diagonal).where(x, x.full(0)))


@rule("cat")
def _cat(cx: Context, parts: Sequence[Array], axis: int) -> Array:
    return concatenate([part.to(cx.kind) for part in parts if part.size], axis)


@rule("repeat")
def _repeat(cx: Context, x: Array, counts: Sequence[int]) -> Array:
    x = x.expand((1,) * (len(counts) - x.ndim) + x.shape)
    shape = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    return x.strided(shape, [step for stride in x.strides for step in (0, stride)])


@rule("roll")
def _roll(cx: Context, x: Array, shifts: Sequence[int], axes: Sequence[int]) -> Array:
    x = x if axes else x.reshape(x.size)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        moved = shift % x.shape[axis]
        rest = x.shape[axis] - moved
        x = _cat(cx, [x.narrow(axis, rest, moved), x.narrow(axis, 0, rest)], axis)
    return x


@rule("slice_scatter")
def _slice_scatter(
    cx: Context, base: Array, x: Array, axis: int, start: int | None, end: Any, step: int
) -> Array:
    first = range(base.shape[axis])[start:].start
    strides = list(contiguous_strides(base.shape))
    offset, strides[axis] = first * strides[axis], strides[axis] * step
    if x.shape == base.shape:
        return x
    return assemble(base, base.shape, [piece(x, Window(x.shape, (*strides,), offset))], base)


@rule("select_scatter")
def _select_scatter(cx: Context, base: Array, x: Array, axis: int, index: int) -> Array:
    return _slice_scatter(cx, base, x.unsqueeze(axis), axis, index, None, 1)


@rule("select_backward")
def _select_backward(cx: Context, grad: Array, shape: Any, axis: int, index: int) -> Array:
    return _select_scatter(cx, cx.full(0), grad, axis, index)


@rule("diagonal_backward")
def _diagonal_backward(cx: Context, grad: Array, shape: Any, shift: int, a: int, b: int) -> Array:
    strides = contiguous_strides(cx.shape)
    a, b = a % len(shape), b % len(shape)
    others = [step for axis, step in enumerate(strides) if axis not in (a, b)]
    offset = shift * strides[b] if shift > 0 else -shift * strides[a]
    window = Window(grad.shape, (*others, strides[a] + strides[b]), offset)
    return assemble(cx.full(0), cx.shape, [piece(grad, window)], cx.full(0))


@rule("_is_all_true", "_assert_async")
def _assert(cx: Context, x: Array, message: str = "") -> Array:
    cx.require(x.to(BOOL), message or "a distribution got a value outside its constraints")
    return x.full(True, (), BOOL)


def _each(name: str) -> None:
    """An operation on lists of tensors."""

    @rule(f"_foreach_{name}")
    def on_each(cx: Context, tensors: Sequence[Array], *arguments: Any, **options: Any) -> Any:
        results = []
        for at, x in enumerate(tensors):
            own = [item[at] if isinstance(item, list | tuple) else item for item in arguments]
            results.append(RULES[name](cx, x, *own, **options))
        return results if cx.wants(0) else [*map(cx.overwrite, tensors, results)]


for _name in ("add", "sub", "mul", "div", "lerp", "copy", "norm"):
    _each(_name)


rule("ones", "ones_like", "new_ones")(lambda cx, *shape: cx.full(1))
rule("eye")(lambda cx, *sizes: cx.full(0).iota(0).equals(cx.full(0).iota(1)))
rule("stack")(lambda cx, parts, axis: _cat(cx, [part.unsqueeze(axis) for part in parts], axis))
define("constant_pad_nd", lambda x, amounts, value: pad(x, amounts[-2::-2], amounts[::-2], value))
rule("slice_backward")(lambda cx, grad, shape, *where: _slice_scatter(cx, cx.full(0), grad, *where))
