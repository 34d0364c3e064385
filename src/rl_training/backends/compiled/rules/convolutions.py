"""Convolutions and pooling, in any number of dimensions, as reductions over overlapping windows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_training.backends.compiled.arrays import Array, assemble, contract, pad, piece
from rl_training.backends.compiled.graph import Shape, Window, contiguous_strides
from rl_training.backends.compiled.rules.table import Context, rule
from rl_training.native.builder import I32

Sizes = Sequence[int]


class Geometry(NamedTuple):
    """Of the last axes of an image."""

    image: Shape
    positions: Shape
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    @classmethod
    def of(cls, image: Shape, positions: Shape, *settings: Sizes) -> "Geometry":
        rank = len(image)
        return cls(image, positions, *([*each] * (rank // len(each)) for each in settings))

    @property
    def after(self) -> list[int]:
        """The padding at the far side that the windows reach."""
        axes = zip(*self, strict=True)
        return [max(0, (n - 1) * s + (k - 1) * d + 1 - size - p) for size, n, k, s, p, d in axes]

    def _windows(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        rank = len(self.image)
        steps = [
            stride * factor
            for factors in (self.stride, self.dilation)
            for stride, factor in zip(strides[-rank:], factors, strict=True)
        ]
        return (*shape[:-rank], *self.positions, *self.kernel), (*strides[:-rank], *steps)

    def patches(self, x: Array, outside: float = 0) -> Array:
        """(..., *image) to (..., *positions, *kernel)."""
        x = pad(x, self.padding, self.after, outside)
        return x.strided(*self._windows(x.shape, x.strides))

    def overlay(self, patches: Array) -> Array:
        """The reverse of `patches`, adding up where they overlap."""
        sides = map(sum, zip(self.image, self.padding, self.after, strict=True))
        shape = (*patches.shape[: -2 * len(self.image)], *sides)
        window = Window(*self._windows(shape, contiguous_strides(shape)))
        x = assemble(patches, shape, [piece(patches, window, True)], patches.full(0))
        return pad(x, [-n for n in self.padding], [-n for n in self.after])


def _arranged(x: Array, have: str, want: str, rank: int) -> Array:
    """With its axes in another order, and axes of size 1 for letters that it lacks.

    The letters are batch, group, output channel, input channel, Positions and Kernel. A capital
    stands for `rank` axes.
    """

    def axes(letters: str) -> list[tuple[str, int]]:
        return [(c, n) for c in letters for n in range(rank if c.isupper() else 1)]

    own = dict(zip(axes(have), zip(x.shape, x.strides, strict=True), strict=True))
    shape, strides = zip(*(own.get(axis, (1, 0)) for axis in axes(want)), strict=True)
    return x.strided(shape, strides)


class _Convolution:
    """Each of the image, the weight and the output is a sum of products of the other two."""

    def __init__(
        self, image: Shape, weight: Shape, output: Shape, groups: int, *settings: Sizes
    ) -> None:
        self._geometry = Geometry.of(image[2:], output[2:], weight[2:], *settings)
        self._groups, self._rank = groups, len(image) - 2
        self._image_shape, self._output_shape = image, output

    def _grouped(self, x: Array, axis: int) -> Array:
        parts = (self._groups, x.shape[axis] // self._groups)
        return x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :])

    def _image(self, x: Array, order: str) -> Array:
        return _arranged(self._geometry.patches(self._grouped(x, 1)), "bgiPK", order, self._rank)

    def _weight(self, weight: Array, order: str) -> Array:
        return _arranged(self._grouped(weight, 0), "goiK", order, self._rank)

    def _output(self, y: Array, order: str) -> Array:
        return _arranged(self._grouped(y, 1), "bgoP", order, self._rank)

    def output(self, x: Array, weight: Array) -> Array:
        sums = contract(self._image(x, "bgoPiK"), self._weight(weight, "bgoPiK"), 1 + self._rank)
        return sums.reshape(*self._output_shape)

    def weight(self, x: Array, y: Array) -> Array:
        return contract(self._image(x, "goiKbP"), self._output(y, "goiKbP"), 1 + self._rank)

    def image(self, y: Array, weight: Array) -> Array:
        patches = contract(self._output(y, "bgiPKo"), self._weight(weight, "bgiPKo"))
        return self._geometry.overlay(patches).reshape(*self._image_shape)


@rule("convolution")
def _convolution(cx: Context, x: Array, weight: Array, bias: Array | None, *rest: Any) -> Array:
    *settings, transposed, _, groups = rest
    if transposed:
        y = _Convolution(cx.shape, weight.shape, x.shape, groups, *settings).image(x, weight)
    else:
        y = _Convolution(x.shape, weight.shape, cx.shape, groups, *settings).output(x, weight)
    return y if bias is None else y + bias.reshape(bias.size, *[1] * (x.ndim - 2))


@rule("convolution_backward")
def _convolution_backward(cx: Context, grad: Array, x: Array, weight: Array, *rest: Any) -> Any:
    _, *settings, transposed, _, groups, _ = rest
    image, output = (grad, x) if transposed else (x, grad)
    sums = _Convolution(image.shape, weight.shape, output.shape, groups, *settings)
    inner = (sums.output if transposed else sums.image)(grad, weight) if cx.wants(0) else None
    return inner, sums.weight(image, output), grad.sum(0, *range(2, grad.ndim))


def _pooling(x: Array, pooled: Shape, kernel: Sizes, stride: Sizes, *settings: Sizes) -> Geometry:
    return Geometry.of(x.shape[-2:], pooled[-2:], kernel, stride or kernel, *settings)


def _pixel_numbers(x: Array, geometry: Geometry) -> Array:
    """Of each element of each window. Those outside the image have a number past its last."""
    pixels = math.prod(geometry.image)
    return geometry.patches(x.full(0, [pixels]).iota(0, I32).reshape(*geometry.image), pixels)


@rule("max_pool2d_with_indices")
def _max_pool(cx: Context, x: Array, *settings: Any) -> tuple[Array, Array]:
    geometry = _pooling(x, cx.shape, *settings[:4])
    patches = geometry.patches(x, -math.inf)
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
