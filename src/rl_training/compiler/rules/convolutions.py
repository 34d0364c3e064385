"""Convolutions, in any number of dimensions, as sums of products over overlapping windows."""

import functools
from typing import Any

from rl_training.compiler.ir.arrays import Array, contract
from rl_training.compiler.ir.elements import FLOATS
from rl_training.compiler.ir.graph import Shape
from rl_training.compiler.rules.table import Context, rule
from rl_training.compiler.rules.windows import Geometry
from rl_training.compiler.rules.winograd import Convolution, Problem, cheapest

_FEWEST_ROUNDED = 16  # output channels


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


class _Direct:
    def __init__(self, problem: Problem, roundable: str | None = None) -> None:
        self._contract = functools.partial(contract, roundable=roundable)
        self._problem, self._geometry = problem, problem.geometry
        self._rank = len(problem.geometry.image)

    def _grouped(self, x: Array, axis: int) -> Array:
        parts = (self._problem.groups, x.shape[axis] // self._problem.groups)
        return x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :])

    def _image(self, x: Array, order: str) -> Array:
        return _arranged(self._geometry.patches(self._grouped(x, 1)), "bgiPK", order, self._rank)

    def _weight(self, weight: Array, order: str) -> Array:
        return _arranged(self._grouped(weight, 0), "goiK", order, self._rank)

    def _output(self, y: Array, order: str) -> Array:
        return _arranged(self._grouped(y, 1), "bgoP", order, self._rank)

    def output(self, x: Array, weight: Array) -> Array:
        factors = self._image(x, "bgoPiK"), self._weight(weight, "bgoPiK")
        sums = self._contract(*factors, 1 + self._rank)
        return sums.reshape(*self._problem.output_shape)

    def weight(self, x: Array, y: Array) -> Array:
        return self._contract(self._image(x, "goiKbP"), self._output(y, "goiKbP"), 1 + self._rank)

    def image(self, y: Array, weight: Array) -> Array:
        patches = self._contract(self._output(y, "bgiPKo"), self._weight(weight, "bgiPKo"))
        return self._geometry.overlay(patches).reshape(*self._problem.image_shape)


def _sums(cx: Context, image: Shape, weight: Array, output: Shape, *settings: Any) -> Convolution:
    (outputs, inputs, *kernel), (groups, *rest) = weight.shape, settings
    geometry = Geometry.of(image[2:], output[2:], kernel, *rest)
    problem = Problem(image[0], groups, inputs, outputs // groups, geometry)
    if cx.target.products and problem.outputs >= _FEWEST_ROUNDED and problem.batch % 32 == 0:
        return _Direct(problem, "convolve")  # Winograd's transforms would magnify the rounding
    return cheapest(problem, _Direct, cx.target) if weight.kind in FLOATS else _Direct(problem)


@rule("convolution")
def _convolution(cx: Context, x: Array, weight: Array, bias: Array | None, *rest: Any) -> Array:
    *settings, transposed, _, groups = rest
    if transposed:
        y = _sums(cx, cx.shape, weight, x.shape, groups, *settings).image(x, weight)
    else:
        y = _sums(cx, x.shape, weight, cx.shape, groups, *settings).output(x, weight)
    return y if bias is None else y + bias.reshape(bias.size, *[1] * (x.ndim - 2))


@rule("convolution_backward")
def _convolution_backward(cx: Context, grad: Array, x: Array, weight: Array, *rest: Any) -> Any:
    _, *settings, transposed, _, groups, _ = rest
    image, output = (grad, x) if transposed else (x, grad)
    sums = _sums(cx, image.shape, weight, output.shape, groups, *settings)
    inner = (sums.output if transposed else sums.image)(grad, weight) if cx.wants(0) else None
    return inner, sums.weight(image, output), grad.sum(0, *range(2, grad.ndim))
