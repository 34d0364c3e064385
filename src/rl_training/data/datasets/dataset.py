"""Logged steps as arrays, whatever file they came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from gymnasium import Space

from rl_training.envs.observations import Place
from rl_training.errors import ConfigError
from rl_training.machine import require_memory

Parts = dict[Place, np.ndarray]  # of observations, each with a row for each step

_CHUNK_BYTES = 2**22


def refusal(name: str, problem: str) -> ConfigError:
    return ConfigError(f"dataset {name}: {problem}", ("dataset",))


def require_room(name: str, rows: int, size: int) -> None:
    """Replay needs as much again."""
    require_memory(2 * size, f"The dataset {name}, with {rows:,} rows,", "Give a part of it.")


class Chunk(NamedTuple):
    rows: np.ndarray  # each step's index in the file
    obs: Parts
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: Parts
    terminated: np.ndarray
    truncated: np.ndarray


@dataclass
class Dataset:
    name: str
    obs: Parts
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: Parts
    terminated: np.ndarray
    truncated: np.ndarray
    spaces: tuple[Space, Space] | None = None  # if the file says
    columns: dict[tuple[str, Place], list[str]] = field(default_factory=dict)  # a table's names
    # Where `next_obs` is just the next row's `obs`, the rows that are steps.
    steps: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rewards) if self.steps is None else int(np.count_nonzero(self.steps))

    def cell(self, row: int, array: str, place: Place, column: int) -> str:
        """Where a value is, for a message. A table's rows count from 1, and an array's from 0."""
        if names := self.columns.get((array, place)):
            return f"row {row + 1}, column {names[column]!r}"
        return f"row {row}, column {column} of {'.'.join(map(str, (array, *place)))}"

    def chunks(self) -> Iterator[Chunk]:
        """All steps in order. Each chunk ends with an episode, unless that is too long for it."""
        row_bytes = sum(part[:1].nbytes for part in self.obs.values())
        start, size = 0, max(1_024, _CHUNK_BYTES // max(row_bytes, 64))
        while start < len(self.rewards):
            span = slice(start, start + size)
            ends = np.flatnonzero(np.logical_or(self.terminated[span], self.truncated[span]))
            stop = start + ends[-1] + 1 if len(ends) else min(start + size, len(self.rewards))
            rows, start = np.arange(start, stop), stop
            if len(rows := rows if self.steps is None else rows[self.steps[rows]]):
                yield self._chunk(rows)

    def _chunk(self, rows: np.ndarray) -> Chunk:
        obs, following = (
            {at: x[rows] for at, x in one.items()} for one in (self.obs, self.next_obs)
        )
        terminated = self.terminated[rows]
        for place in obs if self.steps is not None else ():  # that row is of another episode
            following[place][terminated] = obs[place][terminated]
        steps = self.actions[rows], self.rewards[rows]
        return Chunk(rows, obs, *steps, following, terminated, self.truncated[rows])
