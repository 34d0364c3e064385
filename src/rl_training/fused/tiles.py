"""LLVM code for matrix products, a tile of registers at a time. `matmul.py` has the kernels."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rl_training.fused.simd import LANES, REGISTERS, VECTOR, broadcast, read, shuffle, write

# What happens to a product as it is stored. `extra` is the operand of that name.
PLAIN = 0
BIAS = 1  # add extra[row, 0]
BIAS_RELU = 2
GATED = 3  # zero where extra[row, column] is not positive: the gradient of a ReLU
ADDED = 4  # add it to what is there

# The sums of a full tile, one row of the right operand and one broadcast fill the registers.
_TILE_ROWS = (6, 4, 2, 1)
_TILE_VECTORS = 4 if REGISTERS == 32 else 2
DOT_TILE = (4, 6) if REGISTERS == 32 else (3, 4)

MATRIX = types.Array(types.float32, 2, "A")
INDEX = ir.IntType(64)
_ZEROS = ir.Constant(VECTOR, [0.0] * LANES)


class Strided:
    """A matrix while code is written for it."""

    def __init__(self, context: Any, builder: Any, value: Any) -> None:
        view = context.make_array(MATRIX)(context, builder, value)
        self._builder, self._data = builder, view.data
        self.rows, self.columns = cgutils.unpack_tuple(builder, view.shape)
        strides = cgutils.unpack_tuple(builder, view.strides)
        self._row_step, self._column_step = (builder.ashr(n, INDEX(2)) for n in strides)

    def element(self, row: Any, column: Any) -> Any:
        return self.at(row, self._builder.mul(column, self._column_step))

    def at(self, row: Any, column: Any) -> Any:
        """The address of an element, where columns are adjacent."""
        start = self._builder.gep(self._data, [self._builder.mul(row, self._row_step)])
        return self._builder.gep(start, [column])


class Patches:
    """An image of vectors, seen as a matrix with a row for each tap of a filter and a vector of
    columns for each of its positions. The value is (image, tap offsets, position offsets).
    """

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        parts = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        image, taps, positions = (context.make_array(k)(context, builder, v) for k, v in parts)
        self._builder, self._data = builder, image.data
        self._taps, self._positions = taps.data, positions.data
        self.rows, self.columns = taps.nitems, builder.mul(positions.nitems, INDEX(LANES))

    def at(self, row: Any, column: Any) -> Any:
        builder, address = self._builder, self._data
        position = builder.udiv(column, INDEX(LANES))
        for table, index in ((self._taps, row), (self._positions, position)):
            offset = builder.load(builder.gep(table, [index]))
            address = builder.gep(address, [builder.mul(offset, INDEX(LANES))])
        return address


def _zeroed_sums(builder: Any, rows: int, columns: int) -> list[list[Any]]:
    return [
        [cgutils.alloca_once_value(builder, _ZEROS) for _ in range(columns)] for _ in range(rows)
    ]


def _add_product(builder: Any, cell: Any, a: Any, b: Any) -> None:
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(cell), product, flags=["contract"]), cell)


def _write_tile(
    builder: Any, operands: list[Any], finish: Any, rows: list[Any], columns: list[Any]
) -> None:
    out, left, right, extra = operands
    sums = _zeroed_sums(builder, len(rows), len(columns))
    with cgutils.for_range(builder, left.columns) as loop:
        vectors = [read(builder, right.at(loop.index, column)) for column in columns]
        for row, row_sums in zip(rows, sums, strict=True):
            factor = broadcast(builder, builder.load(left.element(row, loop.index)))
            for vector, cell in zip(vectors, row_sums, strict=True):
                _add_product(builder, cell, factor, vector)

    cells = [
        (row, column, sums[i][j]) for i, row in enumerate(rows) for j, column in enumerate(columns)
    ]

    def finish_is(mode: int) -> Any:
        return builder.icmp_signed(
            "==", INDEX(finish) if isinstance(finish, int) else finish, INDEX(mode)
        )

    with builder.if_then(builder.or_(finish_is(BIAS), finish_is(BIAS_RELU))):
        lowest = builder.select(finish_is(BIAS), ir.FloatType()(-np.inf), ir.FloatType()(0))
        lowest = broadcast(builder, lowest)
        biases = {
            id(row): broadcast(builder, builder.load(extra.at(row, INDEX(0)))) for row in rows
        }
        for row, _, cell in cells:
            value = builder.fadd(builder.load(cell), biases[id(row)])
            builder.store(
                builder.select(builder.fcmp_ordered(">", lowest, value), lowest, value), cell
            )
    with builder.if_then(finish_is(GATED)):
        for row, column, cell in cells:
            active = builder.fcmp_ordered(">", read(builder, extra.at(row, column)), _ZEROS)
            builder.store(builder.select(active, builder.load(cell), _ZEROS), cell)
    addresses = [out.at(row, column) for row, column, _ in cells]
    for address, (_, _, cell) in zip(addresses, cells, strict=True):
        value = builder.load(cell)
        added = isinstance(finish, int) and finish == ADDED  # one at a time: patches overlap
        write(builder, address, builder.fadd(read(builder, address), value) if added else value)


def write_product(builder: Any, operands: list[Any], finish: Any) -> None:
    """`out = left @ right` for the operands (out, left, right, extra), in the largest tiles that
    fit, a panel of columns at a time. `finish` may be known only at run time, unless it is ADDED.
    """
    builder.function.attributes.add("noinline")
    out = operands[0]

    def tiles(done: Any, size: int, end: Any) -> Any:
        last = builder.sub(end, INDEX(size - 1))
        return cgutils.for_range_slice(builder, builder.load(done), last, INDEX(size))

    columns_done = cgutils.alloca_once_value(builder, INDEX(0))
    for vectors in range(_TILE_VECTORS, 0, -1):
        with tiles(columns_done, vectors * LANES, out.columns) as (column, _):
            columns = [builder.add(column, INDEX(j * LANES)) for j in range(vectors)]
            rows_done = cgutils.alloca_once_value(builder, INDEX(0))
            for height in _TILE_ROWS:
                with tiles(rows_done, height, out.rows) as (row, _):
                    rows = [builder.add(row, INDEX(i)) for i in range(height)]
                    _write_tile(builder, operands, finish, rows, columns)
                    builder.store(builder.add(row, INDEX(height)), rows_done)
            builder.store(builder.add(column, INDEX(vectors * LANES)), columns_done)


def _lane_totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """Each vector's sum, adding up LANES of them at once."""
    evens, odds = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))
    totals = []
    for start in range(0, len(vectors), LANES):
        group = vectors[start : start + LANES]
        count = len(group)
        for _ in range(LANES.bit_length() - 1):
            group = [
                builder.fadd(shuffle(builder, a, b, evens), shuffle(builder, a, b, odds))
                for a, b in zip(group[::2], [*group[1::2], _ZEROS], strict=False)
            ]
        totals += [builder.extract_element(group[0], ir.IntType(32)(i)) for i in range(count)]
    return totals


