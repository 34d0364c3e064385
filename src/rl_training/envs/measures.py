"""The user's own measures of episodes, from the `info` and the actions of their steps."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_training.config.constraints import ACTION_TRAVEL
from rl_training.envs.travel import Travel
from rl_training.errors import InputError, warn
from rl_training.spaces.actions import Actions
from rl_training.spaces.values import rewards_of
from rl_training.storage.tree import Tree, read_into

SUCCESS, _SUCCESS_RATE = "is_success", "success_rate"
# A key of `info`: how much the raw reward is above the one that the user's wrappers define.
RAW_GAP = "rl_training.raw_gap"

Measured = dict[str, float]


def means(episodes: Sequence[Measured], prefix: str, mean_return: float) -> dict[str, float]:
    """Where some episodes tell of their success or of a raw return, the others count as 0."""
    found = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode):
        values = [episode[name] for episode in episodes if name in episode]
        if name == RAW_GAP:
            found[f"{prefix}raw_return_mean"] = mean_return + sum(values) / len(episodes)
        else:
            found[prefix + name] = sum(values) / len(episodes if name == _SUCCESS_RATE else values)
    return found


class Measures:
    """Running totals for N episodes. A step whose `info` lacks a key does not count for it."""

    def __init__(self, keys: Mapping[str, str], rows: int, actions: Actions) -> None:
        self._keys, self.rows = keys, rows
        self.travel = Travel(actions, rows) if ACTION_TRAVEL in keys else None
        self._columns = [(_SUCCESS_RATE, SUCCESS, "last"), (RAW_GAP, RAW_GAP, "sum")]
        self._columns += [(key, key, how) for key, how in keys.items() if key != ACTION_TRAVEL]
        self._info_columns = list(enumerate(self._columns))
        if self.travel is not None:
            self._columns.append((ACTION_TRAVEL, ACTION_TRAVEL, keys[ACTION_TRAVEL]))
        self._totals, self._counts = (np.zeros((rows, len(self._columns))) for _ in range(2))
        self.any = bool(keys)  # whether there has been anything to measure
        self.unseen = set(keys)

    def clear(self, rows: Any) -> None:
        if self.any:
            self._totals[rows] = self._counts[rows] = 0
        if self.travel is not None:
            self.travel.begun[rows] = False

    def _add(self, column: int, rows: Any, values: Any, count: int) -> None:
        name, key, how = self._columns[column]
        try:
            numbers = rewards_of(values, count, f"info[{key!r}]").reshape(np.shape(rows))
        except InputError:
            if name == key:
                raise
            return  # nobody asked for `is_success`, so it must not stop a run
        self.any = True
        self.unseen.discard(key)
        self._totals[rows, column] = numbers + (how != "last") * self._totals[rows, column]
        self._counts[rows, column] += 1

    def add_move(self, row: int, action: np.ndarray) -> None:
        assert self.travel is not None
        self._add(-1, row, self.travel.move(row, action), 1)

    def add(self, row: int, info: Mapping[str, Any]) -> None:
        if self.any or SUCCESS in info or RAW_GAP in info:
            for column, (_, key, _) in self._info_columns:
                if (value := info.get(key)) is not None:
                    self._add(column, row, value, 1)

    def add_batch(self, info: Any, chosen: np.ndarray) -> None:
        """The `chosen` rows of a vector environment's `info`."""
        if isinstance(info, list):  # as `DictInfoToList` leaves it
            for row in np.flatnonzero(chosen).tolist():
                self.add(row, info[row].get("final_info", info[row]))
        elif isinstance(info, dict) and (self.any or SUCCESS in info or RAW_GAP in info):
            for column, (_, key, _) in self._info_columns:
                rows = np.flatnonzero(chosen & info.get(f"_{key}", key in info))
                if len(rows):
                    values = np.broadcast_to(info[key], (self.rows, *np.shape(info[key])[1:]))
                    self._add(column, rows, values[rows], len(rows))

    def of(self, row: int) -> Measured:
        if not self.any:
            return {}
        each = zip(self._columns, self._totals[row].tolist(), self._counts[row], strict=True)
        return {
            name: total / int(count) if how == "mean" else total
            for (name, _, how), total, count in each
            if count or (how == "sum" and name != RAW_GAP)
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        moves = {"last": self.travel.last, "begun": self.travel.begun} if self.travel else {}
        return {"totals": self._totals, "counts": self._counts} | moves

    def state(self) -> Tree:
        """For episodes that are not replayed."""
        return self._arrays() | {"any": self.any}

    def restore(self, state: Tree) -> None:
        self.any |= bool(state["any"])
        for name, array in self._arrays().items():
            read_into(array, state[name])

    def warn_of_unseen(self) -> None:
        """Once, after whole episodes. The key may be misspelt."""
        unseen, self.unseen = sorted(self.unseen), set()
        if unseen:
            warn(
                f"info_keys has {reprlib.repr(unseen)}, which no step's info has had so far. "
                "Until one does, a sum is 0, and a mean or a last value is left out."
            )
