"""The order and the holes that a column of times or step numbers shows.

`joined[i]` says that rows `i` and `i + 1` of a sequence belong to one episode or machine.
"""

from typing import NamedTuple

import numpy as np

DAY = 86_400.0
CLOCK_UNITS = {"hour": 3_600, "minute": 60, "second": 1}
_LONGEST = 1.5  # an interval that is no gap, as a multiple of the usual one


class Sorted(NamedTuple):
    rows: np.ndarray
    how: str  # "" for the file's own order, "reversed", "mended" or "sorted"


class Jumps(NamedTuple):
    back: np.ndarray
    ahead: np.ndarray  # too far, or too little
    usual: float


def share(flags: np.ndarray) -> float:
    return np.count_nonzero(flags) / max(1, len(flags))


def usual_interval(intervals: np.ndarray) -> float:
    forward = intervals[intervals > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if len(forward) else 0.0


def near(intervals: np.ndarray, usual: float, tolerance: float = 0.5) -> np.ndarray:
    return np.abs(intervals - usual) <= tolerance * usual


def joined_in(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    ordered = groups[rows]
    return ordered[1:] == ordered[:-1]


def grouped(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows[np.argsort(groups[rows], kind="stable")]


def combined(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if not groups.any():
        return codes
    pairs = groups.astype(np.int64) * (int(codes.max()) + 2) + codes
    return np.unique(pairs, return_inverse=True)[1].astype(np.int32)


def past_midnight(seconds: np.ndarray) -> np.ndarray:
    """Times of day with no date, counted on through each midnight."""
    known = np.flatnonzero(np.isfinite(seconds))
    intervals = np.diff(seconds[known])
    if len(intervals) and np.median(np.abs(intervals)) <= DAY / 8 and np.ptp(seconds[known]) < DAY:
        wraps = np.sign(intervals) * (np.abs(intervals) > 0.75 * DAY)
        seconds[known[1:]] -= DAY * np.cumsum(wraps)
    return seconds


def calendar_seconds(parts: dict[str, np.ndarray]) -> np.ndarray:
    """From a `date` in seconds, or a `year`, `month` and `day`, and what there is of a clock."""
    seconds = parts.get("date")
    if seconds is None:
        months = np.nan_to_num(12 * (parts["year"] - 1970) + parts["month"] - 1).astype(np.int64)
        seconds = months.astype("M8[M]").astype("M8[s]").astype(float) + DAY * (parts["day"] - 1)
    return seconds + sum(size * parts.get(unit, 0) for unit, size in CLOCK_UNITS.items())


def rises_evenly(intervals: np.ndarray) -> bool:
    return bool(usual := usual_interval(intervals)) and share(near(intervals, usual, 0.1)) >= 0.5


def counts_steps(clock: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> bool:
    """Whether it mostly moves by one amount, as a counter does and a reading does not."""
    rows = grouped(groups, rows[np.isfinite(clock[rows])])
    joined = joined_in(groups, rows)
    intervals = np.diff(clock[rows])[joined]
    if rises_evenly(intervals) or rises_evenly(-intervals):
        return True
    intervals = np.diff(clock[rows[np.lexsort((clock[rows], groups[rows]))]])[joined]
    return bool(usual := usual_interval(intervals)) and share(near(intervals, usual, 0.01)) > 0.8


def in_time_order(clock: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> Sorted:
    """A clock that is set back, or starts again, must not shuffle two stretches together."""
    rows, how = grouped(groups, rows), ""
    intervals = np.diff(clock[rows])[joined_in(groups, rows)]
    if np.count_nonzero(intervals < 0) > np.count_nonzero(intervals > 0):
        rows, intervals, how = grouped(groups, rows[::-1]), -intervals[::-1], "reversed"
    if not (intervals < 0).any():
        return Sorted(rows, how)
    ordered = rows[np.lexsort((clock[rows], groups[rows]))]
    joined, usual = joined_in(groups, rows), usual_interval(intervals)
    times = clock[rows]
    restarts = times[1:][joined & (np.diff(times) < 0)]
    is_steady = share(near(intervals, usual) | (intervals == 0)) >= 0.7
    starts_again = len(restarts) > 1 and not np.ptp(restarts)
    if share(intervals < 0) > 0.2 and not is_steady and not starts_again:
        return Sorted(ordered, "sorted")
    crowded = np.count_nonzero(np.diff(clock[ordered])[joined] < usual / 2)
    if crowded <= np.count_nonzero((intervals >= 0) & (intervals < usual / 2)):
        return Sorted(ordered, "mended")
    return Sorted(rows, how)


def _is_rounding(intervals: np.ndarray) -> bool:
    """Whether stamps in whole seconds skip one as a clock that drifts or jitters makes them."""
    skips = np.flatnonzero(intervals == 2)
    if len(skips) < 2 or np.count_nonzero(intervals == 0) >= len(skips) / 2:
        return bool((intervals == 0).any())
    spacings = np.diff([-1, *skips, len(intervals)])
    return bool(np.quantile(spacings, 0.95, method="higher") <= 3 * np.median(spacings[1:-1]) + 2)


def jumps_in(times: np.ndarray, joined: np.ndarray, in_seconds: bool, least: float = 0) -> Jumps:
    """An interval up to `least` is never a gap."""
    intervals = np.diff(times)
    inside = intervals[joined]
    usual, is_coarse = usual_interval(inside), share(inside == 0) > 0.2
    longest = max(_LONGEST * usual * (1 + 1e-6), least)
    if in_seconds and usual == 1 and not (inside % 1).any() and _is_rounding(inside):
        longest, is_coarse = 2, True
    short = (intervals > 0) & (intervals < usual / _LONGEST**2 - least)
    ahead = (intervals > longest) | short | ((intervals == 0) & (not is_coarse))
    return Jumps(joined & (intervals < 0), joined & ahead, usual)
