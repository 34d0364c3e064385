"""Matrix products, with bias and ReLU folded in.

A matrix here is a 2-D float32 array with any strides. Results and right-hand operands need
adjacent columns, and room for them in whole vectors. `patches` are as for `tiles.Patches`.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from rl_training.compiling import intrinsic, kernel
from rl_training.fused.simd import LANES
from rl_training.fused.tiles import (
    ADDED,
    BIAS_RELU,
    DOT_TILE,
    INDEX,
    MATRIX,
    Patches,
    Strided,
    write_dots,
    write_product,
    write_transposed_block,
)

PatchArrays = tuple[np.ndarray, np.ndarray, np.ndarray]


@intrinsic
def matrix(typing: Any, array: Any, offset: Any, shape: Any, steps: Any) -> Any:
    """A matrix over `array`'s memory from `offset` on. Offset and steps count numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(MATRIX)(context, builder)
        strides = [builder.mul(n, INDEX(4)) for n in cgutils.unpack_tuple(builder, arguments[3])]
        context.populate_array(
            view,
            data=builder.gep(source.data, [arguments[1]]),
            shape=arguments[2],
            strides=strides,
            itemsize=INDEX(4),
            meminfo=None,
        )
        return view._getvalue()

    pair = types.UniTuple(types.intp, 2)
    return MATRIX(array, types.intp, pair, pair), generate


def _operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Matrices and patches as objects that write their addresses. Numbers stay as they are."""

    def operand(kind: Any, value: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return Patches(context, builder, kind, value)
        return Strided(context, builder, value) if kind == MATRIX else value

    return list(map(operand, signature.args, arguments))


@intrinsic
def _product(typing: Any, out: Any, left: Any, right: Any, extra: Any, finish: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> None:
        *operands, mode = _operands(context, builder, *call)
        fixed = ADDED if out != MATRIX else BIAS_RELU if right != MATRIX else None
        write_product(builder, operands, mode if fixed is None else fixed)

    return types.none(out, left, right, extra, types.intp), generate


@intrinsic
def _dots(typing: Any, out: Any, left: Any, patches: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> None:
        write_dots(builder, *_operands(context, builder, *call))

    return types.none(out, left, patches, types.intp, types.intp), generate


@intrinsic
def _transpose_block(typing: Any, out: Any, source: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> None:
        write_transposed_block(builder, *_operands(context, builder, *call))

    return types.none(out, source, types.intp, types.intp), generate


@kernel
def matmul(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, extra: np.ndarray, finish: int
) -> None:
    """`out = left @ right`, finished as one of the modes in `tiles.py`."""
    _product(out, left, right, extra, finish)


@kernel
def convolve(out: np.ndarray, left: np.ndarray, patches: PatchArrays, bias: np.ndarray) -> None:
    """`out = relu(left @ patches + bias)`."""
    _product(out, left, patches, bias, BIAS_RELU)


@kernel
def spread(patches: PatchArrays, left: np.ndarray, right: np.ndarray) -> None:
    """`patches += left @ right`."""
    _product(patches, left, right, left, ADDED)


@kernel
def correlate(out: np.ndarray, left: np.ndarray, patches: PatchArrays) -> None:
    """`out += left @ patches.T`."""
    for column in range(0, out.shape[1], DOT_TILE[1]):
        for row in range(0, out.shape[0], DOT_TILE[0]):
            _dots(out, left, patches, row, column)


@kernel
def transpose(out: np.ndarray, source: np.ndarray) -> None:
    """`out = source.T` in whole blocks, so both need room up to the next multiple of LANES."""
    for row in range(0, source.shape[0], LANES):
        for column in range(0, source.shape[1], LANES):
            _transpose_block(out, source, row, column)