def write_dots(
    builder: Any, out: Strided, left: Strided, right: Patches, row: Any, column: Any
) -> None:
    """Add one DOT_TILE of `left @ right.T` to `out`. Lines past its edge add nothing."""

    def lines(first: Any, count: int, end: Any) -> list[tuple[Any, Any]]:
        wanted = [builder.add(first, INDEX(i)) for i in range(count)]
        inside = [builder.icmp_signed("<", line, end) for line in wanted]
        return [(builder.select(ok, n, first), ok) for n, ok in zip(wanted, inside, strict=True)]

    rows, columns = lines(row, DOT_TILE[0], out.rows), lines(column, DOT_TILE[1], out.columns)
    sums = _zeroed_sums(builder, *DOT_TILE)
    with cgutils.for_range_slice(builder, INDEX(0), right.columns, INDEX(LANES)) as (at, _):
        factors = [read(builder, left.at(line, at)) for line, _ in rows]
        for j, (line, _) in enumerate(columns):
            vector = read(builder, right.at(line, at))
            for i, factor in enumerate(factors):
                _add_product(builder, sums[i][j], factor, vector)
    totals = iter(_lane_totals(builder, [builder.load(cell) for cells in sums for cell in cells]))
    for i, row_inside in rows:
        for j, column_inside in columns:
            share = builder.select(
                builder.and_(row_inside, column_inside), next(totals), ir.FloatType()(0)
            )
            address = out.at(i, j)
            builder.store(builder.fadd(builder.load(address), share), address)


def write_transposed_block(
    builder: Any, out: Strided, source: Strided, row: Any, column: Any
) -> None:
    half = LANES // 2
    low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    high = [lane + half for lane in low]
    block = [read(builder, source.at(builder.add(row, INDEX(i)), column)) for i in range(LANES)]
    for _ in range(LANES.bit_length() - 1):  # log2(LANES) riffle shuffles transpose a block
        block = [
            shuffle(builder, block[i], block[i + half], lanes)
            for i in range(half)
            for lanes in (low, high)
        ]
    for i, vector in enumerate(block):
        write(builder, out.at(builder.add(column, INDEX(i)), row), vector)
