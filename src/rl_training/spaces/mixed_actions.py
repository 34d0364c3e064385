"""Actions of several parts: Dict, Tuple, MultiBinary and MultiDiscrete spaces, with any Boxes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_training.errors import ConfigError, InputError
from rl_training.spaces import values
from rl_training.spaces.leaves import space_of_choices
from rl_training.spaces.nesting import Place, entry_names, nested, part_at, parts_of, space_with
from rl_training.spaces.plain_actions import MAX_COMBINATIONS, BoxActions, DiscreteActions
from rl_training.storage.tree import Tree, count


class Choices:
    """A part whose every entry takes one of `counts` whole numbers, from `starts` on."""

    def __init__(self, counts: Any, starts: Any, is_binary: bool = False) -> None:
        self.counts, self.is_binary = np.array(counts, np.int64), is_binary
        self.starts = np.broadcast_to(np.array(starts, np.int64), self.counts.shape)
        if (
            not self.counts.size
            or not 1 <= self.counts.min() <= self.counts.max() <= MAX_COMBINATIONS
        ):
            problem = f"Each entry of an action needs 1 to {MAX_COMBINATIONS:,} choices"
            raise ConfigError(f"{problem}, not {self.counts.tolist()}.")

    def space(self) -> Space:
        if self.is_binary:
            return spaces.MultiBinary(
                self.counts.shape if self.counts.ndim > 1 else self.counts.size
            )
        return space_of_choices(self.counts, self.starts)

    def describe(self) -> Tree:
        if self.is_binary:
            return {"type": "MultiBinary", "shape": list(self.counts.shape)}
        return {"type": "Discrete", "n": self.counts.tolist(), "start": self.starts.tolist()}


def _part_for(space: Space) -> BoxActions | Choices:
    if isinstance(space, spaces.Box):
        return BoxActions(space.low, space.high, space.dtype)
    if isinstance(space, spaces.Discrete):
        return Choices(space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return Choices(space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return Choices(np.full(space.shape, 2), 0, is_binary=True)
    raise ConfigError(
        f"{type(space).__name__} actions are not supported. Use Box, Discrete, MultiDiscrete or "
        "MultiBinary, alone or inside Tuple and Dict."
    )


def part_from(description: Tree) -> BoxActions | Choices:
    if description["type"] == "Discrete":
        return Choices(description["n"], description["start"])
    if description["type"] == "MultiBinary":
        return Choices(np.full([count(n, 2**16) for n in description["shape"]], 2), 0, True)
    if (dtype := np.dtype(description["dtype"])).kind not in "biuf":
        raise ValueError(f"{dtype} is not a type of action")
    return BoxActions(np.array(description["low"]), np.array(description["high"]), dtype)


class Part(NamedTuple):
    place: Place
    kind: BoxActions | Choices
    shape: tuple[int, ...]
    dtype: np.dtype
    entries: slice


class ActionParts:
    """Any action as `size` numbers in the environment's units: the entries of its parts in turn."""

    def __init__(self, kinds: dict[Place, BoxActions | Choices]) -> None:
        self.parts: list[Part] = []
        self.size = 0
        for place, kind in kinds.items():
            space, start = kind.space(), self.size
            self.size += math.prod(shape := space.shape or ())
            self.parts.append(
                Part(place, kind, shape, np.dtype(space.dtype), slice(start, self.size))
            )
        if not self.size:
            raise ConfigError("The action space is empty, so there is nothing to choose.")

    @classmethod
    def of(cls, space: Space) -> "ActionParts":
        return cls({place: _part_for(part) for place, part in parts_of(space).items()})

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)

    def choices(self) -> list[Choices]:
        return [part.kind for part in self if isinstance(part.kind, Choices)]

    def combinations(self) -> float:
        if len(choices := self.choices()) < len(self.parts):
            return math.inf
        return math.prod(n for part in choices for n in part.counts.ravel().tolist())

    def names(self) -> list[str]:
        return [x for p in self for x in entry_names(p.place, math.prod(p.shape), "action")]

    def nest(self, entries: np.ndarray) -> Any:
        """From `(size,)` one action, and from `(N, size)` a batch, as Gymnasium has them."""
        parts = {}
        for place, kind, shape, dtype, own in self:
            array = entries[..., own].astype(dtype).reshape((*entries.shape[:-1], *shape))
            parts[place] = array[()] if isinstance(kind, Choices) else array  # a Discrete's scalar
        return nested(parts)

    def flatten(self, actions: Any, rows: int, what: str) -> np.ndarray:
        """`(rows, size)`, from a batch, a list of actions, or a table that has this form."""
        if self.parts[0].place and isinstance(actions, np.ndarray) and actions.dtype != object:
            return values.require_shape(actions, (rows, self.size), what).astype(float)
        is_list, columns = isinstance(actions, list | np.ndarray) and self.parts[0].place, []
        for place, _, shape, _, entries in self:
            if is_list and len(actions):
                found = [part_at(action, place, what) for action in actions]
                given, name = [value for value, _ in found], found[0][1]
            else:
                given, name = part_at(actions, place, what)
            array = values.require_finite(values.as_numbers(given, name), name)
            size = entries.stop - entries.start
            if array.shape not in ((rows, size), (rows,) if size == 1 else None):
                values.require_shape(array, (rows, *shape), name)
            columns.append(array.reshape(rows, -1))
        return np.hstack(columns, dtype=float)

    def space(self) -> Space:
        return space_with({part.place: part.kind.space() for part in self})

    def describe(self) -> list[Tree]:
        return [{"at": list(part.place), **part.kind.describe()} for part in self]


