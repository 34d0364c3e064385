"""The keys under `dataset`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rl_training.config.fields import FileName, PositiveCount, Real, Section, by_name


def _listed(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple) else [value]


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _listed(names) for key, names in value.items()}
    return None if value is None else _listed(value)


Names = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)]
Parts = Annotated[Names | dict[str, Names] | None, BeforeValidator(_parts)]
Bounds = Annotated[list[Real], Field(min_length=1), BeforeValidator(_listed)]

TABLE_KEYS = ("obs", "actions", "reward", "next_obs", "terminated", "truncated", "episode", "time")


class DatasetSettings(Section):
    """Logged steps. In a table, a row has an observation, the action taken then, and its reward."""

    prefix = ("dataset",)

    path: FileName
    """A `.npz`, CSV or Parquet file, or a Minari id or folder."""
    obs: Parts = None
    """Columns, or a list for each key of a Dict. By default `obs`, or `obs_0`, `obs_1` and on."""
    actions: Names | None = None
    """Columns, by default named like `action` or `action_0`."""
    reward: str | None = None
    """A column, by default `reward`."""
    next_obs: Parts = None
    """Columns, by default named like `next_obs_0`. Without them, the next row's `obs`."""
    terminated: str | None = None
    """A column that is true where the step ended its episode for good. By default, of this name."""
    truncated: str | None = None
    """The same for an episode that was only cut short."""
    episode: str | None = None
    """A column whose value changes between episodes. By default, of this name."""
    time: str | None = None
    """A column of numbers or ISO timestamps. An episode is cut, with a warning, where it jumps."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the file leaves it in doubt."""
    action_low: Bounds | None = None
    """Without an environment, the actions' lower bounds. By default, the lowest logged ones."""
    action_high: Bounds | None = None
    """Their upper bounds."""
    num_actions: PositiveCount | None = None
    """Without an environment, says that actions are discrete, and numbered from 0."""

    def _check(self) -> None:
        if self.num_actions and (self.action_low or self.action_high):
            raise self.error("num_actions", "is for discrete actions, which have no bounds.")


def dataset_setting(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return DatasetSettings(**by_name(value, DatasetSettings.prefix))
