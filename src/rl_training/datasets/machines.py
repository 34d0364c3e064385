"""Signs that a table mixes several machines or episodes, in columns whose names do not say so."""

import numpy as np

from rl_training.datasets.clocks import joined_in, share
from rl_training.datasets.columns import Columns
from rl_training.datasets.dataset import DatasetError
from rl_training.datasets.motion import Motion, require_one_machine, typical
from rl_training.datasets.names import has_role
from rl_training.datasets.roles import Roles, distinct
from rl_training.datasets.source import as_text, share_matching

_MOST_SUSPECTS = 24


def could_label(columns: Columns, among: list[int], least: int = 2) -> list[int]:
    """Those with a few words or whole numbers, each in several rows."""
    found = []
    for column in among:
        sample, name = as_text(columns.source.sample[column]), columns.source.header[column]
        fractions = share_matching(sample, r"^[-+]?\d*[.,]\d*[1-9]\d*$")
        is_few = least <= distinct(sample) <= len(sample) / 2
        if is_few and not fractions and not has_role(name, "calendar"):
            found.append(column)
    return found


def suspects(columns: Columns, among: list[int]) -> list[int]:
    """Those that could label, and change on many of the first rows."""
    found = []
    for column in could_label(columns, among):
        texts = as_text(columns.source.sample[column]).fill_null("")
        codes = texts.dictionary_encode().indices.to_numpy()
        if share(codes[1:] != codes[:-1]) > 0.3:
            found.append((not takes_turns(codes), column))
    return [column for _, column in sorted(found)[:_MOST_SUSPECTS]]


def takes_turns(codes: np.ndarray) -> bool:
    """Whether the labels go round in a fixed order."""
    size = int(codes.max()) + 2
    neighbours = (codes[:-1].astype(np.int64) + 1) * size + codes[1:]
    pairs, counts = np.unique(neighbours, return_counts=True)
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


class HiddenEnds:
    """Checks `rows`, in their final order, against columns that have no role yet."""

    def __init__(
        self, columns: Columns, roles: Roles, motion: Motion, rows: np.ndarray, ends: np.ndarray
    ) -> None:
        self._columns, self._roles, self._motion, self._rows = columns, roles, motion, rows
        self._source, self._ends = columns.source, ends.copy()
        self._episodes = np.zeros(columns.rows, np.int32)
        self._episodes[rows[1:]] = np.cumsum(ends[:-1])

    def found(self, suspects: list[int]) -> np.ndarray:
        """`ends`, with any more that were found."""
        roles = self._roles
        for column in suspects:
            if column not in roles.episode:
                self._question(column)
        if not roles.time and not roles.step:
            self._require_oldest_first()
            require_one_machine(self._motion, self._episodes, self._rows)
            if not roles.episode:
                self._cut_between_labels()
        return self._ends

    def _question(self, column: int) -> None:
        codes, labels = self._columns.labels(column)
        ordered, ends = codes[self._rows], self._ends
        if np.count_nonzero((np.diff(ordered) < 0) & ~ends[:-1]) < 2:
            return
        ratio = typical(self._motion.within(codes, self._episodes, self._rows))
        if ratio < (0.6 if takes_turns(ordered) else 0.2):
            raise DatasetError(
                "its observations go on more smoothly among rows with the same "
                f"{self._source.header[column]!r} than from row to row. If that names machines, "
                "set dataset.episode to it. If it counts steps, set dataset.step to it. Otherwise "
                "add it to dataset.ignore."
            )
        restarts = restarts_of(ordered, labels)
        if restarts is not None and ends.sum() == 1 and not self._roles.time:
            self._roles.step.append(column)
            ends[:-1] |= restarts

    def _require_oldest_first(self) -> None:
        for column in () if self._roles.flags or self._roles.index else self._roles.episode:
            (codes, labels), name = self._columns.labels(column), self._source.header[column]
            is_numbered = len(labels) > 2 and labels[0][-1].isdigit() and has_role(name, "episode")
            if is_numbered and (np.diff(codes[self._rows]) <= 0).all():
                raise DatasetError(
                    f"{name!r} counts down, so the rows of each episode may be newest first too. "
                    "Sort the rows oldest first, or add a column of times or step numbers."
                )

    def _cut_between_labels(self) -> None:
        """One machine's rows may follow another's, under a name that means nothing to us."""
        among = could_label(self._columns, self._roles.free, least=1)[:_MOST_SUSPECTS]
        self._columns.load(labels=among)
        for column in among:
            changes = np.diff(self._columns.labels(column)[0][self._rows]) != 0
            is_new = (changes & ~self._ends[:-1]).any() and share(changes) < 0.2
            if is_new and self._motion.leaps_after(self._rows, changes):
                self._roles.episode.append(column)
                self._ends[:-1] |= changes
