"""The keys under `dataset`."""

import codecs
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from rl_training.config.fields import FileName, PositiveCount, Real, Section, by_name


class Described(str):
    """A table or a function, which compares, prints and is saved as a few words about it."""

    value: Any = None  # a description that was read back has none

    @classmethod
    def of(cls, value: Any, words: str) -> "Described":
        described = cls(words)
        described.value = value
        return described

    def __deepcopy__(self, memo: dict[int, Any]) -> "Described":
        return self


def _is_table(value: Any) -> bool:
    is_column = len(getattr(value, "shape", ())) == 1
    return not is_column and (hasattr(value, "__arrow_c_stream__") or hasattr(value, "columns"))


def _table(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "collect"):
        raise ValueError("is a query, not a table. Call its collect() first")
    if not _is_table(value) and not isinstance(value, Mapping):
        raise ValueError("is not a pandas, Polars or Arrow table, or a dict of columns")
    kind, shape = type(value), getattr(value, "shape", None)
    size = f" of {shape[0]:,} rows and {shape[-1]:,} columns" if shape else ""
    return Described.of(value, f"<{kind.__module__.partition('.')[0]} {kind.__name__}{size}>")


def _reward(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if not callable(value):
        raise ValueError("is not a column's name, a function or module:function")
    return Described.of(value, f"<function {getattr(value, '__name__', type(value).__name__)}>")


def _encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError("is not an encoding. Write one like cp1250 or shift_jis") from None
    return name


def _listed(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple) else [value]


def _names(value: Any) -> Any:
    """A DataFrame's columns, and a historian's tags, may be named by numbers."""
    return [str(name) if type(name) is int else name for name in _listed(value)]


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _names(names) for key, names in value.items()}
    return None if value is None else _names(value)


_AS_TEXT = PlainSerializer(lambda value: value and str(value), return_type=str | None)

Names = Annotated[list[str], Field(min_length=1), BeforeValidator(_names)]
Parts = Annotated[Names | dict[str, Names] | None, BeforeValidator(_parts)]
Bounds = Annotated[list[Real], Field(min_length=1), BeforeValidator(_listed)]

_STEP_KEYS = ("obs", "actions", "reward", "next_obs", "terminated", "truncated")
ROLE_KEYS = (*_STEP_KEYS, "episode", "time", "step")
TABLE_KEYS = (*ROLE_KEYS, "ignore", "decimal", "day_first", "encoding", "sheet")


class DatasetSettings(Section):
    """Logged steps. In a table, a row has an observation, the action taken then, and its reward."""

    prefix = ("dataset",)

    path: FileName | None = None
    """A CSV, `.xlsx`, Parquet or `.npz` file, or a Minari id or folder."""
    table: Annotated[Any, PlainValidator(_table), _AS_TEXT] = None
    """From Python, a pandas, Polars or Arrow table in place of `path`."""
    obs: Parts = None
    """Observation columns, or a list for each Dict key. By default `obs`, or `obs_0` and on."""
    actions: Names | None = None
    """Action columns. By default, those named like `action` or `action_0`."""
    reward: Annotated[Any, PlainValidator(_reward), _AS_TEXT] = None
    """The reward column (by default `reward`), a function of the columns, or `module:name`."""
    next_obs: Parts = None
    """Next-observation columns, such as `next_obs_0`. Without them, the next row is used."""
    terminated: str | None = None
    """A column that is true where the episode terminated."""
    truncated: str | None = None
    """A column that is true where the episode was truncated, as by a time limit."""
    episode: str | Names | None = None
    """One or more columns that say which episode or machine a row belongs to."""
    time: str | Names | None = None
    """A column of timestamps or numbers, or a column of dates and one of times of day."""
    step: str | None = None
    """A column that counts steps. An episode begins where it starts again."""
    ignore: Names | None = None
    """Columns to leave out, whatever their names and values suggest."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which it is ambiguous."""
    day_first: bool | None = None
    """Whether 01/02/2026 is in February. By default, the other dates decide."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """A CSV's encoding, if it is neither Unicode nor Windows-1252."""
    sheet: str | None = None
    """The sheet of a workbook to read. By default, the one that has the named columns."""
    action_low: Bounds | None = None
    """Without an environment, the actions' lower bounds. By default, the lowest logged ones."""
    action_high: Bounds | None = None
    """Without an environment, the actions' upper bounds. By default, the highest logged ones."""
    num_actions: PositiveCount | None = None
    """Without an environment, the number of discrete actions, which count from 0."""

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Raise if one of these keys is set."""
        for key in keys:
            if getattr(self, key) is not None:
                raise self.error(key, f"would be ignored, because {reason}. Remove it.")

    def _check(self) -> None:
        if self.path is None and self.table is None:
            raise self.error("path", "is required, unless Python gives dataset.table.")
        if self.path is not None and self.table is not None:
            raise self.error("table", "takes the place of dataset.path. Give one of them.")
        if isinstance(self.time, list) and len(self.time) > 2:
            raise self.error("time", "takes one column, or one of dates and one of times of day.")
        if self.num_actions and (self.action_low or self.action_high):
            raise self.error("num_actions", "is for discrete actions, which have no bounds.")


def dataset_setting(value: Any) -> Any:
    if _is_table(value):
        return DatasetSettings(table=value)
    if not isinstance(value, Mapping):
        return value
    return DatasetSettings(**by_name(value, DatasetSettings.prefix))


def from_checkpoint(dataset: str | DatasetSettings | None) -> str | DatasetSettings | None:
    """The same settings, except that a module which `reward` names will never be imported."""
    if isinstance(dataset, DatasetSettings) and dataset.reward is not None:
        return dataset.replace(reward=Described(dataset.reward))
    return dataset
