"""From a table's named columns to steps and episodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets import machines, rewards
from rl_training.datasets.clocks import share
from rl_training.datasets.columns import Columns
from rl_training.datasets.dataset import Account, Dataset, DatasetError, counted, steps_among
from rl_training.datasets.roles import Roles, find_roles
from rl_training.datasets.source import Source
from rl_training.datasets.timeline import Timeline


def _load(columns: Columns, roles: Roles, suspects: list[int], everything: bool) -> None:
    source, reward = columns.source, [] if roles.reward is None else [roles.reward]
    single = [*reward, *roles.flags.values(), *roles.info.values()]  # one number in each row
    features = [*roles.observed, *roles.following, *roles.actions, *single]
    exact = roles.time + roles.other_times + roles.step + roles.index
    labels = roles.episode + roles.quality + suspects
    for column in range(len(source.header)) if everything else ():
        (exact if rewards.is_numeric(columns, column) else labels).append(column)
    for column in single + roles.time + roles.step:
        if (width := columns.width(column) or 1) > 1:
            problem = f"column {source.header[column]!r} has lists of {width} values"
            raise DatasetError(f"{problem}, but needs one. Give each step a row.")
    columns.load(features, exact, labels)
    if len(source.broken) > max(3, columns.rows // 50):
        row, problem = min(source.broken.items())
        raise DatasetError(
            f"row {row + 1} {problem}, and {len(source.broken) - 1:,} more rows do not fit it. "
            "Name every column, and put quotation marks around cells that contain the separator."
        )


def _moved_up(values: np.ndarray, last: np.ndarray, empty: Any) -> np.ndarray:
    """Each row gets the next one's value."""
    moved = np.roll(values, -1, axis=0)
    moved[last] = empty
    return moved