class CombinedActions(DiscreteActions):
    """For a discrete learner: each combination of the parts' choices is one action."""

    def __init__(self, parts: ActionParts) -> None:
        self.parts, choices = parts, parts.choices()
        counts, starts = [x.counts.ravel() for x in choices], [x.starts.ravel() for x in choices]
        super().__init__(np.concatenate(counts), np.concatenate(starts))

    def decode(self, action: Any) -> Any:
        return self.parts.nest(super().decode(action))

    def decode_batch(self, actions: np.ndarray) -> Any:
        return self.parts.nest(super().decode_batch(actions))

    def encode_batch(self, actions: Any, rows: int, what: str) -> np.ndarray:
        return super().encode_batch(self.parts.flatten(actions, rows, what), rows, what)

    def space(self) -> Space:
        return self.parts.space()

    def describe(self) -> Tree:
        return {"type": "Combined", "parts": self.parts.describe()}


class Choice(NamedTuple):
    """One entry that is chosen, and the learner's columns that choose it."""

    entry: int
    columns: slice
    options: int
    start: int


class MixedActions:
    """For a continuous learner, whose cost then grows with the number of parts.

    A Box's entry has one column. So has a switch, which is on above 0. An entry with more choices
    has a column for each, and the highest wins, so they need no order.
    """

    continuous = True

    def __init__(self, parts: ActionParts) -> None:
        self.parts, self.width = parts, 0
        self.boxes: list[tuple[Part, BoxActions, slice]] = []
        self.choices: list[Choice] = []
        for part in parts:
            if isinstance(kind := part.kind, BoxActions):
                self.boxes.append((part, kind, self._columns(kind.size)))
                continue
            sides = kind.counts.ravel().tolist(), kind.starts.ravel().tolist()
            for entry, n, start in zip(itertools.count(part.entries.start), *sides):
                self.choices.append(Choice(entry, self._columns(n if n > 2 else 1), n, start))
        self.size, self.has_choices = self.width, bool(self.choices)
        self._selectors = [choice for choice in self.choices if choice.options > 2]
        switches = [(x.entry, x.columns.start, *x[2:]) for x in self.choices if x.options <= 2]
        self._switches = np.array(switches, np.int64).reshape(-1, 4).T  # as the fields of `Choice`

    def _columns(self, width: int) -> slice:
        self.width += width
        return slice(self.width - width, self.width)

    def rows_of(self, actions: np.ndarray) -> list[Any]:
        return list(actions)

    def _entries(self, actions: np.ndarray) -> np.ndarray:
        entries = np.zeros((len(actions), self.parts.size))
        for part, box, columns in self.boxes:
            entries[:, part.entries] = box.decode_batch(actions[:, columns]).reshape(-1, box.size)
        places, signs, options, starts = self._switches
        entries[:, places] = starts + (actions[:, signs] > 0) * (options - 1)
        for choice in self._selectors:
            entries[:, choice.entry] = choice.start + actions[:, choice.columns].argmax(1)
        return entries

    def decode(self, action: Any) -> Any:
        return self.parts.nest(self._entries(np.asarray(action)[None])[0])

    def decode_batch(self, actions: np.ndarray) -> Any:
        return self.parts.nest(self._entries(actions))

    def encode_batch(self, actions: Any, rows: int, what: str) -> np.ndarray:
        entries = self.parts.flatten(actions, rows, what)
        encoded = np.full((rows, self.width), -1, np.float32)
        for part, box, columns in self.boxes:
            given = entries[:, part.entries].reshape(rows, *part.shape)
            encoded[:, columns] = box.encode_batch(given, rows, what)
        for entry, columns, n, start in self.choices:
            chosen = values.indices_of(entries[:, entry], start, n, what)
            if n > 2:
                encoded[np.arange(rows), columns.start + chosen] = 1
            else:
                encoded[:, columns.start] = 2 * chosen - 1
        return encoded

    def allowed(self, mask: Any, ended: Any) -> np.ndarray:
        raise InputError(
            "action_mask needs an algorithm for discrete actions, such as c51. That takes actions "
            f"with no Box and at most {MAX_COMBINATIONS:,} combinations."
        )

    allowed_batch = allowed

    def require_valid(self, actions: np.ndarray) -> None:
        values.require_finite(actions, "A stored action")

    def space(self) -> Space:
        return self.parts.space()

    def describe(self) -> Tree:
        return {"type": "Mixed", "parts": self.parts.describe()}
