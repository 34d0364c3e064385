"""Logged steps as arrays, whatever file they came from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from gymnasium import Space

from rl_training.errors import ConfigError, suggest
from rl_training.machine import require_memory
from rl_training.spaces.nesting import Place

Parts = dict[Place, np.ndarray]  # of observations, each with a row for each step

_CHUNK_BYTES = 2**22


class DatasetError(ConfigError):
    """What is wrong with the dataset that is being read. `read_dataset` adds its name."""


def refusal(name: str, problem: str) -> ConfigError:
    return ConfigError(f"dataset {name}: {problem}", ("dataset",))


def no_info(key: str, lacking: str, choices: Iterable[str]) -> DatasetError:
    problem = f"limits or algo_kwargs.info_fields has {key!r}, but {lacking} of that name"
    return DatasetError(f"{problem}. Add it, or remove the key. {suggest(key, choices)}".strip())


def require_room(name: str, rows: int, size: int, roughly: bool = False) -> None:
    """Replay needs as much again."""
    what = f"The dataset {name}, with {'about ' * roughly}{rows:,} rows,"
    require_memory(2 * size, what, "Give a part of it.")


def counted(number: int | np.integer, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass
class Account:
    """What was taken from a file, and what was not."""

    rows: int | None = None  # in a table
    roles: dict[str, list[str]] = field(default_factory=dict)  # the columns that have each
    unused: list[str] = field(default_factory=list)  # columns or arrays
    left_out: list[str] = field(default_factory=list)  # a phrase for each kind of row
    notes: list[str] = field(default_factory=list)  # a sentence for each choice that was made
    gaps: int = 0
    first_gap: str = ""
    losses: list[str] = field(default_factory=list)  # those of `left_out` that should be steps

    def add_gaps(self, found: np.ndarray, first: str) -> None:
        self.gaps, self.first_gap = self.gaps + int(found.sum()), self.first_gap or first

    def add_loss(self, phrase: str) -> None:
        self.left_out.append(phrase)
        self.losses.append(phrase)


class Chunk(NamedTuple):
    rows: np.ndarray  # each step's index in the dataset's arrays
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
    terminated: np.ndarray  # bool, as is `truncated`
    truncated: np.ndarray
    spaces: tuple[Space, Space] | None = None  # if the file says
    columns: dict[tuple[str, Place], list[str]] = field(default_factory=dict)  # a table's names
    # Where `next_obs` is just the next row's `obs`, the rows that are steps.
    steps: np.ndarray | None = None
    file_rows: np.ndarray | None = None  # where each row is in a table
    account: Account = field(default_factory=Account)
    info: dict[str, np.ndarray] = field(default_factory=dict)  # (rows,) for each of `info_fields`

    def __len__(self) -> int:
        return len(self.rewards) if self.steps is None else int(np.count_nonzero(self.steps))

    def cell(self, row: int, array: str, place: Place, column: int) -> str:
        """Where a value is, for a message. A table's rows count from 1, and an array's from 0."""
        if names := self.columns.get((array, place)):
            row = row if self.file_rows is None else int(self.file_rows[row])
            return f"row {row + 1}, column {names[min(column, len(names) - 1)]!r}"
        return f"row {row}, column {column} of {'.'.join(map(str, (array, *place)))}"

    def cut_at_gaps(self) -> None:
        """Mark as truncated each step whose `next_obs` is not the `obs` of the step after it."""
        if self.steps is not None or self.obs.keys() != self.next_obs.keys():
            return
        going_on = ~(self.terminated | self.truncated)
        gaps, first = np.zeros(len(going_on), bool), ""
        for place, part in self.obs.items() if len(going_on) > 1 else ():
            size = max(1, _CHUNK_BYTES // max(1, part[0].nbytes))
            for start in range(0, len(part) - 1, size):
                after = part[start + 1 : start + 1 + size].reshape(-1, part[0].size)
                span = slice(start, start + len(after))
                if (before := self.next_obs[place][span]).size != after.size:
                    return
                differs = after != before.reshape(after.shape)
                if (here := differs.any(1) & going_on[span]).any() and not first:
                    row = int(here.argmax())
                    first = self.cell(start + row + 1, "obs", place, int(differs[row].argmax()))
                gaps[span] |= here
        if first:
            why = "which is not the last row's next_obs, though no episode ended"
            self.account.add_gaps(gaps, f"before {first}, {why}")
        gaps[-1:] = going_on[-1:]
        self.truncated = self.truncated | gaps

    def chunks(self) -> Iterator[Chunk]:
        """All steps in order. Each chunk ends with an episode, unless that is too long for it."""
        row_bytes = sum(part[:1].nbytes for part in self.obs.values())
        start, size = 0, max(1_024, _CHUNK_BYTES // max(row_bytes, 64))
        while start < len(self.rewards):
            span = slice(start, start + size)
            ends = np.flatnonzero(self.terminated[span] | self.truncated[span])
            stop = start + ends[-1] + 1 if len(ends) else min(start + size, len(self.rewards))
            rows, start = np.arange(start, stop), stop
            if len(rows := rows if self.steps is None else rows[self.steps[rows]]):
                yield self._chunk(rows)

    def _chunk(self, rows: np.ndarray) -> Chunk:
        obs = {place: part[rows] for place, part in self.obs.items()}
        following = {place: part[rows] for place, part in self.next_obs.items()}
        terminated = self.terminated[rows]
        for place in obs if self.steps is not None else ():  # that row is of another episode
            following[place][terminated] = obs[place][terminated]
        steps = self.actions[rows], self.rewards[rows]
        return Chunk(rows, obs, *steps, following, terminated, self.truncated[rows])

    def info_at(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """What `add_transitions` takes as `info`, for a chunk's `rows`."""
        return {key: values[rows] for key, values in self.info.items()}


def steps_among(terminated: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are steps, and those that are truncated, where there is no `next_obs`.

    An episode's `last` row gives only its observation, unless it terminated.
    """
    steps, truncated = terminated | ~last, last.copy()
    truncated[:-1] |= ~steps[1:]
    return steps, truncated & ~terminated