class _Steps:
    """Arrays have a row for each of the timeline's rows."""

    def __init__(self, columns: Columns, roles: Roles, line: Timeline, account: Account) -> None:
        self._columns, self._roles, self._line, self._account = columns, roles, line, account
        self._rows = line.rows
        self._faults: dict[int, np.ndarray] = {}  # for each column, the rows that have no value
        self._no_flag = np.zeros(len(self._rows), bool)
        self.reward_columns: list[int] = []

    def _missing(self, columns: list[int], has_codes: bool = True) -> np.ndarray:
        found = np.zeros(len(self._rows), bool)
        for column in columns:
            if (void := np.isnan(self._columns.readings(column, has_codes))).any():
                self._faults[column] = void.reshape(len(void), -1).any(1)[self._rows]
                found |= self._faults[column]
        return found

    def _flag(self, role: str) -> np.ndarray:
        """A column that is only filled where it is true needs no other values."""
        if (column := self._roles.flags.get(role)) is None:
            return np.zeros(len(self._rows), bool)
        values = self._columns.numbers(column)[self._rows].ravel()
        if (wrong := ~np.isnan(values) & (values != 0) & (values != 1)).any():
            at = int(wrong.argmax())
            where = f"{self._columns.place(self._rows[at], column)} has '{values[at]:g}'"
            advice = "" if column in self._roles.named else " Mend it, or add it to dataset.ignore."
            raise DatasetError(f"{where}, which is not true or false.{advice}")
        is_sparse = not (values == 0).any() or share(np.isnan(values)) > 0.5
        if not is_sparse or self._columns.has_words(column):
            self._no_flag |= self._missing([column])
        return values == (role != "continues")

    def read_ends(self) -> None:
        """`done` is true at both kinds of end. It terminates unless another column says more."""
        flags, line = self._roles.flags, self._line
        self.terminated, truncated = self._flag("terminated"), self._flag("truncated")
        done = self._flag("done") | self._flag("continues")
        if "terminated" not in flags:
            self.terminated = done & ~truncated
        self._flagged = flagged = self.terminated | truncated | done
        begins = np.append(True, line.ends[:-1]) & ~line.ends
        if line.ends.sum() > 1 and flagged.sum() > 1 and begins[flagged].all():
            raise DatasetError(
                f"row {self._rows[flagged.argmax()] + 1} ends an episode that it also begins, and "
                "so does every such row. If its rows are newest first, reverse them."
            )
        line.cut(flagged | np.append(self._flag("first")[1:], False))

    def read_values(self, function: Callable[..., Any] | None) -> None:
        columns, roles = self._columns, self._roles
        if roles.reward is None:
            assert function is not None
            self.rewards, self.reward_columns = rewards.computed(function, columns, self._rows)
            self._missing([x for x in self.reward_columns if columns.has_numbers(x)])
            self.rewards[~(np.abs(self.rewards) < 1e30)] = np.nan
        else:
            self._missing([roles.reward], has_codes=False)  # a crash may well cost 9999
            self.rewards = columns.numbers(roles.reward)[self._rows].ravel()
        self.rewards = self.rewards.astype(np.float32)
        self._missing(info := list(roles.info.values()), has_codes=False)
        self.info = columns.matrix(info, self._rows)[:-1]
        self._missing(roles.actions)
        self.actions = self._columns.matrix(roles.actions, self._rows)[:-1]
        if not roles.next_obs:
            self._align()

    def _align(self) -> None:
        """A loop may log the reset, and then each observation with what led to it."""
        ends = self._line.ends
        first = np.append(True, ends[:-1]) & ~ends
        no_action, no_reward = np.isnan(self.actions).all(1), np.isnan(self.rewards)
        late_actions = no_action[first].all() and share(no_action[~first]) < 0.05
        late_rewards = no_reward[first].all() and share(no_reward[~first]) < 0.05
        late_rewards &= self._roles.reward is not None
        if first.sum() == 1 and late_actions and late_rewards and no_action.sum() == 1:
            raise DatasetError(
                f"row {self._rows[0] + 1} has an observation, but no action or reward. If each row "
                "has the action that led to its observation, move the actions and rewards up by "
                "one row. Otherwise remove that row."
            )
        if first.sum() < 2 or not (late_actions or late_rewards):
            return
        if late_actions:
            self.actions = _moved_up(self.actions, ends, np.nan)
        if late_rewards or self._roles.reward is None:
            self.rewards = _moved_up(self.rewards, ends, np.nan)
            self.info = _moved_up(self.info, ends, np.nan)
        self.terminated = _moved_up(self.terminated, ends, False)
        self._no_flag &= ~first
        moved = " and ".join(["action"] * bool(late_actions) + ["reward"] * bool(late_rewards))
        note = f"No episode's first row has its {moved}, so each row's belongs to the step before"
        self._account.notes.append(note)

    def _resets(self) -> np.ndarray:
        """Gymnasium's vector environments follow each end with a step that only resets."""
        zero, ends = self.rewards == 0, np.flatnonzero(self._flagged[:-1])
        if len(ends) < 3 or zero.sum() < 3:
            return zero & False
        if self._roles.next_obs:  # such a step starts from the very observation that was the last
            obs = self._columns.matrix(self._roles.observed, self._rows[zero])[:-1]
            final = self._columns.matrix(self._roles.following, self._rows[ends])[:-1]
            found, known = zero.copy(), set(map(bytes, final))
            found[zero] = [bytes(row) in known for row in obs]
            is_sure = (final % 1 > 0).any() and 0.9 * len(ends) <= found.sum() <= len(ends)
        else:
            after = np.append(False, self._flagged[:-1]) & ~self._line.ends
            found = after & zero
            is_sure = not (zero & ~after).any() and found.sum() >= 0.9 * after.sum()
        if is_sure:
            phrase = f"{counted(found.sum(), 'row')} in which a vector environment only reset"
            self._account.left_out.append(f"{phrase} (row {self._rows[found.argmax()] + 1})")
        return found & is_sure

    def _poor_quality(self) -> np.ndarray:
        found = np.zeros(len(self._rows), bool)
        for column in self._roles.quality:
            codes, labels = self._columns.labels(column)
            poor = np.array([x.lower().startswith("bad") for x in [*labels, ""]])[codes[self._rows]]
            self._faults[column], found = poor, found | poor
        return found

    def _fault(self, bad: np.ndarray) -> str:
        """The first cell of the column that spoils the most rows."""
        counts = {column: np.count_nonzero(rows & bad) for column, rows in self._faults.items()}
        if not any(counts.values()):
            lacking = "finite reward from the function" if self._roles.reward is None else "step"
            return f"row {self._rows[bad.argmax()] + 1} has no {lacking}"
        column = max(counts, key=counts.__getitem__)
        row = int(self._rows[(self._faults[column] & bad).argmax()])
        if column in self._roles.quality:
            return f"{self._columns.place(row, column)} says that the reading is bad"
        is_flag = column in self._roles.flags.values()
        return self._columns.fault(row, column, "true or false" if is_flag else "a reading")

    def select(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows to keep, and for each whether its episode ends or is cut after it."""
        roles, line = self._roles, self._line
        no_reward, no_info = np.isnan(self.rewards), np.isnan(self.info).any(1)
        incomplete = np.isnan(self.actions).any(1) | no_reward | no_info | self._no_flag
        bad, last = self._missing(roles.observed) | self._poor_quality(), line.ends | line.gaps
        if roles.next_obs:
            bad |= incomplete | (self._missing(roles.following) & ~self.terminated)
            closing = bad & False
        else:
            # A row with nothing but an observation closes its episode.
            closing = np.isnan(self.actions).all(1) & (last if roles.reward is None else no_reward)
            late = np.flatnonzero((closing & self.terminated & ~bad)[1:] & ~last[:-1])
            self.terminated[late], last[late] = True, True
            self.terminated &= ~closing
            bad |= incomplete & (self.terminated | ~(last | closing))
        if bad.any():
            if 2 * bad.sum() > len(bad):
                problem = f"{self._fault(bad)}, and {bad.sum():,} of {len(bad):,} rows lack a value"
                advice = "Give that column a number in every row, or leave it out"
                raise DatasetError(f"{problem}. {advice}.")
            phrase = f"{counted(bad.sum(), 'row')} with a bad reading ({self._fault(bad)})"
            self._account.add_loss(phrase)
        cuts = (closing & ~bad | np.append(bad[1:], False) & ~bad) & ~last
        if cuts.any():
            first = f"after row {self._rows[cuts.argmax()] + 1}, because a value is missing"
            self._account.add_gaps(cuts, first)
        return ~(bad | self._resets()), last | cuts


def _feature_names(columns: Columns, part: list[int]) -> list[str]:
    names = []
    for column in part:
        name, width = columns.source.header[column], columns.width(column)
        names += [name] if width in (None, 1) else [f"{name}[{i}]" for i in range(width or 0)]
    return names


def _complete(account: Account, source: Source, roles: Roles, reward_columns: list[int]) -> None:
    by_role = roles.by_role()
    if roles.reward is None:
        by_role["reward function"] = reward_columns
    account.roles = {role: [source.header[x] for x in found] for role, found in by_role.items()}
    used = {column for found in by_role.values() for column in found}
    account.unused = [x for column, x in enumerate(source.header) if x and column not in used]
    if source.remarks:
        row, what = min(source.remarks.items())
        phrase = f"{counted(len(source.remarks), 'row')} without data (row {row + 1} is {what})"
        account.left_out.append(phrase)
    if source.broken:
        row, problem = min(source.broken.items())
        account.add_loss(f"{counted(len(source.broken), 'broken row')} (row {row + 1} {problem})")
    if "done" in roles.flags and not roles.flags.keys() & {"terminated", "truncated"}:
        name = source.header[roles.flags["done"]]
        advice = "If it marks a time limit, set dataset.truncated to it"
        account.notes.append(f"{name!r} ends episodes for good. {advice}")
    account.notes[:0] = source.notes


def _require_most(dataset: Dataset, rows: int) -> None:
    account = dataset.account
    if rows >= 10 and len(dataset) < 0.4 * rows:
        roles = "episode", "step", "truncated", "done", "first"
        ends = [name for role in roles for name in account.roles.get(role, [])]
        causes = [*account.losses, f"{counted(account.gaps, 'gap')} (one is {account.first_gap})"]
        cause = f"It has {', and '.join(causes if account.gaps else causes[:-1])}"
        if not account.gaps and not account.losses:
            cause = f"Nearly every row ends an episode, according to {', '.join(map(repr, ends))}"
        raise DatasetError(
            f"only {len(dataset):,} of its {rows:,} rows are steps, as a step needs the row "
            f"after it too. {cause}. Mend those columns, or add them to dataset.ignore."
        )


def read_table(source: Source, settings: DatasetSettings, info_fields: Sequence[str]) -> Dataset:
    if not source.sample:
        raise DatasetError("it has no rows.")
    function = rewards.reward_function(source, settings)
    roles = find_roles(source, settings, function is None, info_fields)
    columns = Columns(source, settings)
    suspects = [] if roles.next_obs else machines.suspects(columns, roles.free)
    _load(columns, roles, suspects, everything=function is not None)
    line = Timeline(columns, roles, account := Account(columns.rows), suspects)
    if not len(line.rows):
        raise DatasetError("it has no rows of data.")
    found = _Steps(columns, roles, line, account)
    found.read_ends()
    found.read_values(function)
    kept, last = found.select()
    rows, terminated, last = line.rows[kept], found.terminated[kept], last[kept]
    actions, reward = found.actions[kept], found.rewards[kept]
    info = dict(zip(roles.info, found.info[kept].T, strict=True))
    _complete(account, source, roles, found.reward_columns)
    names = {("obs", at): _feature_names(columns, x) for at, x in roles.obs.items()}
    names |= {("next_obs", at): _feature_names(columns, x) for at, x in roles.next_obs.items()}
    names["actions", ()] = _feature_names(columns, roles.actions)
    total = len(line.rows)
    del found, line
    columns.keep_only(roles.observed + roles.following)
    padded = {place: columns.matrix(part, rows) for place, part in roles.obs.items()}
    obs = {place: part[:-1] for place, part in padded.items()}
    if roles.next_obs:
        following = {at: columns.matrix(part, rows)[:-1] for at, part in roles.next_obs.items()}
        steps, truncated = None, last & ~terminated
        for place, part in following.items():
            if place in obs and part.shape == obs[place].shape:
                np.copyto(part, obs[place], where=np.isnan(part))  # after the end of an episode
    else:
        following = {place: part[1:] for place, part in padded.items()}
        steps, truncated = steps_among(terminated, last)
    arrays = obs, actions, reward, following, terminated, truncated
    dataset = Dataset(source.name, *arrays, None, names, steps, rows, account, info)
    _require_most(dataset, total)
    return dataset
