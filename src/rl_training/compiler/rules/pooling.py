"""Pooling, as reductions over overlapping windows."""

import math
from typing import Any

from rl_training.compiler.ir.arrays import Array, contract, pad
from rl_training.compiler.ir.elements import FLOATS, I32, I64, U8
from rl_training.compiler.ir.graph import Shape
from rl_training.compiler.rules.table import Context, rule
from rl_training.compiler.rules.windows import Geometry, Sizes

_LOWEST = {U8: 0, I32: -(2**31), I64: -(2**63)}


def _pooling(x: Array, pooled: Shape, kernel: Sizes, stride: Sizes, *settings: Sizes) -> Geometry:
    return Geometry.of(x.shape[-2:], pooled[-2:], kernel, stride or kernel, *settings)


def _pixel_numbers(x: Array, geometry: Geometry) -> Array:
    """Of each element of each window. Those outside the image have a number past its last."""
    pixels = math.prod(geometry.image)
    return geometry.patches(x.full(0, [pixels]).iota(0, I32).reshape(*geometry.image), pixels)


@rule("max_pool2d_with_indices")
def _max_pool(cx: Context, x: Array, *settings: Any) -> tuple[Array, Array]:
    geometry = _pooling(x, cx.shape, *settings[:4])
    patches = geometry.patches(x, -math.inf if x.kind in FLOATS else _LOWEST[x.kind])
    peak = patches.reduce("max", [-2, -1])
    found = (patches.equals(peak) | patches.isnan()).where(_pixel_numbers(x, geometry), 2**31 - 1)
    return peak, found.reduce("min", [-2, -1])


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(cx: Context, grad: Array, x: Array, *settings: Any) -> Array:
    geometry, shape = _pooling(x, grad.shape, *settings[:4]), (*grad.shape, 1, 1)
    chosen = settings[-1].to(I32).reshape(*shape).equals(_pixel_numbers(x, geometry))
    return geometry.overlay(chosen.where(grad.reshape(*shape), 0))


def _averaging(x: Array, pooled: Shape, *settings: Any) -> tuple[Geometry, Array]:
    kernel, stride, padding, _, count_padding, divisor = settings
    geometry = _pooling(x, pooled, kernel, stride, padding, [1])
    if divisor or not any([*geometry.padding, *geometry.after]):
        return geometry, x.full(divisor or math.prod(geometry.kernel))
    counted = pad(x.full(1, geometry.image), geometry.padding, geometry.padding, count_padding)
    whole = geometry._replace(image=counted.shape, padding=[0, 0])
    return geometry, whole.patches(counted).sum(-2, -1)


@rule("avg_pool2d")
def _avg_pool(cx: Context, x: Array, *settings: Any) -> Array:
    geometry, counts = _averaging(x, cx.shape, *settings)
    return geometry.patches(x).sum(-2, -1) / counts


@rule("avg_pool2d_backward")
def _avg_pool_backward(cx: Context, grad: Array, x: Array, *settings: Any) -> Array:
    geometry, counts = _averaging(x, grad.shape, *settings)
    shares = grad.reshape(*grad.shape, 1, 1) / counts
    return geometry.overlay(shares.expand((*grad.shape, *geometry.kernel)))


def _bin_weights(like: Array, bins: int, size: int) -> Array:
    """(bins, size): each element's share in each bin's mean."""
    grid = like.full(0, (bins, size))
    start, end = grid.iota(0) * size / bins, (grid.iota(0) * size + (size + bins - 1)) / bins
    inside = (grid.iota(1) >= start) & (grid.iota(1) < end)
    return inside.to(like.kind) / (end - start).to(like.kind)


def _across_image(x: Array, rows: Array, columns: Array) -> Array:
    for weights in (columns, rows):
        x = contract(x.unsqueeze(-2), weights).last(-2)
    return x


@rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(cx: Context, x: Array, sizes: Sizes) -> Array:
    return _across_image(x, *(_bin_weights(x, cx.shape[a], x.shape[a]) for a in (-2, -1)))


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_backward(cx: Context, grad: Array, x: Array) -> Array:
    weights = (_bin_weights(x, grad.shape[a], x.shape[a]).last(0) for a in (-2, -1))
    return _across_image(grad, *weights)
