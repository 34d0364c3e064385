"""A table as named Arrow columns, which come in batches, whatever held them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

SAMPLE_ROWS = 2_000
_TRIED = 40  # cells, for a guess about a column


@dataclass
class Source:
    """Rows count from 0 below the header, without empty ones. An empty cell is null."""

    name: str
    header: list[str]
    sample: list[pa.Array]  # the first rows of each column
    rows: int  # roughly
    batches: Callable[[list[int]], Iterator[list[pa.Array]]]  # of these columns, from the top
    separator: str | None = None  # of a CSV
    notes: list[str] = field(default_factory=list)  # on how the file was read
    # The cells of these rows are null. Both are complete once all batches were read.
    remarks: dict[int, str] = field(default_factory=dict)  # what each row that is not data is
    broken: dict[int, str] = field(default_factory=dict)  # what is wrong with each row of data


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type))


def is_list(cells: pa.Array) -> bool:
    kinds = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(kind(cells.type) for kind in kinds)


def as_text(cells: pa.Array) -> pa.Array:
    """Lists and structs have no text, and become null."""
    return (pa.nulls(len(cells)) if pa.types.is_nested(cells.type) else cells).cast(pa.string())


def trimmed(texts: pa.Array) -> pa.Array:
    """Without the spaces around each text, and null where nothing is left."""
    texts = pc.utf8_trim_whitespace(texts)
    empty = pc.equal(texts, "")
    return pc.if_else(empty, pa.scalar(None, pa.string()), texts) if empty.true_count else texts


def share_matching(cells: pa.Array, pattern: str) -> float:
    """Of some texts from all over `cells`, without the empty ones."""
    if not is_text(cells) or not len(filled := cells.drop_null()):
        return 0.0
    step = len(filled) // _TRIED + 1
    texts = filled[:: step + 1 - step % 2].to_pylist()  # odd, in case two kinds of row alternate
    return sum(map(bool, map(re.compile(pattern, re.IGNORECASE).search, texts))) / len(texts)
