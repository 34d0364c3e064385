"""Signs that a table mixes several machines or episodes, in columns whose names do not say so."""

import numpy as np
import pyarrow as pa

from rl_training.data.datasets.clocks import grouped, joined_in, share
from rl_training.data.datasets.columns import Columns
from rl_training.data.datasets.names import has_role
from rl_training.data.datasets.roles import distinct
from rl_training.data.datasets.source import share_matching

_MOST_SUSPECTS, _MOST_FEATURES, _MOST_ROWS = 24, 32, 20_000


def combined(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if not groups.any():
        return codes
    pairs = groups.astype(np.int64) * (int(codes.max()) + 2) + codes
    return np.unique(pairs, return_inverse=True)[1].astype(np.int32)


def could_label(columns: Columns, among: list[int]) -> list[int]:
    """Those with a few words or whole numbers, each in several rows."""
    found = []
    for column in among:
        sample = columns.source.sample[column]
        if pa.types.is_nested(sample.type) or has_role(columns.source.header[column], "calendar"):
            continue
        fractions = share_matching(sample.cast(pa.string()), r"^[-+]?\d*[.,]\d*[1-9]\d*$")
        if not fractions and 2 <= distinct(sample) <= len(sample) / 2:
            found.append(column)
    return found


def suspects(columns: Columns, among: list[int]) -> list[int]:
    """Those that could label, and change on many of the first rows."""
    found = []
    for column in could_label(columns, among):
        texts = columns.source.sample[column].cast(pa.string()).fill_null("")
        codes = texts.dictionary_encode().indices.to_numpy()
        if share(codes[1:] != codes[:-1]) > 0.3:
            found.append((not takes_turns(codes), column))
    return [column for _, column in sorted(found)[:_MOST_SUSPECTS]]


def takes_turns(codes: np.ndarray) -> bool:
    """Whether the labels go round in a fixed order."""
    size = int(codes.max()) + 2
    pairs, counts = np.unique(
        (codes[:-1].astype(np.int64) + 1) * size + codes[1:], return_counts=True
    )
    most = np.zeros(size + 1, int)
    np.maximum.at(most, (pairs + 1) // size, counts)
    return share(codes[1:] != codes[:-1]) > 0.8 and most.sum() > 0.7 * len(codes)


def is_interleaved(codes: np.ndarray) -> bool:
    """Whether labels come back often, and many last for a single row."""
    lengths = np.diff(np.flatnonzero(np.r_[True, codes[1:] != codes[:-1], True]))
    return share(lengths == 1) > 0.25 and len(lengths) > 1.5 * len(np.unique(codes))


def is_shuffled(codes: np.ndarray) -> bool:
    """Whether interleaved labels come at random, so that the file's order may mean nothing."""
    rows = np.argsort(codes, kind="stable")
    waits = np.diff(rows)[joined_in(codes, rows)]
    return share(np.abs(np.diff(waits)) <= np.minimum(waits[1:] // 4, 2)) < 0.7


def restarts_of(codes: np.ndarray, labels: list[str]) -> np.ndarray | None:
    """Where a column that counts up from 0 or 1 starts again, if it is such a column."""
    moves = np.diff(codes)
    again = (moves != 1) & (codes[1:] == 0)
    counts = labels[:2] in (["0", "1"], ["1", "2"], ["0.0", "1.0"], ["1.0", "2.0"])
    return again if counts and ((moves == 1) | again).all() and share(again) < 0.3 else None


class Motion:
    """How far the observations move between rows. One machine's move less than a mix of several."""

    def __init__(self, features: list[np.ndarray]) -> None:
        self._features = [x.reshape(len(x), -1)[:, 0] for x in features[:_MOST_FEATURES]]

    def _ratios(self, pairs: tuple[np.ndarray, ...], others: tuple[np.ndarray, ...]) -> np.ndarray:
        ratios = []
        for values in self._features:
            moves = [np.abs(values[a] - values[b].astype(float)) for a, b in (pairs, others)]
            mine, theirs = (x[np.isfinite(x)] for x in moves)
            if len(mine) and theirs.any():
                ratios.append(mine.mean() / theirs.mean())
        return np.array(ratios)

    def within(self, codes: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each feature, its moves among rows of one label, over those between neighbours."""
        rows = rows[:_MOST_ROWS]
        parted = combined(groups, codes)
        mine, theirs = grouped(parted, rows), grouped(groups, rows)
        return self._ratios(_pairs(mine, parted, 1), _pairs(theirs, groups, 1))

    def prefers(self, rows: np.ndarray, others: np.ndarray, places: np.ndarray) -> bool:
        """Whether one order of the rows is clearly smoother than another after these places."""
        ratios = self._ratios(*((x[places], x[places + 1]) for x in (rows, others)))
        return len(ratios) > 0 and ratios.min() < 0.7 and ratios.max() < 1.5

    def is_smooth(self, groups: np.ndarray, rows: np.ndarray, lag: int) -> bool:
        """Whether neighbours are clearly closer than rows that are `lag` apart."""
        rows = rows[:_MOST_ROWS]
        ratios = self._ratios(_pairs(rows, groups, 1), _pairs(rows, groups, lag))
        return len(ratios) > 0 and ratios.min() < 0.85 and ratios.max() < 1.5


def _pairs(rows: np.ndarray, groups: np.ndarray, lag: int) -> tuple[np.ndarray, ...]:
    same = groups[rows[lag:]] == groups[rows[:-lag]]
    return rows[:-lag][same], rows[lag:][same]
