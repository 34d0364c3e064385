"""Reductions, and what is built from them: softmax, running sums and sorting."""

import math
from typing import Any

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.ir.arrays import Array, elementwise, promoted
from rl_training.compiler.ir.elements import BOOL, F32, FLOATS, I32
from rl_training.compiler.rules.arithmetic import power, real
from rl_training.compiler.rules.table import RULES, Axes, Context, Number, axes_of, define, rule

LONGEST_PAIRWISE = 2048  # sorting and running sums compare all pairs along their axis


def _plain(operation: str, name: str) -> None:
    @rule(operation)
    def reduce(cx: Context, x: Array, axes: Axes = None, keepdim: bool = False) -> Array:
        x = x.to(BOOL if operation in ("any", "all") else cx.kind)
        return x.reduce(name, axes_of(x, axes))


_PLAIN = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "any": "max", "all": "min"}
for _operation, _name in _PLAIN.items():
    _plain(_operation, _name)


@rule("var_mean")
def var_mean(
    cx: Context, x: Array, axes: Axes = None, correction: Any = None, keepdim: bool = False
) -> tuple[Array, Array]:
    mean = x.mean(*axes_of(x, axes))
    count = x.size // mean.size - (1 if correction is None else correction)
    return ((x - mean) * (x - mean)).sum(*axes_of(x, axes)) / max(0, count), mean


