"""Observations as an environment gives them, to the flat arrays that agents keep."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_training.errors import ConfigError, InputError
from rl_training.spaces.actions import Actions
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.leaves import Leaf, Numbers, Pixels, leaf_for, leaf_from
from rl_training.spaces.nesting import Place, nested, part_at, parts_of, space_with
from rl_training.spaces.plain_actions import DiscreteActions
from rl_training.spaces.values import as_numbers, require_finite, require_shape
from rl_training.storage.tree import Tree

MASK_KEY = "action_mask"
_SHORT_MASK_KEY = "mask"  # Tianshou's. Other kinds of mask have this name too

_FLOAT32 = np.dtype(np.float32)


class Observations:
    """Every encoded observation is checked. It may share memory with the input."""

    def __init__(self, leaves: dict[Place, Leaf], mask_key: str = MASK_KEY) -> None:
        self.leaves = leaves
        images = tuple(leaf.image for leaf in leaves.values() if isinstance(leaf, Pixels))
        features = sum(leaf.size for leaf in leaves.values() if not isinstance(leaf, Pixels))
        if not images and features < 1:
            raise ConfigError("The observation space is empty, so there is nothing to learn from.")
        self.layout = ObsLayout(features, images)
        self.mask_key = mask_key
        self.has_mask = any(place[:1] == (mask_key,) for place in leaves)
        whole = leaves.get(())
        self.is_vector = isinstance(whole, Numbers) and len(whole.shape) == 1

    def _parts(self, obs: Any, what: str) -> Iterator[tuple[Leaf, np.ndarray, str]]:
        for place, leaf in self.leaves.items():
            part, name = part_at(obs, place, what)
            yield leaf, as_numbers(part, name), name

    def _joined(self, parts: list[tuple[Leaf, np.ndarray, str]]) -> np.ndarray:
        if len(parts) == 1:
            leaf, values, name = parts[0]
            return leaf.encode(values, name).reshape(len(values), -1)
        features = [np.empty((len(parts[0][1]), 0), np.float32)]
        images: list[np.ndarray] = []
        for leaf, values, name in parts:
            (images if isinstance(leaf, Pixels) else features).append(leaf.encode(values, name))
        return self.layout.join(np.concatenate(features, axis=1), images)

    def _needs_no_encoding(self, obs: Any, shape: tuple[int | None, ...]) -> bool:
        is_plain = self.is_vector and type(obs) is np.ndarray
        return is_plain and obs.dtype is _FLOAT32 and obs.shape == shape

    def encode(self, obs: Any, what: str = "The observation") -> np.ndarray:
        if self._needs_no_encoding(obs, (self.layout.size,)):
            return require_finite(obs, what)
        parts = []
        for leaf, values, name in self._parts(obs, what):
            if values.ndim or leaf.shape != (1,):
                require_shape(values, leaf.shape, name)
            parts.append((leaf, values.reshape(1, *leaf.shape), name))
        return self._joined(parts)[0]

    def encode_batch(self, batch: Any, what: str, rows: int | None = None) -> np.ndarray:
        """A batch of Dict or Tuple observations has N rows in each part, as in Gymnasium."""
        if self._needs_no_encoding(batch, (rows, self.layout.size)):
            return require_finite(batch, what)
        parts = list(self._parts(batch, what))
        for leaf, values, name in parts:
            if not values.ndim or not len(values) or values.shape[1:] != leaf.shape:
                wanted = ", ".join(["N", *map(str, leaf.shape)])
                problem = f"{name} has shape {values.shape}, but must have shape ({wanted})."
                raise InputError(problem)
            if len(values) != (rows := rows or len(values)):
                raise InputError(f"{name} has {len(values)} rows, but N is {rows}.")
        return self._joined(parts)

    def encode_any(self, obs: Any) -> tuple[np.ndarray, bool]:
        """One observation or a batch, as (N, size), and whether it was a batch."""
        leaf, values, _ = next(self._parts(obs, "The observation"))
        if values.ndim > len(leaf.shape):
            return self.encode_batch(obs, "The batch of observations"), True
        return self.encode(obs)[None], False

    def values_in(self, obs: Any) -> dict[Place, np.ndarray]:
        """Each part (N, *shape) of one observation or of a batch, which has been checked."""
        found = (values.reshape(-1, *leaf.shape) for leaf, values, _ in self._parts(obs, ""))
        return dict(zip(self.leaves, found, strict=True))

    def decode_batch(self, encoded: np.ndarray) -> Any:
        """The reverse of `encode_batch`."""
        (features, *images), parts = self.layout.split(encoded), {}
        for place, leaf in self.leaves.items():
            if isinstance(leaf, Pixels):
                parts[place] = leaf.decode(images.pop(0))
            else:
                parts[place] = leaf.decode(features[:, : leaf.size])
                features = features[:, leaf.size :]
        return nested(parts)

    def space(self) -> Space:
        """Without the bounds of its numbers."""
        return space_with({place: leaf.space() for place, leaf in self.leaves.items()})

    def describe(self) -> list[Tree]:
        parts = [{"at": list(place), **leaf.describe()} for place, leaf in self.leaves.items()]
        marked = [_SHORT_MASK_KEY] if self.mask_key == _SHORT_MASK_KEY else None
        return [part | {"is_mask": True} if part["at"] == marked else part for part in parts]


def space_in(description: list[Tree]) -> list[Tree]:
    """What a description says of the space itself, without the agent's choices of how to use it.

    Parts are found by their keys, so their order is one of those choices.
    """

    def plain(part: Tree) -> Tree:
        if part["type"] == "Image" and part["high"] == 1:
            return {"at": part["at"], "type": "Box", "shape": part["shape"]}
        return {key: value for key, value in part.items() if key not in ("padded", "is_mask")}

    return sorted(map(plain, description), key=lambda part: repr(part["at"]))


def _may_hold_a_mask(space: Space, actions: Actions | None) -> bool:
    """Whether its key `mask` has a flag for each action, and there is no `action_mask`."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    mask = parts.get(_SHORT_MASK_KEY)
    if mask is None or MASK_KEY in parts or not isinstance(actions, DiscreteActions):
        return False
    flags = isinstance(mask, spaces.MultiBinary) or (
        isinstance(mask, spaces.Box) and not mask.low.any() and (mask.high == 1).all()
    )
    return bool(flags) and mask.shape in ((actions.size,), (sum(actions.sides),))


def observations_for(
    space: Space, actions: Actions | None = None, encoder: str = "auto", obey_mask: Any = None
) -> Observations:
    """An encoder that is chosen by name takes whatever can be an image as one."""
    leaves = {at: leaf_for(part, encoder != "auto") for at, part in parts_of(space).items()}
    fits, key = _may_hold_a_mask(space, actions), ("algo_kwargs", "obey_mask")
    if fits and obey_mask is None:
        raise ConfigError(
            "The observation's key 'mask' has a flag for each action, so it could mark the allowed "
            "actions, or something else. Set algo_kwargs.obey_mask to true or false, or name a "
            "mask of actions 'action_mask'.",
            key,
        )
    if obey_mask and not fits:
        raise ConfigError(
            "algo_kwargs.obey_mask needs a Dict observation whose key 'mask' has a flag for each "
            "action, and which has no key 'action_mask'.",
            key,
        )
    return Observations(leaves, _SHORT_MASK_KEY if obey_mask else MASK_KEY)


def observations_from(description: list[Tree]) -> Observations:
    leaves = {tuple(part["at"]): leaf_from(part) for part in description}
    marked = any(part.get("is_mask") for part in description)
    return Observations(leaves, _SHORT_MASK_KEY if marked else MASK_KEY)
