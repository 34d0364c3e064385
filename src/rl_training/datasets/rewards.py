"""A reward that a user's function computes from a table's columns."""

import importlib
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rl_training.config.dataset import DatasetSettings, Described
from rl_training.datasets.columns import Columns
from rl_training.datasets.dataset import DatasetError
from rl_training.datasets.numerals import holds_numbers
from rl_training.datasets.roles import Header
from rl_training.datasets.source import Source
from rl_training.envs.faults import located
from rl_training.errors import ConfigError

_IMPORTED = re.compile(r"([^\W\d][\w.]*):([^\W\d][\w.]*)")


def reward_function(source: Source, settings: DatasetSettings) -> Callable[..., Any] | None:
    """None if the reward is a column. A column's name wins, because tags have colons too."""
    reward = settings.reward
    if callable(function := getattr(reward, "value", None)):
        return function
    if reward is None or Header(source).alike(reward):
        return None
    if reward.startswith("<function "):
        raise settings.error("reward", f"was {reward}, which is not saved. Pass it again.")
    if not (names := _IMPORTED.fullmatch(reward)):
        return None
    if isinstance(reward, Described):
        problem = "and modules that a checkpoint names are never imported. Pass the dataset again"
        raise settings.error("reward", f"is {reward}, {problem}.")
    try:
        function = operator.attrgetter(names[2])(importlib.import_module(names[1]))
    except Exception as error:
        problem = f"is {reward!r}, which is no column, and cannot be imported as module:function"
        raise settings.error("reward", f"{problem}. {located(error)}") from error
    if not callable(function):
        raise settings.error("reward", f"names {reward}, which is not a function.")
    return function


def is_numeric(columns: Columns, column: int) -> bool:
    return columns.is_stamp(column) or holds_numbers(columns.source.sample[column])


class Table(Mapping[str, np.ndarray]):
    """What the function is given: each column as a NumPy array, in time order."""

    def __init__(self, columns: Columns, rows: np.ndarray) -> None:
        self._columns, self._rows, self._header = columns, rows, Header(columns.source)
        self._used: dict[int, None] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        columns = self._columns
        self._used[column := self._header.find(str(name))] = None
        if columns.is_stamp(column):
            return columns.exact(column)[self._rows]
        if is_numeric(columns, column):
            return columns.readings(column)[self._rows].astype(float)
        codes, labels = columns.labels(column)
        return np.array([*labels, ""])[codes[self._rows]]

    def __getattr__(self, name: str) -> np.ndarray:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return bool(self._header.alike(str(name)))

    def __iter__(self) -> Iterator[str]:
        return filter(None, self._header.names)

    def __len__(self) -> int:
        return sum(map(bool, self._header.names))


def computed(
    function: Callable[..., Any], columns: Columns, rows: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """The rewards of `rows`, and the columns that they came from."""
    table = Table(columns, rows)
    try:
        with np.errstate(all="ignore"):
            rewards = np.array(function(table), float)
    except ConfigError:
        raise
    except Exception as error:
        advice = "It is given each column as a NumPy array, and returns a number for each row"
        raise DatasetError(f"the reward function failed. {located(error)}. {advice}.") from error
    used = list(table._used)  # noqa: SLF001 (every public name is a column's)
    if rewards.shape not in ((len(rows),), (len(rows), 1)):
        problem = f"the reward function gave the shape {rewards.shape}"
        raise DatasetError(f"{problem}. It must give a number for each of the {len(rows):,} rows.")
    rewards = rewards.ravel()
    # A comparison with a missing reading is false, and would pass for a true reward.
    for column in filter(lambda x: is_numeric(columns, x), used):
        rewards[np.isnan(columns.exact(column)[rows]).reshape(len(rows), -1).any(1)] = np.nan
    return rewards, used
