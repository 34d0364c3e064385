"""Matrix products and normalisation layers."""

from collections.abc import Sequence
from typing import Any

from rl_training.compiler.ir.arrays import Array, contract
from rl_training.compiler.ir.elements import FLOATS
from rl_training.compiler.rules.reductions import var_mean
from rl_training.compiler.rules.table import Context, rule

Optional = Array | None


@rule("mm", "bmm", "mv", "dot", "vdot")
def _product(cx: Context, a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return contract(a, b)
    roundable = "matmul" if cx.target.products else None
    return contract(a.unsqueeze(-2), b.last(-2).unsqueeze(-3), 1, roundable)


@rule("addmm", "baddbmm", "addmv")
def _addmm(cx: Context, bias: Array, a: Array, b: Array, beta: float, alpha: float) -> Array:
    if cx.kind not in FLOATS:
        beta, alpha = int(beta), int(alpha)
    product = _product(cx, a, b) * alpha
    return product + bias * beta if beta else product


def _affine(x: Array, weight: Optional, bias: Optional) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_statistics(grad: Array, normal: Array, scale: Array, axes: Sequence[int]) -> Array:
    """The gradient of (x - mean) * scale, where both depend on x."""
    return (grad - grad.mean(*axes) - normal * (grad * normal).mean(*axes)) * scale


@rule("native_layer_norm")
def _layer_norm(
    cx: Context, x: Array, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Array, ...]:
    variance, mean = var_mean(cx, x, range(-len(shape), 0), 0)
    scale = 1 / (variance + eps).sqrt()
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(cx: Context, grad: Array, x: Array, *arguments: Any) -> tuple[Array, ...]:
    shape, mean, scale, weight, *_ = arguments
    normal, others = (x - mean) * scale, range(x.ndim - len(shape))
    inner = _through_statistics(_affine(grad, weight, None), normal, scale, range(-len(shape), 0))
    return inner, (grad * normal).sum(*others), grad.sum(*others)


def _by_channel(x: Array, *parts: Optional) -> list[Any]:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [None if part is None or not part.size else part.reshape(*shape) for part in parts]


@rule("native_batch_norm")
def _batch_norm(cx: Context, x: Array, *arguments: Any) -> tuple[Array, ...]:
    weight, bias, running_mean, running_variance, training, momentum, eps = arguments
    weight, bias, mean, variance = _by_channel(x, weight, bias, running_mean, running_variance)
    if training:
        variance, mean = var_mean(cx, x, [0, *range(2, x.ndim)], 0)
        count = x.size // mean.size
        unbiased = variance * (count / max(1, count - 1))
        for running, now in ((running_mean, mean), (running_variance, unbiased)):
            if running is not None:
                cx.overwrite(running, now.reshape(now.size) * momentum + running * (1 - momentum))
    scale = 1 / (variance + eps).sqrt()
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule("native_batch_norm_backward")
def _batch_norm_backward(cx: Context, grad: Array, x: Array, *arguments: Any) -> tuple[Array, ...]:
    *parts, training, eps, _ = arguments
    weight, running_mean, running_variance, mean, scale = _by_channel(x, *parts)
    if not training:
        mean, scale = running_mean, 1 / (running_variance + eps).sqrt()
    normal, axes, gain = (x - mean) * scale, [0, *range(2, x.ndim)], _affine(scale, weight, None)
    inner = _through_statistics(grad, normal, gain, axes) if training else grad * gain
    return inner, (grad * normal).sum(*axes), grad.sum(*axes)


@rule("native_group_norm")
def _group_norm(
    cx: Context, x: Array, weight: Optional, bias: Optional, *sizes: Any
) -> tuple[Array, ...]:
    samples, _, _, groups, eps = sizes
    grouped = x.reshape(samples, groups, x.size // samples // groups)
    normal, mean, scale = _layer_norm(cx, grouped, grouped.shape[2:], None, None, eps)
    return _affine(normal.reshape(*x.shape), *_by_channel(x, weight, bias)), mean, scale


@rule("native_group_norm_backward")
def _group_norm_backward(
    cx: Context, grad: Array, x: Array, mean: Array, scale: Array, weight: Optional, *sizes: Any
) -> tuple[Array, ...]:
    shape, axes = (*mean.shape, x.size // mean.size), [0, *range(2, x.ndim)]
    scale = scale.unsqueeze(-1)
    normal = (x.reshape(*shape) - mean.unsqueeze(-1)) * scale
    weighted = _affine(grad, *_by_channel(x, weight, None)).reshape(*shape)
    inner = _through_statistics(weighted, normal, scale, [-1])
    return inner, (grad * normal.reshape(*x.shape)).sum(*axes), grad.sum(*axes)


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    cx: Context, grad: Array, direction: Array, length: Array, norms: Array, axis: int
) -> tuple[Array, Array]:
    along = (grad * direction).sum(*(a for a in range(grad.ndim) if a != axis)) / norms
    return (grad - direction * (along / norms)) * (length / norms), along
