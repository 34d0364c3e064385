"""Tables whose columns have types: Parquet files, and pandas, Polars and Arrow tables."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rl_training.datasets.source import SAMPLE_ROWS, Source, trimmed

_BATCH_CELLS = 2**21


def _plain(cells: pa.Array) -> pa.Array:
    """One type for each kind of value."""
    if isinstance(cells, pa.ExtensionArray):
        return _plain(cells.storage)
    if pa.types.is_dictionary(cells.type):
        return _plain(cells.dictionary).take(cells.indices)
    if pa.types.is_nested(cells.type) or not re.search("string|binary", str(cells.type)):
        return cells
    try:
        return trimmed(cells.cast(pa.string()))  # older writers of Parquet store text as bytes
    except pa.ArrowException:
        return pa.nulls(len(cells))


def _leaves(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A field of a struct is a column, named like `obs.position`."""
    if pa.types.is_struct(cells.type):
        for part, values in zip(cells.type, cells.flatten(), strict=True):
            yield from _leaves(f"{name}.{part.name}", values)
    else:
        yield ("index" if name.startswith("__index_level_") else name.strip()), cells


def _source(name: str, rows: int, read: Callable[[int], Iterable[pa.RecordBatch]]) -> Source:
    def columns(batch: pa.RecordBatch) -> list[tuple[str, pa.Array]]:
        pairs = zip(batch.schema.names, batch.columns, strict=True)
        return [leaf for pair in pairs for leaf in _leaves(*pair)]

    def batches(wanted: list[int]) -> Iterator[list[pa.Array]]:
        for found in map(columns, read(max(SAMPLE_ROWS, _BATCH_CELLS // len(first)))):
            yield [_plain(found[index][1]) for index in wanted]

    first = next(map(columns, filter(len, read(SAMPLE_ROWS))), [])
    return Source(name, [x for x, _ in first], [_plain(x) for _, x in first], rows, batches)


def parquet_source(path: Path) -> Source:
    import pyarrow.parquet as pq

    def read(size: int) -> Iterator[pa.RecordBatch]:
        with path.open("rb") as file:
            yield from pq.ParquetFile(file).iter_batches(size, use_threads=False)

    with path.open("rb") as file:
        return _source(str(path), pq.ParquetFile(file).metadata.num_rows, read)


def _column(values: Any) -> pa.Array:
    """Python objects of several types, such as `Bad` among numbers, are read as their text."""
    if getattr(values, "ndim", 1) > 1:
        values = list(values.reshape(len(values), -1))
    if not isinstance(values, Iterable):
        raise pa.ArrowInvalid(f"A column needs a value for each row, and one is {values!r}.")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        plain = (x.tolist() if hasattr(x, "tolist") else x for x in values)
        return pa.array([None if x is None else str(x) for x in plain], pa.string())


def _arrow(table: Any) -> pa.Table:
    if isinstance(table, Mapping):
        columns = list(table.items())
    elif hasattr(table, "iloc"):  # the index of pandas often holds the time or the episode
        levels = [table.index.get_level_values(n) for n in range(table.index.nlevels)]
        levels = [x.to_timestamp() if hasattr(x, "to_timestamp") else x for x in levels]
        is_plain = table.index.name is None and np.array_equal(table.index, np.arange(len(table)))
        columns = [("index" if x.name is None else x.name, x) for x in levels if not is_plain]
        columns = [(name, x) for name, x in columns if name not in table.columns]
        columns += table.items()
    else:
        return pa.table(table)
    return pa.table([_column(x) for _, x in columns], names=[str(name) for name, _ in columns])


def frame_source(name: str, table: Any) -> Source:
    arrow = _arrow(table)
    top = arrow.slice(0, SAMPLE_ROWS).combine_chunks()
    whole = pa.concat_tables([top, arrow.slice(SAMPLE_ROWS)])
    return _source(name, len(whole), whole.to_batches)
