"""From a table's named columns to steps and episodes."""

import re
from pathlib import Path

import numpy as np

from rl_training.config.dataset import DatasetSettings
from rl_training.data.datasets.cells import Cells, opened, spelled
from rl_training.data.datasets.dataset import Dataset, Parts, refusal, require_room
from rl_training.envs.observations import Place
from rl_training.errors import warn

Columns = dict[Place, list[str]]

_USUAL_NAMES = {
    "obs": r"(obs|observation)s?_?\d*",
    "actions": r"actions?_?\d*",
    "reward": r"rewards?",
    "next_obs": r"next_(obs|observation)s?_?\d*",
    "terminated": r"terminated",
    "truncated": r"truncated",
    "episode": r"episode(_id)?",
}
_REQUIRED = ("obs", "actions", "reward")
_KINDS = {"terminated": "flag", "truncated": "flag", "episode": "label", "time": "time"}
_WANTED = {"flag": "true or false", "time": "a number or an ISO timestamp"}
_LONGEST_INTERVAL = 1.5  # as a multiple of the usual one


def _numbered(name: str) -> int:
    return int("0" + name[len(name.rstrip("0123456789")) :])


def _columns(cells: Cells, settings: DatasetSettings, key: str) -> Columns:
    given = getattr(settings, key)
    if given is None:
        usual = [x for x in cells.columns if re.fullmatch(_USUAL_NAMES.get(key, "$^"), spelled(x))]
        given = sorted(usual, key=_numbered)
        if not given and key in _REQUIRED:
            raise refusal(
                cells.name,
                f"name its columns, as in dataset: {{path: ..., obs: [...], actions: [...], "
                f"reward: ...}}. No column is known as {key}. It has {', '.join(cells.columns)}.",
            )
    parts = {(k,): names for k, names in given.items()} if isinstance(given, dict) else {(): given}
    listed = {at: [names] if isinstance(names, str) else names for at, names in parts.items()}
    return {at: list(map(cells.column, names)) for at, names in listed.items() if names}


class _Table:
    def __init__(self, cells: Cells, settings: DatasetSettings) -> None:
        self._cells = cells
        self.columns = {key: _columns(cells, settings, key) for key in (*_USUAL_NAMES, "time")}
        self._kinds = {
            name: _KINDS.get(key, "number")
            for key, parts in self.columns.items()
            for names in parts.values()
            for name in names
        }
        self.rows = cells.count_rows()
        features = sum(map(len, self.columns["obs"].values()))
        width = 2 * features + len(self.columns["actions"][()]) + 2
        require_room(cells.name, self.rows, 4 * width * self.rows)
        if not self.rows:
            raise refusal(cells.name, "it has no rows.")
        cells.load(self._kinds, settings.decimal)

    def read(self, name: str, needed: np.ndarray | bool = True) -> np.ndarray:
        values, kind = self._cells.values(name), self._kinds[name]
        good = (values == 0) | (values == 1) if kind == "flag" else np.isfinite(values)
        if (bad := ~good & needed).any():
            raise self._cells.bad_cell(
                int(bad.argmax()), name, _WANTED.get(kind, "a finite number")
            )
        return values

    def one(self, key: str, needed: np.ndarray | bool = True) -> np.ndarray | None:
        return self.read(self.columns[key][()][0], needed) if self.columns[key] else None

    def flags(self, key: str, needed: np.ndarray | bool) -> np.ndarray:
        values = self.one(key, needed)
        return np.zeros(self.rows, bool) if values is None else values == 1

    def parts(self, key: str, needed: np.ndarray | bool = True) -> Parts:
        """With one more row at the end, of zeros."""
        parts = {}
        for place, names in self.columns[key].items():
            parts[place] = np.zeros((self.rows + 1, len(names)), np.float32)
            for index, name in enumerate(names):
                parts[place][:-1, index] = self.read(name, needed)
        return parts

    def jumps(self, last: np.ndarray) -> np.ndarray:
        """The rows that are not the `last` of their episodes, but after which time jumps."""
        if (times := self.one("time")) is None or last.all():
            return np.zeros(self.rows, bool)
        intervals = np.diff(times, append=np.nan)
        usual, name = np.median(intervals[~last]), self.columns["time"][()][0]
        if usual <= 0:
            raise refusal(self._cells.name, f"its rows must be in the order of {name!r}.")
        jumps = ~last & ((intervals <= 0) | (intervals > _LONGEST_INTERVAL * usual))
        if jumps.any():
            row = int(jumps.argmax())
            warn(
                f"dataset {self._cells.name}: there is a gap before row {row + 2}, where column "
                f"{name!r} moves by {intervals[row]:g} in place of {usual:g}. Gaps: "
                f"{np.count_nonzero(jumps):,}. Each ends its episode as truncated."
            )
        return jumps


def read_table(path: Path, settings: DatasetSettings) -> Dataset:
    with opened(path, settings.reward or "reward") as cells:
        table = _Table(cells, settings)
        last = np.arange(table.rows) == table.rows - 1
        if (episodes := table.one("episode")) is not None:
            last[:-1] = episodes[1:] != episodes[:-1]
        del episodes
        # Without `next_obs`, an episode's last row may hold nothing but its last observation.
        has_next = bool(table.columns["next_obs"])
        terminated, truncated = (
            table.flags(k, ~last | has_next) for k in ("terminated", "truncated")
        )
        last |= terminated | truncated
        last |= table.jumps(last)
        obs, steps = table.parts("obs"), None if has_next else terminated | ~last
        if steps is None:
            following = {at: part[:-1] for at, part in table.parts("next_obs").items()}
        else:
            following = {at: part[1:] for at, part in obs.items()}
            last[:-1] |= ~steps[1:]
        needed = True if steps is None else steps
        actions, rewards = table.parts("actions", needed)[()][:-1], table.one("reward", needed)
    assert rewards is not None
    names = {(key, at): x for key, parts in table.columns.items() for at, x in parts.items()}
    before = {at: part[:-1] for at, part in obs.items()}
    flags = terminated, last & ~terminated
    return Dataset(str(path), before, actions, rewards, following, *flags, None, names, steps)
