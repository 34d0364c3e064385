"""A column's cells as numbers. What a mark means is decided from whole columns, never a cell."""

import contextlib
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_training.datasets.source import is_list, is_text, share_matching, trimmed

_ON = "true t yes y on open opened running run active enabled wahr ja ein vrai oui verdadero sí"
_OFF = "false f no n off closed close stopped stop inactive disabled falsch nein aus faux non falso"
SWITCHES = dict.fromkeys(_ON.split(), "1") | dict.fromkeys(_OFF.split(), "0")
DOUBTFUL = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # the mark could be for decimals or for thousands

_PLAIN = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_LIST = r"^([\w.]+\()?\[|^\([^()]*,\s"
_WRAPPING = r"dtype=[\w.]+|device='[^']*'|grad_fn=<\w+>|[A-Za-z_][\w.]*\(|[\[\](),;]"
_SCALAR = re.compile(r"""[A-Za-z_][\w.]*\(([^,()]*)(?:, *\w+=.*)?\)|="(.*)"|'(.*)""")
_DRESSED = re.compile(
    r"(?P<sign>[-+(]?)(?P<currency>[$€£¥]?) ?(?P<late_sign>-?)"
    r"(?P<whole>\d{1,3}(?P<group>[.,' ])(?:\d{2,3}(?P=group))*\d{3}(?!\d)|\d+)"
    r"(?P<fraction>[.,]\d*)?(?P<exponent>[eE][-+]?\d+)?(?P<minus>-?)"
    r" ?(?P<unit>(?:[^\W\d_]|[°%$€£¥])[^\s()]{0,9})?(?P<bracket>\)?)"
)
_SIGNS = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_SIGNS |= {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width digits and signs
_OTHER = {".": ",", ",": "."}
_EXAMPLES = 1_000  # unread cells whose text is kept for messages
_POINT, _COMMA, _SWITCH, _UNIT = 1, 2, 3, 4  # why a cell's value is not settled yet


class Cell(NamedTuple):
    row: int
    text: str


class DoubtError(Exception):
    """A cell could be read in two ways, or is one of many that cannot be read."""

    def __init__(self, cell: Cell, problem: str) -> None:
        self.cell, self.problem = cell, problem


def as_floats(cells: pa.Array) -> np.ndarray:
    """Null becomes NaN."""
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _as_flags(cells: pa.Array) -> np.ndarray:
    return cells.fill_null(False).to_numpy(zero_copy_only=False)


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _as_lists(cells: pa.Array) -> pa.Array:
    """Lists of lists become one, and so does the text of a list, an array or a tensor."""
    if is_text(cells):
        return pc.utf8_split_whitespace(trimmed(pc.replace_substring_regex(cells, _WRAPPING, " ")))
    while is_list(cells) and is_list(inner := cells.flatten()):
        rows, items = (np.append(0, _lengths(x).cumsum()) for x in (cells, inner))
        cells = pa.LargeListArray.from_arrays(items[rows], inner.flatten())
    return cells


def list_width(sample: pa.Array) -> int | None:
    """How many numbers most cells have, if they are lists."""
    if not is_list(sample) and share_matching(sample, _LIST) <= 0.5:
        return None
    lengths = Counter(filter(None, pc.list_value_length(_as_lists(sample)).to_pylist()))
    return max(lengths, key=lengths.__getitem__, default=1)


class Numbers:
    """Takes a column batch by batch. A cell that holds no number becomes NaN."""

    def __init__(self, dtype: type, width: int | None = None) -> None:
        self._dtype, self.width, self._size = dtype, width, 0
        self._values = bytearray()  # which grows in place
        self._unsettled: list[tuple[int, np.ndarray]] = []  # where a batch starts, and its reasons
        self._first: dict[int, Cell] = {}  # for each reason
        self._grouped = self._hundreds = False  # whether it has 1,234.5, and 950
        self._garbled: list[Cell] = []  # begins like a number, and is none
        self._units: Counter[str] = Counter()
        self.proofs: dict[str, Cell] = {}  # for each decimal mark, a cell that leaves no doubt
        self.unread: dict[int, str] = {}  # the text of the first rows with words for a number

    def add(self, cells: pa.Array) -> None:
        if self.width is None:
            values = self._read(cells)
        else:
            lengths = _lengths(lists := _as_lists(cells))
            for index in np.flatnonzero((lengths != self.width) & (lengths > 0))[:_EXAMPLES]:
                text = f"{lengths[index]} values in place of {self.width}"
                self._garbled.append(Cell(self._size // self.width + int(index), text))
                self.unread[self._garbled[-1].row] = text
            starts = np.repeat(lengths.cumsum() - lengths, self.width)
            places = starts + np.tile(np.arange(self.width), len(lists))
            skipped = np.repeat(lengths != self.width, self.width)
            values = self._read(lists.flatten().take(pa.array(places, mask=skipped)))
        with np.errstate(over="ignore"):
            self._values += values.astype(self._dtype).tobytes()
        self._size += len(values)

    def _cell(self, cells: pa.Array, index: int | np.integer) -> Cell:
        return Cell((self._size + int(index)) // (self.width or 1), str(cells[index].as_py()))

    def _read(self, cells: pa.Array) -> np.ndarray:
        if pa.types.is_duration(cells.type):
            return as_floats(cells.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6
        if pa.types.is_temporal(cells.type):
            cells = cells.cast(pa.string())
        if not is_text(cells):
            return as_floats(cells)
        if "." in self.proofs or self.width or not pc.match_substring(cells, ".").true_count:
            with contextlib.suppress(pa.ArrowInvalid):
                values = as_floats(cells)
                self._hundreds = self._hundreds or bool((np.abs(values) >= 100).any())
                return values
        return self._read_text(cells)

    def _read_text(self, cells: pa.Array) -> np.ndarray:
        reasons, texts = np.zeros(len(cells), np.int8), cells
        odd = pc.invert(pc.match_substring_regex(cells, _PLAIN)).fill_null(False)
        if odd.true_count:
            places, coded = np.flatnonzero(_as_flags(odd)), cells.filter(odd).dictionary_encode()
            plain, why = zip(*map(self._undressed, coded.dictionary.to_pylist()), strict=True)
            replaced = pa.array(plain, pa.string()).take(coded.indices)
            texts = pc.replace_with_mask(cells, odd, replaced)
            reasons[places] = np.array(why)[coded.indices.to_numpy()]
            self._note_unread(cells, places[_as_flags(replaced.is_null())])
        doubtful = _as_flags(pc.match_substring_regex(texts, DOUBTFUL)) & (not self.width)
        values, unmarked = as_floats(pc.replace_substring(texts, ",", ".")), ~doubtful
        for mark, reason in ((".", _POINT), (",", _COMMA)):
            marked = _as_flags(pc.match_substring(texts, mark))
            if (sure := marked & ~doubtful).any():
                self.proofs.setdefault(mark, self._cell(cells, sure.argmax()))
            if mark not in self.proofs:
                reasons[marked & doubtful] += 8 * reason
            unmarked &= ~marked
        self._hundreds = self._hundreds or bool((np.abs(values[unmarked]) >= 100).any())
        if reasons.any():
            self._unsettled.append((self._size, reasons))
            for reason in (_POINT, _COMMA, _SWITCH, _UNIT):
                if (found := _has(reasons, reason)).any():
                    self._first.setdefault(reason, self._cell(cells, found.argmax()))
        return values

    def _note_unread(self, cells: pa.Array, places: np.ndarray) -> None:
        numeric = pc.match_substring_regex(cells.take(places), r"^[-+<>~]? ?[.,]?\d[^#]*$")
        self._garbled += [self._cell(cells, x) for x in places[_as_flags(numeric)][:_EXAMPLES]]
        for index in places[: max(0, _EXAMPLES - len(self.unread))]:
            self.unread.setdefault(*self._cell(cells, index))

    def _undressed(self, text: str) -> tuple[str | None, int]:
        """The bare number, without marks for thousands, and what is left to settle about it."""
        text = text.translate(_SIGNS)
        if scalar := _SCALAR.fullmatch(text):
            text = scalar[scalar.lastindex or 0]
        if switch := SWITCHES.get(text.casefold()):
            return switch, _SWITCH
        if re.match(_PLAIN, text, re.ASCII):
            return text, 0
        parts = _DRESSED.fullmatch(text)
        if not parts or (parts["sign"] == "(") != bool(parts["bracket"]):
            return None, 0
        whole, group, fraction = parts["whole"], parts["group"], parts["fraction"] or ""
        if group in _OTHER and (fraction or whole.count(group) > 1):
            if fraction.startswith(group):
                return None, 0
            whole, fraction = whole.replace(group, ""), fraction or _OTHER[group]
            self._grouped = True
        elif group not in _OTHER:
            whole = whole.replace(group or " ", "")
        negative = parts["sign"] in ("-", "(") or parts["late_sign"] or parts["minus"]
        plain = f"{'-' if negative else ''}{whole}{fraction}{parts['exponent'] or ''}"
        if unit := parts["currency"] + (parts["unit"] or ""):
            self._units[unit] += 1
        return plain if plain.isascii() else None, _UNIT if unit else 0

    def _where(self, reason: int) -> np.ndarray:
        found = np.zeros(self._size, bool)
        for start, reasons in self._unsettled:
            found[start : start + len(reasons)] = _has(reasons, reason)
        return found

    def _decimal_mark(self, given: str | None, others: set[str], separator: str | None) -> str:
        """`others` are the marks that the table's columns leave no doubt about."""
        for mark, cell in self.proofs.items():
            if given == _OTHER[mark]:
                raise DoubtError(cell, f"but dataset.decimal is {given!r}")
        if len(self.proofs) > 1:
            first, second = sorted(self.proofs.values())
            problem = f"but row {first.row + 1} has {first.text!r}. Use one decimal mark"
            raise DoubtError(second, problem)
        for mark, reason in ((".", _POINT), (",", _COMMA)) if given is None else ():
            if reason not in self._first or mark in self.proofs or (self.proofs and self._grouped):
                continue
            # Beside 20,5 a writer that marked thousands would have given 1.030 its decimals too.
            if not self.proofs and len(others) == 1:
                return next(iter(others))
            if self.proofs or mark == "," or separator in (";", "\t") or self._hundreds or others:
                problem = f"where {mark!r} could mark decimals or thousands"
                advice = "Set dataset.decimal to '.' or ',' to say which is the decimal mark"
                raise DoubtError(self._first[reason], f"{problem}. {advice}")
        return given or next(iter(self.proofs), ".")

    def _discard(self, values: np.ndarray, reason: int) -> int:
        self.unread.setdefault(*self._first[reason])
        values[where := self._where(reason)] = np.nan
        return int(where.sum())

    def settled(self, decimal: str | None, others: set[str], separator: str | None) -> np.ndarray:
        """(rows,), or (rows, width) for lists. Call it once, after the last batch."""
        values: np.ndarray = np.frombuffer(self._values, self._dtype)
        thousands = _COMMA if self._decimal_mark(decimal, others, separator) == "." else _POINT
        if thousands in self._first:
            where = self._where(thousands)
            values[where] = np.round(values[where].astype(float) * 1_000)
        if _SWITCH in self._first and (np.isfinite(values) & (values != 0) & (values != 1)).any():
            self._discard(values, _SWITCH)
        garbled, count = self._garbled[:1], len(self._garbled)
        if "%" in self._units:
            problem = "which could stand for that number or a hundredth of it. Save plain numbers"
            raise DoubtError(self._first[_UNIT], problem)
        if len(self._units) > 1 or (self._units and (abs(values[~self._where(_UNIT)]) > 0).any()):
            garbled, count = [*garbled, self._first[_UNIT]], count + self._discard(values, _UNIT)
        if count > min(max(2, len(values) // (self.width or 1) // 100), _EXAMPLES - 1):
            problem = "and more cells of that column cannot be read as numbers in one unit"
            raise DoubtError(min(garbled), f"{problem}. Save plain numbers")
        return values if self.width is None else values.reshape(-1, self.width)


def _has(reasons: np.ndarray, reason: int) -> np.ndarray:
    """A doubtful mark is in the high bits, because a cell with a unit can have one too."""
    return reasons >> 3 == reason if reason in (_POINT, _COMMA) else reasons & 7 == reason


def holds_numbers(sample: pa.Array) -> bool:
    """Whether a column's words, if it has any, stand for missing readings or for on and off."""
    if pa.types.is_nested(sample.type):
        return not re.search("string|binary|struct|map", str(sample.type))
    if not is_text(sample) or sample.null_count == len(sample) or list_width(sample):
        return True
    return share_matching(sample, rf"^[-+\u2212(.,$€£]*\d|^({'|'.join(SWITCHES)})$|\(\S*\d") > 0.3
