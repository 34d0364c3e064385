"""Winograd's minimal filtering: a convolution with fewer products (Lavin and Gray, 2016).

Along one axis, m outputs of a filter with r taps take m + r - 1 products in place of m r, between
small linear transforms of the image, the weight and the output. The products are themselves a
grouped convolution along the other axes, which may be rewritten in turn. A stride of s first
becomes s times the channels, with r = kernel / s.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rl_training.compiler.ir.arrays import Array, contract, pad
from rl_training.compiler.ir.elements import I32
from rl_training.compiler.ir.graph import Shape
from rl_training.compiler.rules.windows import Geometry
from rl_training.compiler.targets.target import Target

_POINTS = (0, 1, -1, 2, -0.5)  # and infinity. With more, float32 would lose digits
_FEWEST_SAMPLES, _FEWEST_PRODUCTS = 8, 2**21  # below which the further kernels do not pay
_LARGEST_SHARE = 0.95  # of the direct sum's cost
# Writing and reading one transformed element, in products of vectors of 8. Fitted on a Zen 3.
_FIRST_AXIS, _OTHER_AXIS, _COPY, _WEIGHT = 11, 16, 4, 16


class Problem(NamedTuple):
    """The sizes of a convolution. Channels are those of one group."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    geometry: Geometry

    @property
    def image_shape(self) -> Shape:
        return (self.batch, self.groups * self.inputs, *self.geometry.image)

    @property
    def weight_shape(self) -> Shape:
        return (self.groups * self.outputs, self.inputs, *self.geometry.kernel)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.groups * self.outputs, *self.geometry.positions)

    @property
    def products(self) -> int:
        return math.prod((*self.output_shape, *self.weight_shape[1:]))


class Convolution(Protocol):
    """Each of the image, the weight and the output is a sum of products of the other two."""

    def output(self, x: Array, weight: Array) -> Array: ...

    def weight(self, x: Array, y: Array) -> Array: ...

    def image(self, y: Array, weight: Array) -> Array: ...


