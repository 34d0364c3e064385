"""Encoders for the spaces that have no parts. Each maps (N, *shape) to checked values."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_training.errors import ConfigError, InputError
from rl_training.spaces.layout import Image
from rl_training.spaces.values import indices_of, require_finite
from rl_training.storage.tree import Tree, count

_SMALLEST_SIDE = 3  # of a bool or uint8 array with channels, for it to be an image
_SURE_SIDE = 32  # of any other array


def space_of_choices(counts: np.ndarray, starts: np.ndarray) -> Space:
    if counts.ndim:
        return spaces.MultiDiscrete(counts, start=np.broadcast_to(starts, counts.shape))
    return spaces.Discrete(int(counts), start=int(starts))


class Numbers:
    """To float32 features as they are."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.size = shape, math.prod(shape)

    def encode(self, values: np.ndarray, what: str) -> np.ndarray:
        features = require_finite(values, what).astype(np.float32, order="C", copy=False)
        return features.reshape(len(values), self.size)

    def decode(self, features: np.ndarray) -> np.ndarray:
        return features.reshape(len(features), *self.shape)

    def space(self) -> Space:
        return spaces.Box(-np.inf, np.inf, self.shape)

    def describe(self) -> Tree:
        return {"type": "Box", "shape": list(self.shape)}


class Categories:
    """To a one-hot vector for each entry."""

    def __init__(self, counts: Any, starts: Any) -> None:
        self.counts, self.starts = np.array(counts, np.int64), np.array(starts, np.int64)
        self.shape, self.size = self.counts.shape, int(self.counts.sum())
        self._offsets = np.cumsum(self.counts) - self.counts.ravel()

    def encode(self, values: np.ndarray, what: str) -> np.ndarray:
        indices = indices_of(values, self.starts, self.counts, what).reshape(len(values), -1)
        features = np.zeros((len(values), self.size), np.float32)
        features[np.arange(len(values))[:, None], indices + self._offsets] = 1
        return features

    def decode(self, features: np.ndarray) -> np.ndarray:
        indices = features.nonzero()[1].reshape(len(features), -1) - self._offsets
        return indices.reshape(len(features), *self.shape) + self.starts

    def space(self) -> Space:
        return space_of_choices(self.counts, self.starts)

    def describe(self) -> Tree:
        return {"type": "Discrete", "n": self.counts.tolist(), "start": self.starts.tolist()}


class Pixels:
    """To channels-first uint8, where 255 stands for `high`. A stack's frames become channels."""

    def __init__(self, shape: tuple[int, ...], high: int, padded: bool = True) -> None:
        self.shape, self.high = shape, high
        self.channels_last = _channels_last(shape)
        height, width = _sides(shape)
        channels = math.prod(shape) // (height * width)
        stacked = len(shape) == 4 or (len(shape) == 3 and not self.channels_last and channels != 3)
        self.image = Image((channels, height, width), shape[0] if stacked else 1, padded)

    def encode(self, values: np.ndarray, what: str) -> np.ndarray:
        if values.dtype == bool:
            values = values * np.uint8(255)
        elif values.dtype != np.uint8 or self.high != 255:
            low, high = values.min(), values.max()
            if not 0 <= low <= high <= self.high:
                require_finite(values, what)
                raise InputError(
                    f"{what} is an image with values from 0 to {self.high}, "
                    f"but has some from {low:g} to {high:g}."
                )
            if self.high == 255 and 0 < high <= 1 and (values % 1).any():
                raise InputError(f"{what} is an image with values from 0 to 255, not 0 to 1.")
            values = np.rint(values * (255 / self.high)).astype(np.uint8)
        if self.channels_last:
            values = np.moveaxis(values, -1, -3)
        return values.reshape(len(values), *self.image.shape)

    def decode(self, images: np.ndarray) -> np.ndarray:
        shape = self.shape
        first = (*shape[:-3], shape[-1], *shape[-3:-1]) if self.channels_last else shape
        values = images.reshape(len(images), *first)
        values = np.moveaxis(values, -3, -1) if self.channels_last else values
        if self.high == 1:
            return values / np.float32(255)
        return values if self.high == 255 else np.rint(values * (self.high / 255)).astype(np.uint8)

    def space(self) -> Space:
        return spaces.Box(0, self.high, self.shape, np.float32 if self.high == 1 else np.uint8)

    def describe(self) -> Tree:
        padded = self.image.padded
        return {"type": "Image", "shape": list(self.shape), "high": self.high, "padded": padded}


Leaf = Numbers | Categories | Pixels


def _channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are the height and width. Otherwise channels are at the shorter end."""
    if len(shape) == 2:
        return False
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last < first)


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if _channels_last(shape) else shape[-2:]


def leaf_for_shape(shape: tuple[int, ...]) -> Leaf:
    """Where only a shape is known."""
    is_image = len(shape) in (3, 4) and min(_sides(shape)) >= 8
    return Pixels(shape, 255) if is_image else Numbers(shape)


def _has_picture_shape(shape: tuple[int, ...]) -> bool:
    """Grey or colour channels, or a stack of square frames. A window of readings has neither."""
    height, width = _sides(shape)
    channels = shape[-1 if _channels_last(shape) else -3] if len(shape) > 2 else None
    return channels is not None and (channels in (1, 3) or height == width)


def leaf_for(space: Space, expect_images: bool = False) -> Leaf:
    """Pixels have 8 bits, so fractions are taken for an image only where one is likely."""
    if isinstance(space, spaces.Discrete):
        return Categories(space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return Categories(space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return Numbers(space.shape)
    if not isinstance(space, spaces.Box):
        raise ConfigError(
            f"{type(space).__name__} observations are not supported. Use Box, Discrete, "
            "MultiDiscrete or MultiBinary, alone or inside Tuple and Dict."
        )
    if 2 <= len(space.shape) <= 4 and all(space.shape) and not space.low.any():
        side, high = min(_sides(space.shape)), float(space.high.max())
        is_bytes = space.dtype in (np.uint8, bool)
        if is_bytes and len(space.shape) > 2 and side >= _SMALLEST_SIDE:
            return Pixels(space.shape, max(1, int(high)))
        fractions = space.dtype.kind == "f" and high == 1
        likely = not fractions or expect_images or _has_picture_shape(space.shape)
        if side >= _SURE_SIDE and high in (1, 255) and likely:
            return Pixels(space.shape, int(high))
    return Numbers(space.shape)


def leaf_from(description: Tree) -> Leaf:
    if description["type"] == "Discrete":
        return Categories(description["n"], description["start"])
    shape = tuple(count(side) for side in description["shape"])
    if description["type"] == "Image":
        return Pixels(shape, max(1, count(description["high"], 255)), bool(description["padded"]))
    return Numbers(shape)
