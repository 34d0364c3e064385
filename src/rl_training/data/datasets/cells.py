"""The cells of a CSV or Parquet file as arrays. DuckDB finds the dialect and reads the file."""

import contextlib
import glob
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import numpy as np

from rl_training.data.datasets.dataset import refusal
from rl_training.errors import ConfigError, suggest

_FORM = (
    "A CSV must be UTF-8, with one kind of line ending, and as many cells in each line as in its "
    "header. A line of spaces is one cell."
)
_TOP_ROWS = 100  # in which the header is looked for
_TRUE, _FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
# It asks for no extension from the network, and writes nothing beside the user's files.
_OPTIONS = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 2}
_NUMBER, _POINT, _COMMA, _THOUSANDS = 0, 1, 2, 4  # how a row's numbers are written


def spelled(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _trimmed(column: str) -> str:
    return f"nullif(trim(CAST({_quoted(column)} AS VARCHAR), ' \t\u00a0'), '')"


class Cells:
    """Rows that are wholly empty do not count. A cell that cannot be read comes back as NaN."""

    def __init__(self, path: Path, connection: duckdb.DuckDBPyConnection, known: str) -> None:
        """The header is the first row with a cell spelled as `known`, or else the fullest one."""
        self.name, self._connection = str(path), connection
        pattern = glob.escape(str(path.absolute()))
        if path.suffix.lower() in (".parquet", ".pq"):
            self._table = table = connection.read_parquet(pattern)
            header = table.columns
        else:
            table = connection.read_csv(pattern, header=False, all_varchar=True, comment="")
            top = [[(x or "").strip() for x in row] for row in table.limit(_TOP_ROWS).fetchall()]
            header = max(
                top or [[""] * len(table.columns)],
                key=lambda row: (spelled(known) in map(spelled, row), sum(map(bool, row))),
            )
            filled = " OR ".join(f"{_trimmed(name)} IS NOT NULL" for name in table.columns)
            self._table = table.limit(2**62 - 1, top.index(header) + 1 if top else 0).filter(filled)
        if len(header) < 2:
            raise refusal(self.name, f"no columns were found in it. {_FORM}")
        self.columns = [name for name in header if name]
        self._ids = dict(zip(header, table.columns, strict=True))
        self._types = dict(zip(header, map(str, table.types), strict=True))

    def column(self, name: str) -> str:
        """The file's own spelling."""
        alike = [column for column in self.columns if column == name]
        alike = alike or [column for column in self.columns if spelled(column) == spelled(name)]
        if not alike:
            advice = suggest(name, self.columns)
            raise refusal(self.name, f"it has no column {name!r}. {advice}".strip())
        if len(alike) > 1:
            raise refusal(self.name, f"it has more than one column named {name!r}.")
        return alike[0]

    def count_rows(self) -> int:
        return self._table.count("*").fetchall()[0][0]

    def _text(self, name: str) -> str:
        return _trimmed(self._ids[name])

    def _number(self, name: str, kind: str = "FLOAT") -> str:
        plain = f"TRY_CAST({_quoted(self._ids[name])} AS {kind})"
        if self._types[name] != "VARCHAR":
            return plain
        text = f"replace(replace({self._text(name)}, ',', '.'), '\u2212', '-')"
        return f"coalesce({plain}, TRY_CAST({text} AS {kind}))"

    def _flag(self, name: str) -> str:
        word = f"lower({self._text(name)})"
        words = f"CASE WHEN {word} IN {_TRUE} THEN 1 WHEN {word} IN {_FALSE} THEN 0 END"
        return f"coalesce({self._number(name)}, {words})"

    def _time(self, name: str) -> str:
        stamp = f"epoch(TRY_CAST({self._text(name)} AS TIMESTAMP))"
        return f"coalesce({self._number(name, 'DOUBLE')}, {stamp})"

    def _label(self, name: str) -> str:
        text = self._text(name)
        return f"CASE WHEN {text} IS NOT NULL THEN CAST(hash({text}) >> 12 AS DOUBLE) END"

    def _style(self, names: list[str]) -> str:
        """A comma before exactly three digits could also mark thousands."""
        texts = [self._text(name) for name in names if self._types[name] == "VARCHAR"]
        row = f"concat_ws(' ', '', {', '.join([*texts, repr('')])})"
        doubt = f"regexp_replace({row}, ' [-+]?[1-9]\\d{{0,2}},\\d{{3}}\\b', ' ', 'g')"
        comma = f"CASE WHEN contains({doubt}, ',') THEN {_COMMA} ELSE {_THOUSANDS} END"
        point = f"CASE WHEN contains({row}, '.') THEN {_POINT} ELSE {_NUMBER} END"
        return f"CAST({point} + CASE WHEN contains({row}, ',') THEN {comma} ELSE 0 END AS TINYINT)"

    def load(self, kinds: dict[str, str], decimal: str | None) -> None:
        """Parse these columns, each as a `number`, a `flag`, a `time` or a `label`."""
        forms: dict[str, Callable[[str], str]] = {"number": self._number, "flag": self._flag}
        forms |= {"time": self._time, "label": self._label}
        self._places = {name: f"c{number}" for number, name in enumerate(kinds)}
        self._numbers = [name for name, kind in kinds.items() if kind == "number"]
        parsed = [
            f"coalesce({forms[kind](name)}, 'NaN') AS {self._places[name]}"
            for name, kind in kinds.items()
        ]
        style = f"{self._style(self._numbers)} AS style"
        self._table.project(", ".join([*parsed, style])).create("parsed")
        self._require_one_decimal_mark(decimal)

    def _fetch(self, column: str) -> np.ndarray:
        return np.asarray(self._connection.table("parsed").project(column).fetchnumpy()[column])

    def values(self, name: str) -> np.ndarray:
        return self._fetch(self._places[name])

    def text(self, row: int, name: str) -> str | None:
        return self._table.project(self._text(name)).limit(1, row).fetchall()[0][0]

    def _first_with(self, mark: str, rows: np.ndarray) -> str:
        row = int(rows.argmax())
        texts = {name: self.text(row, name) or "" for name in self._numbers}
        name = next(name for name, text in texts.items() if mark in text)
        return f"row {row + 1}, column {name!r} has {texts[name]!r}"

    def _require_one_decimal_mark(self, decimal: str | None) -> None:
        styles = self._fetch("style")
        points, commas = styles & _POINT > 0, styles > _POINT
        if commas.any() and (points.any() or decimal == "."):
            other = self._first_with(".", points) if points.any() else "dataset.decimal is '.'"
            problem = f"{self._first_with(',', commas)}, but {other}"
        elif points.any() and decimal == ",":
            problem = f"{self._first_with('.', points)}, but dataset.decimal is ','"
        elif commas.any() and decimal is None and not (styles & _COMMA).any():
            problem = (
                f"{self._first_with(',', commas)}. If that is a decimal comma, set dataset.decimal"
            )
        else:
            return
        raise refusal(self.name, f"{problem}. Use one decimal mark, and none for thousands.")

    def bad_cell(self, row: int, name: str, wanted: str) -> ConfigError:
        text = self.text(row, name)
        problem = "is missing its value" if text is None else f"has {text!r}, which is not {wanted}"
        return refusal(self.name, f"row {row + 1}, column {name!r} {problem}.")


@contextlib.contextmanager
def opened(path: Path, known: str) -> Iterator[Cells]:
    try:
        with duckdb.connect(config=_OPTIONS) as connection:  # type: ignore[arg-type]
            connection.execute("SET enable_progress_bar = false")
            yield Cells(path, connection, known)
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("\nPossible")[0].split())[:400]
        form = "" if isinstance(error, duckdb.IOException) else f"{_FORM} "
        raise refusal(str(path), f"it cannot be read. {form}{cause}") from None
