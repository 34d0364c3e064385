"""What each column of a table is for: by the settings, or else by its name and first rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_training.config.dataset import ROLE_KEYS, DatasetSettings
from rl_training.datasets.clocks import CLOCK_UNITS
from rl_training.datasets.dataset import DatasetError, no_info
from rl_training.datasets.names import bare, has_role, listed, spelled, usual
from rl_training.datasets.numerals import SWITCHES, holds_numbers
from rl_training.datasets.source import Source, as_text, is_text, share_matching
from rl_training.datasets.stamps import has_dates, has_times_of_day
from rl_training.errors import suggest
from rl_training.spaces.nesting import Place

ColumnParts = dict[Place, list[int]]

FLAGS = ("terminated", "truncated", "done", "continues", "first")
_FLAG = rf"^(\w+\()?([01]([.,]0*)?(e[-+]0+)?|{'|'.join(SWITCHES)})\)?$"
_SURE_FLAGS = ("terminated", "truncated", "done", "dones", "terminals", "timeouts")
_SPELLINGS: tuple[Callable[[str], str], ...] = (str, spelled, bare)
_MOST_LISTED = 40  # columns in a message


@dataclass
class Roles:
    """Columns go by their place in the header."""

    obs: ColumnParts
    actions: list[int]
    reward: int | None  # without one, a function gives it
    next_obs: ColumnParts = field(default_factory=dict)
    flags: dict[str, int] = field(default_factory=dict)
    episode: list[int] = field(default_factory=list)
    time: list[int] = field(default_factory=list)  # one, or a date and a time of day
    calendar: list[str] = field(default_factory=list)  # the unit of each, if `time` has many parts
    other_times: list[int] = field(default_factory=list)  # where each tag has its own
    step: list[int] = field(default_factory=list)
    index: list[int] = field(default_factory=list)  # a counter that shows no order
    quality: list[int] = field(default_factory=list)
    info: dict[str, int] = field(default_factory=dict)  # for each of `info_fields`
    named: set[int] = field(default_factory=set)  # by the settings
    free: list[int] = field(default_factory=list)  # with no role, and not ignored

    @property
    def observed(self) -> list[int]:
        return [column for part in self.obs.values() for column in part]

    @property
    def following(self) -> list[int]:
        return [column for part in self.next_obs.values() for column in part]

    def by_role(self) -> dict[str, list[int]]:
        found = {"obs": self.observed, "actions": self.actions}
        found |= {"reward": [] if self.reward is None else [self.reward]}
        found |= {"next_obs": self.following} | {key: [x] for key, x in self.flags.items()}
        found |= {"episode": self.episode, "time": self.time, "step": self.step + self.index}
        found |= {"quality": self.quality, "info": list(self.info.values())}
        return {key: x for key, x in found.items() if x}

    def without_role(self, among: Iterable[int]) -> list[int]:
        taken = {column for columns in self.by_role().values() for column in columns}
        return [column for column in among if column not in taken]


class Header:
    """Finds a column by its exact name, or else by one that is only spelled differently."""

    def __init__(self, source: Source) -> None:
        self._source, self.names = source, source.header
        self._places: list[dict[str, list[int]]] = [defaultdict(list) for _ in _SPELLINGS]
        for spell, places in zip(_SPELLINGS, self._places, strict=True):
            for column, name in enumerate(self.names):
                places[spell(name)].append(column)

    def alike(self, name: str) -> list[int]:
        """A unit may be left out of a name, but another unit is another column."""
        forms = name, spelled(name), None if name.endswith((")", "]")) else bare(name) or None
        found = (x.get(form) for x, form in zip(self._places, forms, strict=True) if form)
        return next(filter(None, found), [])

    def find(self, name: str) -> int:
        if len(alike := self.alike(name)) > 1:
            names = " and ".join(repr(self.names[column]) for column in alike[:3])
            problem = f"it has more than one column named {name!r}: {names}"
            raise DatasetError(f"{problem}. Give each a name of its own.")
        if not alike:
            advice = suggest(name, filter(None, self.names))
            for column, cells in enumerate(self._source.sample):
                if is_text(cells) and pc.equal(cells, name).true_count:
                    advice = f"That is a value of {self.names[column]!r}. Pivot the table, so that "
                    advice += "each tag has a column and each time a row."
            if not name.isascii() and self._source.separator:
                advice += " If the letters look wrong, set dataset.encoding."
            raise DatasetError(f"it has no column {name!r}. {advice}".strip())
        return alike[0]

    def find_all(self, names: list[str]) -> list[int]:
        """The name of a struct stands for its fields."""
        found = []
        for name in names:
            found += (not self.alike(name) and self._fields(name)) or [self.find(name)]
        return found

    def _fields(self, name: str) -> list[int]:
        return [column for column, x in enumerate(self.names) if x.startswith(f"{name}.")]

    def usual(self, role: str, among: list[int]) -> list[int]:
        names = set(usual((self.names[column] for column in among), role))
        found = [column for column in among if self.names[column] in names]
        if not found and role in ("obs", "actions", "next_obs"):
            structs = usual({self.names[column].partition(".")[0] for column in among}, role)
            return self._fields(min(structs)) if structs else []
        return found

    def numbered(self, role: str, among: list[int]) -> list[int]:
        """`obs_2` comes before `obs_10`."""
        found = self.usual(role, among)
        for column in found:
            self.find(self.names[column])
        numbers = {x: re.findall(r"\d+", bare(self.names[x])) for x in found}
        return sorted(found, key=lambda x: int(numbers[x][-1]) if numbers[x] else -1)


def _parts(header: Header, given: list[str] | dict[str, list[str]]) -> ColumnParts:
    parts = {(k,): names for k, names in given.items()} if isinstance(given, dict) else {(): given}
    return {place: header.find_all(names) for place, names in parts.items()}


def _required(header: Header, role: str, among: list[int]) -> list[int]:
    if found := header.numbered(role, among):
        return found
    names = [name for name in header.names if name]
    has = ", ".join(names[:_MOST_LISTED]) + " and more" * (len(names) > _MOST_LISTED)
    if all(re.match(r"[-+.]?\d", name) for name in names):
        raise DatasetError(f"it has no header. Put a row of names above {has[:80]}.")
    advice = " It can also be a function of the columns." * (role == "reward")
    raise DatasetError(
        "name its columns, as in dataset: {path: ..., obs: [...], actions: [...], reward: ...}. "
        f"No column is known as {role}.{advice} It has {has}."
    )


def _following(header: Header, obs: ColumnParts, free: list[int]) -> ColumnParts:
    """The twin of each observed column, such as `next_level` for `level`."""
    places, rest = {bare(header.names[x]): x for x in free}, header.numbered("next_obs", free)

    def twin(column: int) -> int | None:
        name = bare(header.names[column])
        return places.get(f"next_{name}", places.get(f"{name}_next"))

    twins = {at: [x for x in map(twin, part) if x is not None] for at, part in obs.items()}
    if all(len(twins[at]) == len(part) for at, part in obs.items()):
        return twins
    if not rest:
        return {}
    mine = header.numbered("obs", sorted({*free, *(x for part in obs.values() for x in part)}))
    pairs = dict(zip(mine, rest, strict=True)) if len(mine) == len(rest) else {}
    if all(column in pairs for part in obs.values() for column in part):
        return {at: [pairs[column] for column in part] for at, part in obs.items()}
    return {(): rest}


def _is_flag(sample: pa.Array) -> bool:
    return sample.null_count == len(sample) or share_matching(as_text(sample), _FLAG) > 0.8


def _is_numeric(sample: pa.Array) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration
    return any(kind(sample.type) for kind in kinds) or share_matching(sample, r"^[-+]?\d") > 0.8


def distinct(sample: pa.Array) -> int:
    return pc.count_distinct(as_text(sample)).as_py()


def _time(source: Source, header: Header, given: list[int], free: list[int]) -> list[int]:
    """Timestamps are known by their form. Of several columns, that with the most values wins."""

    def best(columns: list[int]) -> list[int]:
        merits = {x: (distinct(sample[x]), has_role(header.names[x], "time")) for x in columns}
        return sorted(columns, key=merits.__getitem__, reverse=True)[:1]

    sample = source.sample
    if len(given) > 1:
        return given
    dates = [x for x in given + free if has_dates(sample[x])]
    clocks = [x for x in given + free if has_times_of_day(sample[x])]
    days = [x for x in dates if x not in clocks or (x not in given and _at_midnight(sample[x]))]
    only_clocks = [x for x in clocks if x not in dates]
    if given:
        if given[0] in only_clocks:
            return best(days) + given
        return given + best(only_clocks) if given[0] in days else given
    options = [best(dates), best(days) + best(only_clocks)]
    plain = [x for x in free if x not in clocks and not pa.types.is_nested(sample[x].type)]
    elapsed = [x for x in header.usual("index", plain) if pa.types.is_duration(sample[x].type)]
    named = header.usual("time", plain) + elapsed
    options.insert(1, best([x for x in named if share_matching(sample[x].cast("string"), r"\d")]))
    # A column of durations, such as a cycle time, has the form of a clock but no order.
    if not days and not header.usual("time", only_clocks) and options[-1]:
        ticks = sample[options[-1][0]].drop_null().cast(pa.string())
        rises = pc.greater_equal(ticks[1:], ticks[:-1]).true_count / max(1, len(ticks) - 1)
        options[-1] = options[-1] if abs(rises - 0.5) > 0.3 else []
    values = [sum(distinct(sample[column]) for column in option) for option in options]
    if len(options[-1]) > 1 and values[-1] > values[0]:
        return options[-1]
    return options[values.index(max(values))] if max(values) > 1 else []


def _find_calendar(source: Source, roles: Roles, free: list[int]) -> None:
    """The year, the month, the day and the hour may each have a column."""
    sample, among = source.sample, [*free, *roles.observed]
    units = {bare(source.header[x]): x for x in among if has_role(source.header[x], "calendar")}
    units = {unit: x for unit, x in units.items() if _is_whole(sample[x])}
    parts = {unit: units[unit] for unit in CLOCK_UNITS if unit in units}
    if not roles.time and {"year", "month", "day"} <= units.keys():
        parts = {unit: units[unit] for unit in ("year", "month", "day")} | parts
    elif len(roles.time) == 1 and "hour" in parts and _is_day(sample[roles.time[0]]):
        parts = {"date": roles.time[0]} | parts
    else:
        return
    roles.calendar, roles.time = list(parts), list(parts.values())


def _is_whole(sample: pa.Array) -> bool:
    return share_matching(as_text(sample), r"^-?\d+([.,]0*)?$") > 0.9


def _is_day(sample: pa.Array) -> bool:
    return has_dates(sample) and (not has_times_of_day(sample) or _at_midnight(sample))


def _at_midnight(sample: pa.Array) -> bool:
    return share_matching(as_text(sample), r" 0?0:00(:00(\.0+)?)?$") == 1


def _counts(name: str, sample: pa.Array) -> bool:
    """Whether it has whole numbers that never repeat, and mostly move by one amount."""
    if re.search("return|reward|total|cum|left|remain", bare(name)):
        return False
    texts = as_text(sample).drop_null()
    if len(texts) < 10 or share_matching(texts, r"^\d+$") < 1 or distinct(texts) < len(texts):
        return False
    moves = np.diff([int(text) for text in texts[:200].to_pylist() if text.isdecimal()])
    return bool(np.mean(moves == np.median(moves)) > 0.8)


def _find_ends(source: Source, header: Header, roles: Roles, free: list[int]) -> None:
    sample = source.sample
    for role in FLAGS:
        found = [] if role in roles.flags else header.usual(role, free)
        found = [x for x in found if bare(header.names[x]) in _SURE_FLAGS or _is_flag(sample[x])]
        if found:
            roles.flags[role] = min(found, key=lambda x: bare(header.names[x]) not in _SURE_FLAGS)
    for role in ("episode", "machine"):
        roles.episode += header.usual(role, [x for x in free if x not in roles.flags.values()])


def _info_column(source: Source, header: Header, key: str) -> int:
    if not header.alike(key):
        raise no_info(key, "it has no column", filter(None, header.names))
    if not holds_numbers(source.sample[column := header.find(key)]):
        raise DatasetError(
            f"limits or algo_kwargs.info_fields has {key!r}, but that column does not hold "
            "numbers. Give it a number in every row."
        )
    return column


def find_roles(
    source: Source, settings: DatasetSettings, reward_is_column: bool, info_fields: Sequence[str]
) -> Roles:
    header, sample = Header(source), source.sample
    keys = [key for key in ROLE_KEYS if key != "reward" or reward_is_column]
    given = {key: header.find_all(listed(getattr(settings, key))) for key in keys}
    named = {column for columns in given.values() for column in columns}
    ignored = set(header.find_all(settings.ignore or []))
    free = [column for column in range(len(header.names)) if column not in named | ignored]
    obs = _parts(header, settings.obs) if settings.obs else {}
    obs = obs or {(): _required(header, "obs", free)}
    roles = Roles(obs, given["actions"] or _required(header, "actions", free), None)
    if reward_is_column:
        roles.reward, *others = given["reward"] or _required(header, "reward", free)
        if others:
            problem = f"{header.names[others[0]]!r} could be the reward too"
            raise DatasetError(f"{problem}. Set dataset.reward to one column.")
    following = settings.next_obs
    roles.next_obs = _parts(header, following) if following else _following(header, obs, free)
    roles.flags = {key: given[key][0] for key in FLAGS[:2] if given[key]}
    roles.episode, roles.step, roles.named = given["episode"], given["step"], named
    free = roles.without_role(free)
    _find_ends(source, header, roles, free)
    roles.time = _time(source, header, given["time"], [x for x in free if x not in roles.episode])
    _find_calendar(source, roles, free)
    counters = header.usual("step", [x for x in free if x not in roles.time])
    counters += [x for x in roles.observed if re.search("step|^t$", header.names[x])]
    roles.step = roles.step or [x for x in counters if _is_numeric(sample[x])]
    roles.index = [x for x in header.usual("index", free) if _is_whole(sample[x])][:1]
    # Such a column keeps a role that its name gives it, but gets none from its values.
    roles.info = {key: _info_column(source, header, key) for key in info_fields}
    free = [column for column in free if column not in roles.info.values()]
    if not (roles.index or roles.step or roles.time or roles.episode or roles.flags):
        roles.index = [x for x in free if _counts(header.names[x], sample[x])][:1]
    before = {x - 1 for x in roles.observed + roles.actions}
    if len(roles.time) == 1 and all(x >= 0 and has_dates(sample[x]) for x in before):
        roles.other_times = sorted(before - {*roles.time, *ignored})
    grades = header.usual("quality", free)
    roles.quality = [x for x in grades if share_matching(sample[x], "^good") > 0.5]
    roles.free = roles.without_role(free)
    return roles