@rule("std_mean")
def _std_mean(cx: Context, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
    variance, mean = var_mean(cx, *args, **kwargs)
    return variance.sqrt(), mean


RULES["var"], RULES["std"] = var_mean, _std_mean


@rule("linalg_vector_norm", "norm")
def _norm(cx: Context, x: Array, order: Any = 2, axes: Axes = None, keepdim: bool = False) -> Array:
    x, axes, order = x.to(cx.kind), axes_of(x, axes), 2 if order is None else order
    if math.isinf(order):
        return x.abs().reduce("max" if order > 0 else "min", axes)
    if order == 0:
        return x.to(BOOL).to(x.kind).sum(*axes)
    return power(cx, (x * x if order == 2 else power(cx, x.abs(), order)).sum(*axes), 1 / order)


def first_extreme(x: Array, name: str, axis: int) -> tuple[Array, Array]:
    """The maximum or minimum along an axis, and where it is first found."""
    x = x if x.ndim else x.reshape(1)
    best = x.reduce(name, [axis])
    found = x.equals(best) | x.isnan() if x.kind in FLOATS else x.equals(best)
    return best, found.where(x.iota(axis, I32), x.shape[axis] - 1).reduce("min", [axis])


def _extreme(name: str) -> None:
    @rule(name)
    def with_index(cx: Context, x: Array, axis: int | None = None, keepdim: bool = False) -> Any:
        return x.reduce(name, range(x.ndim)) if axis is None else first_extreme(x, name, axis)

    @rule(f"arg{name}")
    def index(cx: Context, x: Array, axis: int | None, keepdim: bool) -> Array:
        return first_extreme(x.reshape(x.size) if axis is None else x, name, axis or 0)[1]


_extreme("max")
_extreme("min")


@rule("aminmax")
def _aminmax(cx: Context, x: Array, dim: int | None, keepdim: bool) -> tuple[Array, Array]:
    return x.reduce("min", axes_of(x, dim)), x.reduce("max", axes_of(x, dim))


@rule("logsumexp")
def _logsumexp(cx: Context, x: Array, axes: Axes, keepdim: bool) -> Array:
    peak = real(x).reduce("max", axes_of(x, axes))
    peak = peak.abs().equals(math.inf).where(0.0, peak)
    return (x - peak).exp().sum(*axes_of(x, axes)).log() + peak


@rule("_softmax")
def _softmax(cx: Context, x: Array, axis: int, half_to_float: bool) -> Array:
    grown = (x - x.reduce("max", [axis])).exp()
    return grown * (1 / grown.sum(axis))


@rule("_log_softmax")
def _log_softmax(cx: Context, x: Array, axis: int, half_to_float: bool) -> Array:
    shifted = x - x.reduce("max", [axis])
    return shifted - shifted.exp().sum(axis).log()


def _pairs(x: Array, axis: int) -> Array:
    """(..., i, j), holding element j of the axis."""
    x = x.last(axis) if x.ndim else x.reshape(1)
    if x.shape[-1] > LONGEST_PAIRWISE:
        raise UnsupportedError(f"sorts or accumulates more than {LONGEST_PAIRWISE:,} numbers")
    return x.unsqueeze(-2).expand((*x.shape, x.shape[-1]))


def _over_j(pairs: Array, name: str, axis: int) -> Array:
    return pairs.reduce(name, [-1]).reshape(*pairs.shape[:-1]).from_last(axis)


def _running(name: str, neutral: int) -> Any:
    def accumulate(cx: Context, x: Array, axis: int) -> Array:
        pairs = _pairs(x.to(cx.kind), axis)
        earlier = pairs.iota(-1, I32) <= pairs.iota(-2, I32)
        return _over_j(earlier.where(pairs, neutral), name, axis)

    return accumulate


RULES["cumsum"], RULES["cumprod"] = _running("add", 0), _running("mul", 1)


def _sorted(x: Array, axis: int, descending: bool, start: int, count: int) -> tuple[Array, Array]:
    """An element's rank is the number of those before it. Ties keep their order."""
    key = x
    if x.kind == F32:  # as integers in the same order, with NaN last
        bits = elementwise("bits", [x.equals(0).where(0.0, x)], I32)
        key = x.isnan().where(0x7FC00000, (bits < 0).where(bits.apply("xor", 0x7FFFFFFF), bits))
    elif x.kind in FLOATS:
        raise UnsupportedError("sorts float64 numbers")
    other = _pairs(~key if descending else key, axis)
    swapped = [*range(other.ndim - 2), other.ndim - 1, other.ndim - 2]
    own, earlier = other.permute(swapped), other.iota(-1, I32) < other.iota(-2, I32)
    if x.kind == F32:
        before = other < own + earlier.to(I32)
    else:
        before = (other < own) | (other.equals(own) & earlier)
    ranks = _pairs(_over_j(before.to(I32), "add", -1), -1)
    chosen = ranks.equals(ranks.iota(-2, I32)).narrow(-2, start, count)
    values = chosen.where(_pairs(x, axis).narrow(-2, start, count), x.full(0))
    positions = chosen.where(chosen.iota(-1, I32), 0)
    return _over_j(values, "add", axis), _over_j(positions, "add", axis)


@rule("sort")
def _sort(
    cx: Context, x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Array, Array]:
    return _sorted(x, dim, descending, 0, x.shape[dim] if x.ndim else 1)


@rule("median")
def _median(cx: Context, x: Array, axis: int | None = None, keepdim: bool = False) -> Any:
    x, axis = (x.reshape(x.size), 0) if axis is None or not x.ndim else (x, axis)
    values, positions = _sorted(x, axis, False, (x.shape[axis] - 1) // 2, 1)
    peak, at = first_extreme(x, "max", axis)
    return peak.isnan().where(peak, values), peak.isnan().where(at, positions)


@rule("searchsorted")
def _searchsorted(
    cx: Context, edges: Array, x: Number, right: bool, side: Any, sorter: None, out_int32: bool
) -> Array:
    if sorter is not None:
        raise UnsupportedError("calls searchsorted with a sorter")
    edges, x = promoted([edges, x])
    edges, x = edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)
    return (~(x < edges if right or side == "right" else x <= edges)).to(I32).sum(-1)


@rule("bucketize")
def _bucketize(cx: Context, x: Number, edges: Array, right: bool, out_int32: bool) -> Array:
    return _searchsorted(cx, edges, x, right, None, None, out_int32)


rule("mean")(lambda cx, x, axes=None, keepdim=False: x.to(cx.kind).mean(*axes_of(x, axes)))
define("_softmax_backward_data", lambda grad, y, axis, dtype: y * (grad - (grad * y).sum(axis)))
define("_log_softmax_backward_data", lambda grad, y, axis, dtype: grad - y.exp() * grad.sum(axis))
define("topk", lambda x, k, axis, largest, in_order: _sorted(x, axis, largest, 0, k))
define("kthvalue", lambda x, k, axis, keepdim: _sorted(x, axis, False, k - 1, 1))