@functools.cache
def _transforms(tile: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those of the image, the weight and the output, each with a row for each product.

    They come from multiplying two polynomials by their values at a few points (Toom and Cook).
    """
    points = np.array(_POINTS[: tile + taps - 2], float)
    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([*([*np.poly(rest)[::-1], 0] for rest in others), np.poly(points)[::-1]])
    weight, output = (
        np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]])
        for size in (taps, tile)
    )
    weight[:-1] /= [[np.prod(point - rest)] for point, rest in zip(points, others, strict=True)]
    return image, weight, output


def _times(matrix: np.ndarray, x: Array, axis: int) -> Array:
    """A constant matrix times each vector along an axis."""
    table, numbers = x.full(0), x.full(0, [matrix.size]).iota(0, I32)
    for number in np.flatnonzero(matrix):
        table = numbers.equals(int(number)).where(float(matrix.flat[number]), table)
    rows, columns = matrix.shape
    table = table.reshape(rows, *[1] * (x.ndim - axis - 1), columns)
    return contract(x.last(axis).unsqueeze(axis), table)


def _moved(x: Array, axes: Sequence[int], places: Sequence[int]) -> Array:
    order = [axis for axis in range(x.ndim) if axis not in axes]
    for place, axis in sorted(zip(places, axes, strict=True)):
        order.insert(place, axis)
    return x.permute(order)


def _with(sizes: Sequence[int], axis: int, *new: int) -> Shape:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


class _Axis:
    """The transforms along one axis of an unpadded convolution, whose tiles fit exactly."""

    def __init__(self, problem: Problem, axis: int, tile: int) -> None:
        self._problem, self._axis, self._tile = problem, axis, tile
        image, positions, kernel, stride, zeros, _ = problem.geometry
        self._stride, self._taps = stride[axis], kernel[axis] // stride[axis]
        self._size, tiles, ones = tile + self._taps - 1, positions[axis] // tile, [1] * len(image)
        self._matrices = _transforms(tile, self._taps)
        reach, step = (_with(ones, axis, n * self._stride) for n in (self._size, tile))
        self._tiles = Geometry(image, _with(image, axis, tiles), reach, step, zeros, ones)
        self.inner = problem._replace(
            groups=problem.groups * self._size,
            inputs=problem.inputs * self._stride,
            geometry=problem.geometry._replace(
                image=self._tiles.positions,
                positions=_with(positions, axis, tiles),
                kernel=_with(kernel, axis, 1),
                stride=_with(stride, axis, 1),
            ),
        )

    def image(self, x: Array) -> Array:
        shape = (*self._problem[:3], *self._tiles.positions, self._size, self._stride)
        x = _moved(self._tiles.patches(x).reshape(*shape), [len(shape) - 2, len(shape) - 1], [2, 4])
        return _times(self._matrices[0], x, 2).reshape(*self.inner.image_shape)

    def image_back(self, x: Array) -> Array:
        batch, groups, inputs = self._problem[:3]
        x = x.reshape(batch, groups, self._size, inputs, self._stride, *self._tiles.positions)
        x = _times(self._matrices[0].T, _moved(x, [2, 4], [x.ndim - 2, x.ndim - 1]), x.ndim - 2)
        shape = (batch, groups * inputs, *self._tiles.positions, *self._tiles.kernel)
        return self._tiles.overlay(x.reshape(*shape))

    def weight(self, w: Array) -> Array:
        _, groups, inputs, outputs, geometry = self._problem
        kernel, at = _with(geometry.kernel, self._axis, self._taps, self._stride), 3 + self._axis
        w = _moved(w.reshape(groups, outputs, inputs, *kernel), [at, at + 1], [1, 4])
        return _times(self._matrices[1], w, 1).reshape(*self.inner.weight_shape)

    def weight_back(self, w: Array) -> Array:
        _, groups, inputs, outputs, geometry = self._problem
        kernel, at = _with(geometry.kernel, self._axis), 3 + self._axis
        w = w.reshape(groups, self._size, outputs, inputs, self._stride, *kernel)
        w = _moved(_times(self._matrices[1].T, w, 1), [1, 4], [at, at + 1])
        return w.reshape(*self._problem.weight_shape)

    def output(self, y: Array) -> Array:
        batch, groups, _, outputs, _ = self._problem
        tiles = self.inner.geometry.positions
        parts = _with(tiles, self._axis, tiles[self._axis], self._tile)
        y = y.reshape(batch, groups, outputs, *parts)
        y = _times(self._matrices[2], _moved(y, [4 + self._axis], [2]), 2)
        return y.reshape(*self.inner.output_shape)

    def output_back(self, y: Array) -> Array:
        batch, groups, _, outputs, _ = self._problem
        y = y.reshape(batch, groups, self._size, outputs, *self.inner.geometry.positions)
        y = _times(self._matrices[2].T, _moved(y, [2], [4 + self._axis]), 4 + self._axis)
        return y.reshape(*self._problem.output_shape)


Direct = Callable[[Problem], Convolution]


class Winograd:
    """Pads the image and the output to whole tiles, and transforms each axis with a tile over 1."""

    def __init__(self, problem: Problem, tiles: Sequence[int], direct: Direct) -> None:
        image, positions, kernel, stride, self._before, dilation = problem.geometry
        self._extra = [-n % tile for n, tile in zip(positions, tiles, strict=True)]
        positions = tuple(map(sum, zip(positions, self._extra, strict=True)))
        axes = zip(positions, kernel, stride, dilation, strict=True)
        sides = tuple((n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes)
        self._after = [a - b - c for a, b, c in zip(sides, image, self._before, strict=True)]
        self._zeros = [0] * len(image)
        geometry = Geometry(sides, positions, kernel, stride, self._zeros, dilation)
        inner, self._axes = problem._replace(geometry=geometry), list[_Axis]()
        moved = _COPY * math.prod(inner.image_shape) * any(self._extra)
        for axis, tile in enumerate(tiles):
            if tile > 1:
                each = _OTHER_AXIS if self._axes else _FIRST_AXIS
                self._axes.append(_Axis(inner, axis, tile))
                inner = self._axes[-1].inner
                moved += each * (math.prod(inner.image_shape) + math.prod(inner.output_shape))
                moved += _WEIGHT * math.prod(inner.weight_shape)
        self._products = direct(inner)
        self.products, self.moved = inner.products, moved

    def _image(self, x: Array) -> Array:
        x = pad(x, self._before, self._after)
        for axis in self._axes:
            x = axis.image(x)
        return x

    def _weight(self, weight: Array) -> Array:
        for axis in self._axes:
            weight = axis.weight(weight)
        return weight

    def _output(self, y: Array) -> Array:
        y = pad(y, self._zeros, self._extra)
        for axis in self._axes:
            y = axis.output(y)
        return y

    def output(self, x: Array, weight: Array) -> Array:
        y = self._products.output(self._image(x), self._weight(weight))
        for axis in reversed(self._axes):
            y = axis.output_back(y)
        return pad(y, self._zeros, [-n for n in self._extra])

    def weight(self, x: Array, y: Array) -> Array:
        weight = self._products.weight(self._image(x), self._output(y))
        for axis in reversed(self._axes):
            weight = axis.weight_back(weight)
        return weight

    def image(self, y: Array, weight: Array) -> Array:
        x = self._products.image(self._output(y), self._weight(weight))
        for axis in reversed(self._axes):
            x = axis.image_back(x)
        return pad(x, [-n for n in self._before], [-n for n in self._after])


def _tiles(geometry: Geometry, axis: int) -> range:
    taps, rest = divmod(geometry.kernel[axis], geometry.stride[axis])
    if rest or taps < 2 or geometry.dilation[axis] > 1:
        return range(1, 2)
    return range(1, max(2, min(geometry.positions[axis], len(_POINTS) + 2 - taps) + 1))


def cheapest(problem: Problem, direct: Direct, target: Target) -> Convolution:
    """It depends on the sizes and the CPU alone, so results do not depend on the threads."""
    best, least = direct(problem), _LARGEST_SHARE * problem.products
    if problem.batch < _FEWEST_SAMPLES or problem.products < _FEWEST_PRODUCTS:
        return best
    sizes = [_tiles(problem.geometry, axis) for axis in range(len(problem.geometry.image))]
    for tiles in reversed(list(itertools.product(*sizes))):  # the first axis wins a tie
        option = Winograd(problem, tiles, direct)
        if (cost := option.products + option.moved * max(1, target.lanes // 8)) < least:
            best, least = option, cost
    return best
