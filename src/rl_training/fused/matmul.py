"""Matrix products, a tile of registers at a time, with bias and ReLU folded in.

A matrix here is a 2-D float32 array with any strides. Results and right-hand operands need
adjacent columns, and room for them in whole vectors.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rl_training.compiling import intrinsic, kernel
from rl_training.fused.simd import LANES, REGISTERS, VECTOR, broadcast, read, shuffle, write

# What happens to a product before it is stored. `extra` is `matmul`'s argument of that name.
PLAIN = 0
BIAS = 1  # add extra[row, 0]
BIAS_RELU = 2
GATED = 3  # zero where extra[row, column] is not positive: the gradient of a ReLU

# The sums of a full tile, one row of the right operand and one broadcast fill the registers.
_TILE_ROWS = (6, 4, 1)
_TILE_VECTORS = 4 if REGISTERS == 32 else 2

_MATRIX = types.Array(types.float32, 2, "A")
_INDEX = ir.IntType(64)
_ZEROS = ir.Constant(VECTOR, [0.0] * LANES)


@intrinsic
def matrix(typing: Any, array: Any, offset: Any, shape: Any, steps: Any) -> Any:
    """A matrix over `array`'s memory from `offset` on. Offset and steps count numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(_MATRIX)(context, builder)
        strides = [builder.mul(n, _INDEX(4)) for n in cgutils.unpack_tuple(builder, arguments[3])]
        context.populate_array(
            view,
            data=builder.gep(source.data, [arguments[1]]),
            shape=arguments[2],
            strides=strides,
            itemsize=_INDEX(4),
            meminfo=None,
        )
        return view._getvalue()

    pair = types.UniTuple(types.intp, 2)
    return _MATRIX(array, types.intp, pair, pair), generate


class _Operand:
    """A matrix while code is written for it."""

    def __init__(self, context: Any, builder: Any, value: Any) -> None:
        view = context.make_array(_MATRIX)(context, builder, value)
        self._builder = builder
        self._data = view.data
        self.rows, self.columns = cgutils.unpack_tuple(builder, view.shape)
        strides = cgutils.unpack_tuple(builder, view.strides)
        self._row_step, self._column_step = (builder.ashr(n, _INDEX(2)) for n in strides)

    def element(self, row: Any, column: Any) -> Any:
        return self.along(row, self._builder.mul(column, self._column_step))

    def along(self, row: Any, offset: Any) -> Any:
        start = self._builder.gep(self._data, [self._builder.mul(row, self._row_step)])
        return self._builder.gep(start, [offset])


def _write_tile(
    builder: Any, operands: list[_Operand], finish: Any, rows: list[Any], columns: list[Any]
) -> None:
    out, left, right, extra = operands
    sums = [[cgutils.alloca_once(builder, VECTOR) for _ in columns] for _ in rows]
    cells = [
        (row, column, sums[i][j]) for i, row in enumerate(rows) for j, column in enumerate(columns)
    ]
    for *_, cell in cells:
        builder.store(_ZEROS, cell)

    with cgutils.for_range(builder, left.columns) as loop:
        vectors = [read(builder, right.along(loop.index, column)) for column in columns]
        for row, row_sums in zip(rows, sums, strict=True):
            factor = broadcast(builder, builder.load(left.element(row, loop.index)))
            for vector, cell in zip(vectors, row_sums, strict=True):
                product = builder.fmul(factor, vector, flags=["contract"])
                builder.store(builder.fadd(builder.load(cell), product, flags=["contract"]), cell)

    def finish_is(mode: int) -> Any:
        return builder.icmp_signed("==", finish, _INDEX(mode))

    with builder.if_then(builder.or_(finish_is(BIAS), finish_is(BIAS_RELU))):
        lowest = builder.select(finish_is(BIAS), ir.FloatType()(-np.inf), ir.FloatType()(0))
        lowest = broadcast(builder, lowest)
        for row, _, cell in cells:
            bias = broadcast(builder, builder.load(extra.along(row, _INDEX(0))))
            value = builder.fadd(builder.load(cell), bias)
            builder.store(
                builder.select(builder.fcmp_ordered(">", lowest, value), lowest, value), cell
            )
    with builder.if_then(finish_is(GATED)):
        for row, column, cell in cells:
            active = builder.fcmp_ordered(">", read(builder, extra.along(row, column)), _ZEROS)
            builder.store(builder.select(active, builder.load(cell), _ZEROS), cell)
    for row, column, cell in cells:
        write(builder, out.along(row, column), builder.load(cell))


def _write_product(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Cover the result with the largest tiles that fit, a panel of columns at a time."""
    *matrices, finish = arguments
    operands = [_Operand(context, builder, value) for value in matrices]
    out = operands[0]

    def tiles(done: Any, size: int, end: Any) -> Any:
        last = builder.sub(end, _INDEX(size - 1))
        return cgutils.for_range_slice(builder, builder.load(done), last, _INDEX(size))

    columns_done = cgutils.alloca_once_value(builder, _INDEX(0))
    for vectors in range(_TILE_VECTORS, 0, -1):
        with tiles(columns_done, vectors * LANES, out.columns) as (column, _):
            columns = [builder.add(column, _INDEX(j * LANES)) for j in range(vectors)]
            rows_done = cgutils.alloca_once_value(builder, _INDEX(0))
            for height in _TILE_ROWS:
                with tiles(rows_done, height, out.rows) as (row, _):
                    rows = [builder.add(row, _INDEX(i)) for i in range(height)]
                    _write_tile(builder, operands, finish, rows, columns)
                    builder.store(builder.add(row, _INDEX(height)), rows_done)
            builder.store(builder.add(column, _INDEX(vectors * LANES)), columns_done)


@intrinsic
def _product(typing: Any, out: Any, left: Any, right: Any, extra: Any, finish: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")
        _write_product(context, builder, signature, arguments)

    return types.none(_MATRIX, _MATRIX, _MATRIX, _MATRIX, types.intp), generate


@kernel
def matmul(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, extra: np.ndarray, finish: int
) -> None:
    """`out = left @ right`, finished as `finish` says."""
    _product(out, left, right, extra, finish)


@intrinsic
def _transpose_block(typing: Any, out: Any, source: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, source = (_Operand(context, builder, value) for value in arguments[:2])
        row, column = arguments[2:]
        half = LANES // 2
        low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        high = [lane + half for lane in low]
        block = [
            read(builder, source.along(builder.add(row, _INDEX(i)), column)) for i in range(LANES)
        ]
        for _ in range(LANES.bit_length() - 1):  # log2(LANES) riffle shuffles transpose a block
            block = [
                shuffle(builder, block[i], block[i + half], lanes)
                for i in range(half)
                for lanes in (low, high)
            ]
        for i, vector in enumerate(block):
            write(builder, out.along(builder.add(column, _INDEX(i)), row), vector)

    return types.none(_MATRIX, _MATRIX, types.intp, types.intp), generate


@kernel
def transpose(out: np.ndarray, source: np.ndarray) -> None:
    """`out = source.T` in whole blocks, so both need room up to the next multiple of LANES."""
    for row in range(0, source.shape[0], LANES):
        for column in range(0, source.shape[1], LANES):
            _transpose_block(out, source, row, column)
