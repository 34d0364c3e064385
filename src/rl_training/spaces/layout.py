"""The form of an encoded observation: one flat array, whatever the space."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Image(NamedTuple):
    shape: tuple[int, int, int]  # channels, height, width
    stack: int = 1  # frames in it, of which a step brings one, oldest first
    padded: bool = True  # whether built-in convolutions pad it. Those of format 1 do not


@dataclass(frozen=True)
class ObsLayout:
    """Without images, float32 features. With them, bytes: the features', then each image's."""

    features: int
    images: tuple[Image, ...] = ()

    @cached_property
    def dtype(self) -> type:
        return np.uint8 if self.images else np.float32

    @cached_property
    def size(self) -> int:
        pixels = sum(math.prod(image.shape) for image in self.images)
        return 4 * self.features + pixels if self.images else self.features

    @cached_property
    def starts(self) -> list[int]:
        """The first byte of each image."""
        sizes = [4 * self.features, *(math.prod(image.shape) for image in self.images)]
        return list(itertools.accumulate(sizes))[:-1]

    def zeros(self, rows: int) -> np.ndarray:
        """(rows, size), with rows that begin where a float32 can, so `split` copies nothing."""
        padding = -self.size % 4 if self.images and self.features else 0
        return np.zeros((rows, self.size + padding), self.dtype)[:, : self.size]

    def join(self, features: np.ndarray, images: list[np.ndarray]) -> np.ndarray:
        """(N, features) and each image's (N, channels, height, width) to (N, size)."""
        if not images:
            return features
        flat = (image.reshape(len(image), -1) for image in images)
        return np.concatenate([features.view(np.uint8), *flat], axis=1)

    def split(self, obs: np.ndarray) -> list[np.ndarray]:
        """The features and each image, with the leading dimensions of `obs`."""
        if not self.images:
            return [obs]
        rows = obs.shape[:-1]
        features = obs[..., : self.starts[0]].view(np.float32)
        parts = [features if self.features else np.zeros((*rows, 0), np.float32)]
        for image, start in zip(self.images, self.starts, strict=True):
            pixels = obs[..., start : start + math.prod(image.shape)]
            parts.append(pixels.reshape(*rows, *image.shape))
        return parts
