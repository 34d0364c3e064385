"""Torch's random draws, as a graph that makes them from the words of its generator.

Each takes the words that torch's CPU kernel takes, in the same order, so that a seed gives the same
numbers: integers and uniform numbers exactly, and the others to rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_training.compiler.ir.arrays import Array, concatenate, external, store
from rl_training.compiler.ir.elements import F32, F64, I32, I64
from rl_training.compiler.ir.graph import Graph, Shape, Window

Stream = tuple[int, list[tuple[int, int]]]  # the words that are taken, and `Twister`'s shuffles

WORDS = "words"
_BLOCK = 16  # normal numbers that torch makes together


class Draw(NamedTuple):
    name: str  # of torch's method
    args: tuple[Any, ...]
    dtype: torch.dtype
    kind: str
    shape: Shape
    strides: Shape

    def place(self, graph: Graph, name: str) -> Array:
        size = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return Array(graph, external(graph, name, size, self.kind).source, self.shape, self.strides)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)

    def filler(self, buffer: torch.Tensor) -> Callable[..., Any]:
        """Has torch make the draw, from the `generator` that it is given."""
        if self.name == "randperm":
            return functools.partial(torch.randperm, len(buffer), out=buffer)
        return functools.partial(getattr(buffer, self.name), *self.args)


def _box_muller(for_radius: Array, for_angle: Array) -> Array:
    """From uniform numbers of shape (blocks, 1, n). In each block, the cosines come first."""
    radius, angle = ((1 - for_radius).log() * -2).sqrt(), for_angle * (2 * math.pi)
    both = concatenate([radius * angle.apply("cos"), radius * angle.apply("sin")], 1)
    return both.reshape(both.size)


class _Draws:
    def __init__(self, memory: Array, orders: int) -> None:
        self._orders, self._all = memory, memory.narrow(0, orders, memory.size - orders)
        self.taken = 0  # words
        self.shuffles: list[tuple[int, int]] = []
        self._spare: list[Array] = []  # the unused half of a pair of normal numbers

    def _words(self, count: int, each: int) -> list[Array]:
        """So many words for each number, as unsigned integers with the highest first."""
        start, self.taken = self.taken, self.taken + count * each
        parts = (self._all.narrow(0, start + part, count, each) for part in range(each))
        return [part.to(I64) & 0xFFFFFFFF for part in parts]

    def _uniform(self, count: int, kind: str = F64) -> Array:
        if kind == F32:
            return (self._words(count, 1)[0].to(I32) & 2**24 - 1).to(F32) * 2.0**-24
        high, low = self._words(count, 2)
        return ((high & 2**21 - 1) * 2**32 + low).to(F64) * 2.0**-53

    def _normal_in_blocks(self, count: int, kind: str) -> Array:
        """If the last block is not whole, the last 16 numbers are drawn again."""
        whole = self._uniform(count, kind).narrow(0, 0, count - count % _BLOCK)
        halves = whole.reshape(count // _BLOCK, 2, _BLOCK // 2)
        normal = _box_muller(halves.narrow(1, 0, 1), halves.narrow(1, 1, 1))
        if count % _BLOCK == 0:
            return normal
        last = self._normal_in_blocks(_BLOCK, kind)
        return concatenate([normal.narrow(0, 0, count - _BLOCK), last], 0)

    def _normal_in_pairs(self, count: int) -> Array:
        if pairs := (count - len(self._spare) + 1) // 2:
            uniform = self._uniform(2 * pairs).reshape(pairs, 2, 1)
            self._spare.append(_box_muller(uniform.narrow(1, 1, 1), uniform.narrow(1, 0, 1)))
        normal = concatenate(self._spare, 0)
        self._spare = [normal.narrow(0, count, 1)] if normal.size > count else []
        return normal.narrow(0, 0, count)

    def values(self, draw: Draw, count: int) -> Array | None:
        """In the order of memory. None for a draw that only torch can make."""
        call: list[Any] = [draw.name, *draw.args]
        match call:
            case "uniform_", low, high:
                real = np.float32 if draw.kind == F32 else float
                unit = self._uniform(count, draw.kind)
                x = unit.apply("fmuladd", float(real(high) - real(low)), low)
                return x.equals(high).where(low, x)
            case "normal_", mean, std:
                if count >= _BLOCK and Window(draw.shape, draw.strides).merged().strides == (1,):
                    return self._normal_in_blocks(count, draw.kind) * std + mean
                return self._normal_in_pairs(count) * std + mean
            case "log_normal_", mean, std:
                return (self._normal_in_pairs(count) * std + mean).exp()
            case "exponential_", rate:
                return (1 - self._uniform(count)).log() * (-1 / rate)
            case "cauchy_", median, scale:
                return ((self._uniform(count) - 0.5) * math.pi).apply("tan") * scale + median
            case "geometric_", p:
                return (self._uniform(count).log() / math.log1p(-p)).apply("ceil")
            case "bernoulli_", p:
                return self._uniform(count) < p
            case "random_", *start, int(stop) if (span := stop - sum(start)) <= 2**31:
                if draw.kind == F32 and span + abs(stop) > 2**24:  # torch moves such limits
                    return None
                *upper, rest = self._words(count, 1 if span < 2**28 else 2)
                for word in upper:
                    rest += word.apply("fmod", span) * (2**32 % span)
                return rest.apply("fmod", span) + sum(start)
            case ("randperm",):
                earlier = sum(size for _, size in self.shuffles)
                self.shuffles.append((self.taken, count))
                self.taken += count - 1
                return self._orders.narrow(0, earlier, count)
        return None


def lower_draws(draws: dict[str, Draw]) -> tuple[Graph, Stream] | None:
    """The graph fills each draw's memory from `WORDS`. None if only torch can make one of them."""
    graph, sizes = Graph(), {name: math.prod(draw.shape) for name, draw in draws.items()}
    orders = sum(sizes[name] for name, draw in draws.items() if draw.name == "randperm")
    most = sum(2 * (size + _BLOCK) for size in sizes.values())  # that the draws can take
    maker = _Draws(external(graph, WORDS, orders + most, I32), orders)
    for name, draw in draws.items():
        if sizes[name]:
            if (values := maker.values(draw, sizes[name])) is None:
                return None
            place = draw.place(graph, name)
            place = place.permute(sorted(range(place.ndim), key=lambda axis: -draw.strides[axis]))
            store(place, values.reshape(*place.shape))
    return graph, (maker.taken, maker.shuffles)
