"""Tables made of rows of text, with whatever people put around them: CSV files and workbooks."""

import csv
import datetime
import io
import itertools
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.dataset import DatasetError
from rl_training.datasets.names import Expected
from rl_training.datasets.numerals import DOUBTFUL, SWITCHES
from rl_training.datasets.source import SAMPLE_ROWS, Source, trimmed
from rl_training.errors import suggest

Row = list[str]
Rows = Generator[Row, None, None]

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SEPARATORS = ("\t", ";", ",", "|", " ")
_TOP_ROWS = 200  # in which the header is looked for
_TOP_BYTES = 2**18
_PIECE_CELLS, _BATCH_CELLS = 2**13, 2**19
_WORDS = re.compile(r"(^|\s)[^\W\d]{3,}([\s:.]|$)")
_VALUE = re.compile(r"([\w.]+\()?[-+\u2212(\[$€£]*[.,]?\d(?![/a-zA-Z]+$)")
_SUMMARY = re.compile(
    r"(grand |sub)?totals?|sum(me)?|average|avg|mean|median|std\w*|(min|max)(imum)?|count"
    r"|mittelwert|gesamt\w*|moyenne",
    re.IGNORECASE,
)


class _Header(NamedTuple):
    score: tuple[int, bool]  # expected names, and whether the rows below are as wide
    row: int
    names: Row


def _is_value(cell: str) -> bool:
    return bool(_VALUE.match(cell := cell.strip())) or cell.casefold() in SWITCHES


def _is_data(row: Row) -> bool:
    return 2 * sum(map(_is_value, row)) > sum(bool(cell.strip()) for cell in row)


def _names(row: Row) -> Row:
    """NumPy and MATLAB write a header as a comment."""
    names = [" ".join(cell.replace("\ufeff", "").split()) for cell in row]
    return [re.sub(r"^[#%]+ ?(?=.)", "", name) for name in names[:1]] + names[1:]


def _header(top: list[Row], expected: Expected) -> _Header:
    """The first row with the most of the expected names, or else the fullest."""
    found, data = list[_Header](), 0
    for index, row in enumerate(top):
        if sum(map(bool, row)) > 1:
            widths = [len(below) for below in top[index + 1 : index + 9] if below]
            # Below another row as wide, an expected name among values is a value too.
            follows = any(len(x.names) == len(row) and not _is_data(x.names) for x in found[:9])
            is_named = not follows or 2 * sum(map(_is_value, row)) < len(row)
            score = expected(_names(row)) * is_named, len(row) in widths
            found.append(_Header(score, index, _names(row)))
            if (data := data + 1 if _is_data(row) else 0) > 8 and any(x.score[0] for x in found):
                break
    best = max(found, key=lambda x: x.score, default=_Header((-1, False), 0, []))
    if best.score[0]:
        return best
    return max(found, key=lambda x: (x.score, sum(map(bool, x.names))))


