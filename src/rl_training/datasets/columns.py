"""A table's columns, loaded as numbers, times or labels."""

import contextlib
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.dataset import DatasetError, require_room
from rl_training.datasets.numerals import DoubtError, Numbers, list_width
from rl_training.datasets.source import Source
from rl_training.datasets.stamps import Stamps, has_dates, has_times_of_day

_OVERLOAD = 1e30  # instruments give 9.9e37, and controllers the largest float
_CODES = (-999, -999.9, -999.25, -9999, -99999, -32768, -32767, 9999, 99999, 32767, 65535)


class Labels:
    """Takes a column batch by batch, and numbers its distinct values."""

    def __init__(self) -> None:
        self._codes = bytearray()
        self._known: dict[str | None, int] = {None: 0}

    def add(self, cells: pa.Array) -> None:
        if pa.types.is_nested(cells.type):
            cells = pa.array([None if x is None else str(x) for x in cells.to_pylist()])
        coded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
        texts = (_label(text) for text in coded.dictionary.to_pylist())
        codes = np.array([self._known.setdefault(x, len(self._known)) for x in texts], np.int32)
        self._codes += codes[coded.indices.to_numpy()].tobytes()

    def settled(self) -> tuple[np.ndarray, list[str]]:
        """Each row's place among the sorted labels, or -1 if it has none, and those labels."""
        labels = sorted((x for x in self._known if x is not None), key=_natural)
        places = np.full(len(self._known), -1, np.int32)
        places[[self._known[label] for label in labels]] = np.arange(len(labels))
        return places[np.frombuffer(self._codes, np.int32)], labels


def _label(text: str | None) -> str | None:
    return None if text is None or text.lower() in ("nan", "#n/a", "null") else text


def _natural(label: str) -> tuple[float, list[str]]:
    """Run 9 comes before run 10."""
    with contextlib.suppress(ValueError):
        return float(label), [label]
    parts = re.split(r"(\d+)", label)
    return np.inf, [part.rjust(20, "0") if part.isdigit() else part for part in parts]


class Columns:
    """Columns go by their place in the header. One can be loaded in several ways."""

    def __init__(self, source: Source, settings: DatasetSettings) -> None:
        self.source, self._settings, self.rows = source, settings, 0
        self._numbers: dict[int, Numbers] = {}
        self._stamps: dict[int, Stamps] = {}
        self._labels: dict[int, Labels] = {}
        self._settled: dict[int, np.ndarray] = {}
        self._unread: dict[int, dict[int, str]] = {}
        self._marks: set[str] = set()

    def is_stamp(self, column: int) -> bool:
        return has_dates(sample := self.source.sample[column]) or has_times_of_day(sample)

    def width(self, column: int) -> int | None:
        return list_width(self.source.sample[column])

    def load(
        self, features: Iterable[int] = (), exact: Iterable[int] = (), labels: Iterable[int] = ()
    ) -> None:
        """In one pass. `features` are float32, and `exact` ones are float64 or seconds."""
        exact, readers = list(exact), list[tuple[int, Numbers | Stamps | Labels]]()
        self._stamps |= {column: Stamps() for column in exact if self.is_stamp(column)}
        readers += [(column, self._stamps[column]) for column in set(exact) & set(self._stamps)]
        types = dict.fromkeys(features, np.float32)
        types |= {column: np.float64 for column in exact if column not in self._stamps}  # type: ignore[misc]
        for column, dtype in types.items():
            self._numbers[column] = Numbers(dtype, self.width(column))
            readers.append((column, self._numbers[column]))
        for column in set(labels) - self._labels.keys():
            self._labels[column] = Labels()
            readers.append((column, self._labels[column]))
        # A step holds its observation twice.
        row_bytes = 8 * sum(getattr(reader, "width", None) or 1 for _, reader in readers)
        require_room(self.source.name, self.source.rows, self.source.rows * row_bytes, roughly=True)
        rows = 0
        for batch in self.source.batches([column for column, _ in readers]) if readers else ():
            for (_, reader), cells in zip(readers, batch, strict=True):
                reader.add(cells)
            self.rows = rows = rows + len(batch[0])
            require_room(self.source.name, rows, rows * row_bytes)
        self._marks |= {mark for numbers in self._numbers.values() for mark in numbers.proofs}

    @contextlib.contextmanager
    def _placing(self, column: int) -> Iterator[None]:
        try:
            yield
        except DoubtError as doubt:
            where = f"{self.place(doubt.cell.row, column)} has {doubt.cell.text!r}"
            raise DatasetError(f"{where}, {doubt.problem}.") from None

    def numbers(self, column: int) -> np.ndarray:
        if column not in self._settled:
            reader, separator = self._numbers.pop(column), self.source.separator
            with self._placing(column):
                values = reader.settled(self._settings.decimal, self._marks, separator)
            self._settled[column], self._unread[column] = values, reader.unread
        return self._settled[column]

    def readings(self, column: int, has_codes: bool = True) -> np.ndarray:
        """Its numbers, with NaN for the codes that instruments and loggers write for no reading."""
        values = self.numbers(column)
        void = np.abs(values) >= _OVERLOAD
        if has_codes and 0 < 4 * np.count_nonzero(coded := np.isin(values, _CODES)) < values.size:
            others = values[~(coded | void | np.isnan(values))]
            if len(others):
                reach = 10 * max(float(np.ptp(others)), 1.0)
                void |= (values < others.min() - reach) | (values > others.max() + reach)
        for place in np.argwhere(void)[:100]:
            self._unread[column].setdefault(int(place[0]), f"{values[tuple(place)]:g}")
        values[void] = np.nan
        return values

    def exact(self, column: int) -> np.ndarray:
        """Seconds if it has timestamps, and its numbers otherwise."""
        if (reader := self._stamps.get(column)) is None:
            return self.readings(column, has_codes=False)
        with self._placing(column):
            seconds = reader.settled(self._settings.day_first)
        self._unread[column] = reader.unread
        if reader.note and reader.note not in self.source.notes:
            self.source.notes.append(reader.note)
        return seconds

    def labels(self, column: int) -> tuple[np.ndarray, list[str]]:
        return self._labels[column].settled()

    def keep_only(self, columns: Iterable[int]) -> None:
        """Free the memory of the others."""
        self._settled = {column: self.numbers(column) for column in columns}
        self._numbers, self._stamps, self._labels = {}, {}, {}

    def matrix(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        """With one more row at the end, of zeros."""
        parts = [self.numbers(column).reshape(self.rows, -1) for column in columns]
        matrix, start = np.zeros((len(rows) + 1, sum(x.shape[1] for x in parts)), np.float32), 0
        for part in parts:
            matrix[:-1, start : (start := start + part.shape[1])] = part[rows]
        return matrix

    def has_numbers(self, column: int) -> bool:
        return column in self._settled

    def has_words(self, column: int) -> bool:
        return bool(self._unread.get(column))

    def place(self, row: int, column: int) -> str:
        return f"row {row + 1}, column {self.source.header[column]!r}"

    def fault(self, row: int, column: int, wanted: str = "a reading") -> str:
        """Why this cell has no value, with its place."""
        if text := self._unread.get(column, {}).get(row):
            return f"{self.place(row, column)} has {text[:60]!r}, which is not {wanted}"
        return f"{self.place(row, column)} is missing its value"
