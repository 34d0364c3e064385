"""A column's timestamps as seconds."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_training.datasets.clocks import DAY
from rl_training.datasets.numerals import Cell, DoubtError, as_floats
from rl_training.datasets.source import share_matching

_MONTH = r"[^\W\d_]{3,9}"
_DATE = (  # only to tell a column of dates from others
    rf"(^| )\d{{1,4}}[-/.] ?(\d\d?|{_MONTH})[-/.] ?\d{{2,4}}($|[ T_,:])"
    rf"|\b\d\d?\.? {_MONTH}\.? \d\d|\b{_MONTH}\.? \d\d?,? \d\d"
    r"|^(19|20)\d\d-[01]\d$|^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([ T_-]?\d{4}(\d\d)?Z?$|$|[ T])"
)
_CLOCK = (
    r"^(?P<before>|.*?[ T_])(?P<hours>\d+):(?P<minutes>\d\d)"
    r"(?::(?P<seconds>\d\d(?:[.,:]\d+)?))?(?P<after>.*)$"
)
_ORDERS = {"month": (False, False), "day": (True, False), "year": (False, True)}
_NO_DATE = datetime.datetime(2000, 1, 1)


def has_dates(sample: pa.Array) -> bool:
    typed = pa.types.is_timestamp(sample.type) or pa.types.is_date(sample.type)
    if pa.types.is_integer(sample.type):
        sample = sample.cast(pa.string())
    thousands = share_matching(sample, r"^\d+(\.\d{3})+(,\d*)?$")
    return typed or (share_matching(sample, _DATE) > 0.8 and not thousands)


def has_times_of_day(sample: pa.Array) -> bool:
    typed = pa.types.is_timestamp(sample.type) or pa.types.is_time(sample.type)
    return typed or share_matching(sample, _CLOCK) > 0.5


def _midnight(text: str, first: str) -> float:
    """NaN unless this date can be read with its `first` number as the day, month or year."""
    from dateutil import parser

    day_first, year_first = _ORDERS[first]
    try:
        moment = parser.parse(
            re.sub(r"(GMT|UTC)(?=[-+])|^\d+ days?,?", "", text).replace("_", " "),
            default=_NO_DATE,
            dayfirst=day_first,
            yearfirst=year_first,
            tzinfos=lambda name, offset: offset or 0,  # a zone's name alone is local time
        )
        seconds = moment.timestamp()
    except (ValueError, OverflowError):
        return np.nan
    if elapsed := re.match(r"(\d+) day", text):
        return seconds + DAY * int(elapsed[1])
    if number := re.match(r"(\d+)[-/. ]+(\w+)|\d{8}", text):
        if not number[1] or len(number[1]) == 4:
            fits = first == "year"
        else:
            fits = int(number[1]) == getattr(moment, first) % 100
            fits &= first != "month" or number[2].isdigit()
        return seconds if fits else np.nan
    return seconds if first == "month" else np.nan


class Stamps:
    """Takes a column batch by batch. A cell that holds no time becomes NaN.

    The time of day is set aside, so that dateutil reads each date once, and not each row.
    """

    def __init__(self) -> None:
        self._seconds, self._codes = bytearray(), bytearray()
        self._dates: dict[str, int] = {}
        self._examples: list[Cell] = []
        self.note: str | None = None
        self.unread: dict[int, str] = {}

    def add(self, cells: pa.Array) -> None:
        if pa.types.is_date(cells.type):
            cells = cells.cast(pa.timestamp("s"), safe=False)
        if pa.types.is_timestamp(cells.type):
            per_second = np.timedelta64(1, "s") / np.timedelta64(1, cells.type.unit)
            self._seconds += (as_floats(cells.cast(pa.int64())) / per_second).tobytes()
            return
        cells = cells.cast(pa.string())
        before, hours, minutes, seconds, after = pc.extract_regex(cells, _CLOCK).flatten()
        seconds = pc.binary_join_element_wise("0", seconds, "")
        halves = pc.match_substring_regex(after, r"^\s*[ap]\.?m\b", ignore_case=True)
        hours = np.where(as_floats(halves) == 1, as_floats(hours) % 12, as_floats(hours))
        clock = 3_600 * hours + 60 * as_floats(minutes)
        clock += as_floats(pc.replace_substring_regex(seconds, "[,:]", "."))
        dates = pc.coalesce(pc.binary_join_element_wise(before, after, "00:00"), cells, "")
        coded, start = dates.dictionary_encode(), len(self._seconds) // 8
        indices, texts = coded.indices.to_numpy(), coded.dictionary.to_pylist()
        for text, index in zip(texts, np.unique(indices, return_index=True)[1], strict=True):
            if self._dates.setdefault(text, len(self._dates)) == len(self._examples):
                self._examples.append(Cell(start + int(index), cells[index].as_py() or ""))
        self._codes += np.array([self._dates[x] for x in texts], np.int32)[indices].tobytes()
        self._seconds += np.nan_to_num(clock).tobytes()

    def settled(self, day_first: bool | None) -> np.ndarray:
        """Of the orders of day, month and year that fit all dates, that with the fewest holes."""
        seconds = np.frombuffer(self._seconds, float)
        if not self._dates:
            return seconds
        orders = [x for x in _ORDERS if x != {True: "month", False: "day", None: ""}[day_first]]
        numeric = [bool(re.match(r"\d+[-/. ]+\w|\d{8}", text)) for text in self._dates]
        readings = {}
        for order in orders:
            pairs = zip(self._dates, numeric, strict=True)
            readings[order] = np.array([_midnight(x, order if n else "month") for x, n in pairs])
        codes = np.frombuffer(self._codes, np.int32)
        readable = np.isfinite(list(readings.values())).any(0)
        if day_first is not None and any(np.isfinite(readings[orders[0]]) & numeric):
            readings = {orders[0]: readings[orders[0]]}
        best = max(readings, key=lambda x: _merit(readings[x], x, bool(seconds.any())))
        lost = np.isnan(midnights := readings[best])
        self.unread = dict(cell for cell, bad in zip(self._examples, lost, strict=True) if bad)
        if (lost & readable).any():
            problem = f"but other dates have the {best} first. Write all dates in one form"
            raise DoubtError(self._examples[int((lost & readable).argmax())], problem)
        garbled = lost & np.array([bool(re.search(r"\d", text)) for text in self._dates])
        if np.count_nonzero(garbled[codes]) > max(2, len(codes) // 100):
            problem = "which cannot be read as a time. Write it like 2026-03-01 10:15:00"
            if day_first is not None:
                problem += ", or check dataset.day_first"
            raise DoubtError(self._examples[int(garbled.argmax())], problem)
        rivals = [
            x for x in readings.values() if x is not midnights and (np.isnan(x) == lost).all()
        ]
        if any(not np.array_equal(x, midnights, equal_nan=True) for x in rivals):
            self.note = f"Dates were read with the {best} first, which leaves the fewest holes"
        return seconds + midnights[codes]


def _merit(midnights: np.ndarray, first: str, has_clock: bool) -> tuple[int, int, bool, float]:
    days = np.unique(midnights[np.isfinite(midnights)])
    usual = DAY if has_clock or len(days) < 3 else np.median(np.diff(days))  # it may be a month
    joined = np.count_nonzero(np.diff(days) < 1.5 * usual)
    span = days[-1] - days[0] if len(days) else 0
    return int(np.isfinite(midnights).sum()), int(joined), first != "year", -span
