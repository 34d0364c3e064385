"""What a config's wrappers do to readings, in torch, so that `predict` and an export share it.

Each stage maps the parts of N observations, (N, *shape) each, to other parts. A stage that
remembers has `size` columns of the history, which is all zeros when an episode starts.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_training.envs.statistics import Statistics
from rl_training.spaces.nesting import Place
from rl_training.storage.tree import Tree, count

Parts = dict[Place, Tensor]


def one_hot(values: Tensor, counts: Any, starts: Any) -> Tensor:
    """(N, *shape) to a one-hot vector for each entry, end to end."""
    counts, starts = np.ravel(counts), np.broadcast_to(starts, np.shape(counts)).ravel()
    entries = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
    choices = np.concatenate([a + np.arange(n) for a, n in zip(starts, counts, strict=True)])
    return values.reshape(-1, len(counts))[:, entries] == torch.from_numpy(choices).to(values)


class Stage:
    size = 0

    def __init__(self, description: Tree) -> None:
        self._own = description
        self._leaves = {tuple(leaf["at"]): leaf for leaf in description.get("parts", ())}
        self._sizes = [math.prod(map(count, leaf["shape"])) for leaf in self._leaves.values()]

    def __call__(self, parts: Parts, state: Tensor, statistics: Statistics) -> tuple[Parts, Tensor]:
        return self.apply(parts, statistics), state

    def apply(self, parts: Parts, statistics: Statistics) -> Parts:
        raise NotImplementedError

    def decides(self, state: Tensor) -> Tensor | None:
        """The rows (N, 1) whose readings go on to the next stage, unless all do."""
        return None

    def _row(self, parts: Parts) -> Tensor:
        sizes = zip(self._leaves, self._sizes, strict=True)
        return torch.cat([parts[place].reshape(-1, size) for place, size in sizes], dim=1)

    def _unpacked(self, rows: Tensor) -> Parts:
        """The reverse of `_row`, for rows with any leading dimensions."""
        pieces = zip(self._leaves.items(), rows.split(self._sizes, dim=-1), strict=True)
        return {at: x.reshape(-1, *rows.shape[1:-1], *leaf["shape"]) for (at, leaf), x in pieces}

    def _padding(self, like: Tensor) -> Tensor:
        values = [np.broadcast_to(x["value"], x["shape"]).ravel() for x in self._leaves.values()]
        return torch.from_numpy(np.concatenate(values)).to(like)


class Select(Stage):
    def apply(self, parts: Parts, statistics: Statistics) -> Parts:
        keys = self._own["keys"]
        return {(to, *at[1:]): x for to, key in keys for at, x in parts.items() if at[0] == key}


class Flatten(Stage):
    def apply(self, parts: Parts, statistics: Statistics) -> Parts:
        pieces = [
            one_hot(parts[at], leaf["n"], leaf["start"]).to(parts[at])
            if leaf["type"] == "Discrete"
            else parts[at].reshape(-1, size)
            for (at, leaf), size in zip(self._leaves.items(), self._sizes, strict=True)
        ]
        return {(): torch.cat(pieces, dim=1)}


class Affine(Stage):
    def apply(self, parts: Parts, statistics: Statistics) -> Parts:
        values = parts[()]
        gain, offset = (torch.tensor(self._own[x], dtype=values.dtype) for x in ("gain", "offset"))
        return {(): gain * values + offset}


class Standardize(Stage):
    def moments(self, statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = (statistics[f"{self._own['name']}.obs_rms.{x}"] for x in ("mean", "var"))
        return np.array(mean), np.array(np.sqrt(variance + self._own["epsilon"]))

    def apply(self, parts: Parts, statistics: Statistics) -> Parts:
        mean, deviation = map(torch.from_numpy, self.moments(statistics))
        return {(): ((parts[()] - mean) / deviation).to(parts[()])}


class Time(Stage):
    """Its state is the number of steps so far."""

    size = 1

    def __call__(self, parts: Parts, state: Tensor, statistics: Statistics) -> tuple[Parts, Tensor]:
        kept = {("obs",): parts[()]} if self._own["nested"] else parts
        return kept | {(self._own["at"],): state / self._own["limit"]}, state + 1


class _Queue(Stage):
    """Its state is a flag for an episode that has begun, and the last `length` readings."""

    def __init__(self, description: Tree, length: int) -> None:
        super().__init__(description)
        self._length, self._width = length, sum(self._sizes)
        self.size = 1 + length * self._width

    def _pushed(self, parts: Parts, state: Tensor) -> tuple[Tensor, Tensor]:
        """The kept readings and the new one, (N, length + 1, width), and the next state."""
        newest, begun = self._row(parts)[:, None], state[:, :1]
        if not self._length:
            return newest, state
        padded = all("value" in leaf for leaf in self._leaves.values())
        kept = state[:, 1:].reshape(-1, self._length, self._width)
        kept = torch.where(begun[:, None] > 0, kept, self._padding(newest) if padded else newest)
        rows = torch.cat([kept, newest], dim=1)
        return rows, torch.cat([torch.ones_like(begun), rows[:, 1:].flatten(1)], dim=1)


class Stack(_Queue):
    def __init__(self, description: Tree) -> None:
        super().__init__(description, count(description["size"] - 1))

    def __call__(self, parts: Parts, state: Tensor, statistics: Statistics) -> tuple[Parts, Tensor]:
        rows, state = self._pushed(parts, state)
        return self._unpacked(rows), state


class Delay(_Queue):
    def __init__(self, description: Tree) -> None:
        super().__init__(description, count(description["steps"]))

    def __call__(self, parts: Parts, state: Tensor, statistics: Statistics) -> tuple[Parts, Tensor]:
        rows, state = self._pushed(parts, state)
        return self._unpacked(rows[:, 0]), state


class Skip(_Queue):
    """Its state begins with the number of steps since the last decision."""

    def __init__(self, description: Tree) -> None:
        super().__init__(description, 1)
        self.size += 1

    def decides(self, state: Tensor) -> Tensor:
        return state[:, :1] == 0

    def __call__(self, parts: Parts, state: Tensor, statistics: Statistics) -> tuple[Parts, Tensor]:
        rows, queue = self._pushed(parts, state[:, 1:])
        since = state[:, :1] + 1
        since = torch.where(since < self._own["steps"], since, 0)
        return self._unpacked(rows.amax(1)), torch.cat([since, queue], dim=1)


_KINDS: dict[str, type[Stage]] = {
    kind.__name__.lower(): kind
    for kind in (Select, Flatten, Affine, Standardize, Time, Stack, Delay, Skip)
}


class Stages:
    """All of a `Wrapping`'s, in turn."""

    def __init__(self, descriptions: list[Tree]) -> None:
        self.each = [_KINDS[description["kind"]](description) for description in descriptions]
        self.size = sum(stage.size for stage in self.each)
        self.skips = any(isinstance(stage, Skip) for stage in self.each)

    def __call__(
        self, parts: Parts, history: Tensor, statistics: Statistics
    ) -> tuple[Parts, Tensor, Tensor | None]:
        """The agent's observation, the next history, and the rows that decide, unless all do."""
        deciding, states, start = None, [history[:, :0]], 0
        for stage in self.each:
            state, start = history[:, start : start + stage.size], start + stage.size
            parts, following = stage(parts, state, statistics)
            if stage.size:
                states.append(following if deciding is None else following.where(deciding, state))
            if (rows := stage.decides(state)) is not None:
                deciding = rows if deciding is None else deciding & rows
        return parts, torch.cat(states[1:] or states, dim=1), deciding
