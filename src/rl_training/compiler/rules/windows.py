"""The overlapping windows of an image, in any number of dimensions."""

from collections.abc import Sequence
from typing import NamedTuple

from rl_training.compiler.ir.arrays import Array, assemble, pad, piece
from rl_training.compiler.ir.graph import Shape, Window, contiguous_strides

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
        if set(self.kernel) == {1} and shape[-len(self.image) :] == self.positions:
            x = patches.reshape(*shape)
        else:
            x = assemble(patches, shape, [piece(patches, window, True)], patches.full(0))
        return pad(x, [-n for n in self.padding], [-n for n in self.after])
