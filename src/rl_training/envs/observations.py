"""Observations as an environment gives them, to the float32 vectors that learners see."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_training.envs.values import as_numbers, finite_copy, indices_of, require_shape
from rl_training.errors import ConfigError, InputError
from rl_training.storage.tree import Tree, count


class Observations(ABC):
    """Every encoded observation is checked, and shares no memory with the input."""

    shape: tuple[int, ...]  # of one raw observation
    size: int  # of one encoded observation

    @abstractmethod
    def _encode(self, values: Any, what: str) -> np.ndarray:
        """Encode values whose shape ends in `shape`."""

    @abstractmethod
    def describe(self) -> Tree: ...

    def encode(self, obs: Any, what: str = "The observation") -> np.ndarray:
        array = obs if type(obs) is np.ndarray else as_numbers(obs, what)
        if array.shape != self.shape and not (array.ndim == 0 and self.shape == (1,)):
            require_shape(array, self.shape, what)
        return self._encode(array, what).reshape(-1)

    def encode_batch(self, batch: Any, what: str, rows: int | None = None) -> np.ndarray:
        array = as_numbers(batch, what)
        if not array.ndim or not len(array) or array.shape[1:] != self.shape:
            wanted = ", ".join(["N", *map(str, self.shape)])
            raise InputError(f"{what} has shape {array.shape}, but must have shape ({wanted}).")
        if rows is not None and len(array) != rows:
            raise InputError(f"{what} has {len(array)} rows, but N is {rows}.")
        return self._encode(array, what).reshape(len(array), self.size)

    def encode_any(self, obs: Any) -> tuple[np.ndarray, bool]:
        """One observation or a batch, as (N, size), and whether it was a batch."""
        array = obs if type(obs) is np.ndarray else as_numbers(obs, "The observation")
        if array.ndim > len(self.shape):
            return self.encode_batch(array, "The batch of observations"), True
        return self.encode(array)[None], False


class BoxObservations(Observations):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.size = shape, math.prod(shape)

    def _encode(self, values: Any, what: str) -> np.ndarray:
        return finite_copy(values, what)

    def describe(self) -> Tree:
        return {"type": "Box", "shape": list(self.shape)}


class DiscreteObservations(Observations):
    """One-hot."""

    def __init__(self, size: int, start: int) -> None:
        self.shape, self.size, self._start = (), size, start

    def _encode(self, values: Any, what: str) -> np.ndarray:
        indices = indices_of(values, self._start, self.size, what)
        return (indices[..., None] == np.arange(self.size)).astype(np.float32)

    def describe(self) -> Tree:
        return {"type": "Discrete", "n": self.size, "start": self._start}


def observations_for(space: Space) -> Observations:
    if isinstance(space, spaces.Discrete):
        return DiscreteObservations(int(space.n), int(space.start))
    if isinstance(space, spaces.Box) and all(space.shape):
        if len(space.shape) >= 3 and space.dtype == np.uint8:
            raise ConfigError(f"Image observations ({space}) are not supported. Use vectors.")
        return BoxObservations(space.shape)
    raise ConfigError(
        f"{type(space).__name__} observations are not supported. Use a Box or a Discrete space, "
        "for example with `wrappers: [FlattenObservation]`."
    )


def observations_from(description: Tree) -> Observations:
    if description["type"] == "Discrete":
        return DiscreteObservations(count(description["n"]), int(description["start"]))
    return BoxObservations(tuple(count(side) for side in description["shape"]))