class _Body:
    """Sorts the rows below a header into data, remarks and broken ones."""

    def __init__(self, header: _Header, read: Callable[[], Rows], is_open: bool) -> None:
        self._read, self._is_open, self._skip = read, is_open, header.row + 1
        self._names, self._width = header.names, len(header.names)
        self.remarks: dict[int, str] = {}
        self.broken: dict[int, str] = {}
        with closing(read()) as rows:
            above = list(itertools.islice(rows, header.row))
            self.top = list(itertools.islice(self._filled(rows), 1, _TOP_ROWS))
        if sum(len(row) > 2 and _is_data(row) for row in above) > 1:
            raise DatasetError(
                f"there are rows of numbers above the header on line {self._skip}. "
                "Give each part with its own header a file of its own."
            )
        # A row may stop early where the last columns are mostly empty, as those for notes are.
        lengths = sorted(max(i + 1 for i, x in enumerate(row) if x.strip()) for row in self.top)
        self._shortest = min(lengths[len(lengths) // 4], self._width) if lengths else self._width
        if lengths and 2 * self._shortest <= self._width:
            self._shortest = max(self._shortest, 2)
        self._units = next((i for i, row in enumerate(self.top[:5]) if self._has_values(row)), 0)

    def _has_values(self, row: Row) -> bool:
        """A row of units has none, except for a 1 that means a pure number."""
        values = [cell.strip() for cell in row if _is_value(cell)]
        return bool(values) and (set(values) != {"1"} or _is_data(row))

    @staticmethod
    def _filled(rows: Iterable[Row]) -> Iterator[Row]:
        return (row for row in rows if row and (row[0].strip() or "".join(row).strip()))

    def _fitted(self, row: Row, at: int) -> Row:
        width, filled = self._width, [cell.strip() for cell in row if cell.strip()]
        if self._is_header(row, at):
            pass
        elif filled[0].startswith("#") or (len(filled) == 1 and _WORDS.search(filled[0])):
            self.remarks[at] = f"a remark, {filled[0][:40]!r}"
        elif len(row) >= self._shortest and not "".join(row[width:]).strip():
            return (row + [""] * width)[:width]
        else:
            self.broken[at] = f"has {len(row)} cells, and the header has {width}"
        return [""] * width

    def _is_header(self, row: Row, at: int) -> bool:
        names, known = [x for x in _names(row) if x], [x for x in self._names if x]
        if names == known:
            self.remarks[at] = "the header again"
        elif len(set(names) & set(known)) > max(1, min(len(names), len(known)) // 2):
            if _is_data(row):
                return False
            raise DatasetError(
                f"row {at + 1} is another header, with the columns {', '.join(names[:12])}. "
                "Give each part a file of its own, or give all parts the same columns."
            )
        return names == known

    def _blank_remarks(self, rows: list[Row], start: int, is_last: bool) -> None:
        """Those that are as wide as data."""
        starts = {*self._names, *(f"{mark}{self._names[0]}" for mark in ("# ", "#", "\ufeff"))}
        starts.discard("")
        for index, row in enumerate(rows):
            if row[0] in starts or row[1] in starts or row[0][:2] == "# ":
                if self._is_header(row, start + index):
                    rows[index] = [""] * self._width
                elif row[0][:2] == "# ":
                    rows[index] = self._fitted(row, start + index)
        for index in range(self._units - start):
            self.remarks[index], rows[index] = "a row of units", [""] * self._width
        for index in reversed(range(len(rows)) if is_last else ()):
            label, *rest = [cell.strip(" :") for cell in rows[index] if cell.strip()] or [""]
            is_footer = _SUMMARY.fullmatch(label) if rest else _WORDS.search(label)
            if is_footer and not any(label in row for row in self.top[: start + index]):
                self.remarks[start + index] = f"a footer, {label[:40]!r}"
                rows[index] = [""] * self._width
            elif label:
                break

    def _drop_half_written(self, rows: list[Row]) -> None:
        """A last line with no ending may stop in the middle of its last number."""
        *others, last = (row[-1].strip() for row in rows)
        if _is_value(last) and len(others) >= 15 and len(last) < min(map(len, others)):
            rows[-1] = [*rows[-1][:-1], f"half written: {last}"]

    def _pieces(self) -> Iterator[pa.Array]:
        """A few rows at a time, end to end, so that few cells are ever Python objects."""
        size, start, width = max(16, _PIECE_CELLS // self._width), 0, self._width
        with closing(self._read()) as everything:
            data = self._filled(itertools.islice(everything, self._skip, None))
            rows = list(itertools.islice(data, size))
            while rows:
                following = list(itertools.islice(data, size))
                if len(following) < size:
                    rows, following = rows + following, []
                if set(map(len, rows)) != {width}:
                    numbered = enumerate(rows, start)
                    rows = [x if len(x) == width else self._fitted(x, at) for at, x in numbered]
                self._blank_remarks(rows, start, not following)
                if self._is_open and not following:
                    self._drop_half_written(rows)
                yield pa.array(list(itertools.chain.from_iterable(rows)), pa.string())
                start, rows = start + len(rows), following

    def batches(self, wanted: list[int], cells: int = _BATCH_CELLS) -> Iterator[list[pa.Array]]:
        count = -(max(cells, SAMPLE_ROWS * self._width) // -max(_PIECE_CELLS, 16 * self._width))
        pieces = self._pieces()
        while some := list(itertools.islice(pieces, count)):
            flat = trimmed(pa.concat_arrays(some))
            yield [pc.take(flat, np.arange(index, len(flat), self._width)) for index in wanted]


def _source(
    name: str, header: _Header, read: Callable[[], Rows], rows: int, is_open: bool = False
) -> Source:
    if len(header.names) < 2:
        raise DatasetError("no header was found. It needs a row with a name for each column.")
    below = _Body(header, read, is_open)
    sample = next(below.batches(list(range(len(header.names))), 0), [])
    notes = [f"The header is on line {header.row + 1}"] * bool(header.row)
    names = [header.names[0] or "index", *header.names[1:]]  # pandas and R leave it unnamed
    return Source(
        name, names, sample, rows, below.batches, None, notes, below.remarks, below.broken
    )


def _split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.expandtabs(1).strip().removeprefix("# ") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")


def _unswallowed(rows: Iterator[Row], separator: str, width: int) -> Iterator[Row]:
    """A quotation mark that is never closed would make one cell of all the lines after it."""
    line = 0
    try:
        for row in rows:
            line += 1
            if line != rows.line_num:  # type: ignore[attr-defined]
                inner = (part for cell in row for part in cell.splitlines()[1:] if "]" not in cell)
                if any(part.count(separator) >= width - 1 for part in inner):
                    raise csv.Error
                line = rows.line_num  # type: ignore[attr-defined]
            yield row
    except csv.Error as error:
        if "NUL" in str(error):  # before Python 3.11
            raise DatasetError(f"line {line + 1} has zero bytes. Remove it.") from None
        problem = f'a quotation mark (") near line {line} is not closed, so its cell has no end'
        raise DatasetError(f"{problem}. Close it or remove it.") from None


def csv_source(path: Path, settings: DatasetSettings) -> Source:
    import chardet

    def opened() -> io.BufferedReader:
        return io.BufferedReader(pa.input_stream(path, compression="detect"))

    def read() -> Rows:
        with io.TextIOWrapper(opened(), encoding, "backslashreplace", newline="") as file:
            rows = _split(file, separator)
            yield from _unswallowed(rows, separator, len(header.names))

    def header_with(separator: str) -> _Header:
        try:
            return _header(list(_split(lines, separator)), Expected(settings))
        except csv.Error:
            return _header([line.split(separator) for line in lines], Expected(settings))

    with opened() as file:
        start = file.read(_TOP_BYTES).replace(bytes(4), b"")  # as a loss of power leaves them
    encoding = settings.encoding or chardet.detect(start, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise DatasetError("it is not text. If it is a workbook, name it .xlsx.")
    with io.TextIOWrapper(opened(), encoding, "backslashreplace", newline="") as text:
        lines = list(itertools.islice(text, _TOP_ROWS))
    headers = {separator: header_with(separator) for separator in _SEPARATORS}
    separator = max(headers, key=lambda x: (headers[x].score, x != " " and len(headers[x].names)))
    header = headers[separator]
    line_bytes = len("".join(lines[-50:]).encode(encoding, "replace")) / max(1, len(lines[-50:]))
    with path.open("rb") as raw:
        raw.seek(max(0, (size := path.stat().st_size) - 4))
        is_ended = raw.read().rstrip(b"\0")[-1:] in b"\r\n"
    is_open = not is_ended and path.suffix not in (".gz", ".bz2", ".zst")
    source = _source(str(path), header, read, int(size / max(1, line_bytes)), is_open)
    source.separator = separator
    return source


def _text(cell: object) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):  # with a fourth decimal, the point cannot mark thousands
        text = repr(cell).removesuffix(".0")
        return text + "0" if re.match(DOUBTFUL, text) else text
    return str(cell)


def workbook_source(path: Path, settings: DatasetSettings) -> Source:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows_of(name: str, count: int | None = None) -> Rows:
        rows = sheets[name].to_python(skip_empty_area=False, nrows=count)
        return (list(map(_text, row)) for row in rows)

    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        if settings.sheet not in (None, *book.sheet_names):
            advice = suggest(str(settings.sheet), book.sheet_names)
            raise DatasetError(f"it has no sheet {settings.sheet!r}. {advice}")
        names = [settings.sheet] if settings.sheet else book.sheet_names
        with warnings.catch_warnings():  # about an argument that releases for Python 3.10 lack
            warnings.filterwarnings("ignore", ".*load_merged_cells", DeprecationWarning)
            sheets = {name: book.get_sheet_by_name(name) for name in names}
    except CalamineError as error:
        raise DatasetError(f"it cannot be read as a workbook. {error}") from None
    headers = {x: _header(list(rows_of(x, _TOP_ROWS)), Expected(settings)) for x in sheets}
    most = max(header.score[0] for header in headers.values())
    name, *others = (name for name, header in headers.items() if header.score[0] == most)
    if others and most > 0:
        problem = f"the sheets {', '.join(map(repr, [name, *others]))} all have these columns"
        raise DatasetError(f"{problem}. Set dataset.sheet to one, or join them in one table.")
    source = _source(str(path), headers[name], lambda: rows_of(name), sheets[name].height)
    source.notes += [f"The sheet {name!r} was read, of {len(sheets)}"] * (len(sheets) > 1)
    return source
