"""A vector of float32 as wide as this CPU's registers, as a type that kernels compute with.

Vectors take `+ - * /` and `< > ==`, with each other or with numbers. A comparison gives a mask
for `where`. NaN is never dropped by arithmetic, so a diverged network shows in its loss.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from rl_training.compiling import intrinsic, kernel

_features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = set(_features.split(","))
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 32 if {"+avx512f", "+neon"} & _FEATURES else 16

Vector = Any  # for annotations: vectors exist only inside kernels

INT32 = ir.IntType(32)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(INT32, LANES)


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, bits: int) -> None:
        super().__init__(f"{name}x{LANES}")
        self.bits = bits


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        element = ir.IntType(1) if kind.bits == 1 else ir.FloatType()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


_vector = _Lanes("float", 32)
_mask = _Lanes("mask", 1)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_INTEGERS, lanes))


def broadcast(builder: Any, number: Any) -> Any:
    single = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), number, INT32(0))
    return shuffle(builder, single, single, [0] * LANES)


def read(builder: Any, address: Any) -> Any:
    return builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=4)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, VECTOR.as_pointer()), align=4)


def _widen(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, _Lanes):
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code that applies `emit` to its arguments, with numbers first spread over all lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args, arguments, strict=True)
        return emit(builder, *(_widen(context, builder, kind, value) for kind, value in pairs))

    return generate


def _define(operation: Any, result: _Lanes, emit: Callable[..., Any]) -> None:
    def result_of(left: Any, right: Any) -> _Lanes | None:
        fit = all(kind == _vector or isinstance(kind, types.Number) for kind in (left, right))
        return result if fit and _vector in (left, right) else None

    type_callable(operation)(lambda context: result_of)
    for pair in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(operation, *pair)(_lanewise(emit))


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), _vector, _arithmetic(_instruction))
for _name, _symbol in {"lt": "<", "gt": ">", "eq": "=="}.items():
    _define(getattr(operator, _name), _mask, _comparison(_symbol))


def _call(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(VECTOR, [VECTOR])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, [value])

    return _lanewise(emit)


def address_of(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The address of `array[index]`, where those are an intrinsic's first two arguments."""
    (array_kind, index_kind, *_), (array, index, *_) = signature.args, arguments
    if isinstance(index_kind, types.BaseTuple):
        pairs = list(zip(index_kind, cgutils.unpack_tuple(builder, index), strict=True))
    else:
        pairs = [(index_kind, index)]
    indices = [context.cast(builder, value, kind, types.intp) for kind, value in pairs]
    view = context.make_array(array_kind)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_kind, view, indices)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The LANES numbers from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return read(builder, address_of(context, builder, signature, arguments))

    return _vector(array, index), generate


@intrinsic
def load_bytes(typing: Any, array: Any, index: Any) -> Any:
    """The LANES uint8 from `array[index]` on, as floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = address_of(context, builder, signature, arguments)
        address = builder.bitcast(address, ir.VectorType(ir.IntType(8), LANES).as_pointer())
        return builder.uitofp(builder.load(address, align=1), VECTOR)

    return _vector(array, index), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector, or a number LANES times, from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = address_of(context, builder, signature, arguments)
        write(builder, address, _widen(context, builder, value, arguments[2]))

    return types.none(array, index, value), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Begin to bring `array[index]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = address_of(context, builder, signature, arguments)
        kind = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, INT32(0), INT32(3), INT32(1)])  # read, keep, data

    return types.none(array, index), generate


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return _vector(number), _lanewise(lambda builder, value: value)


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return _vector(mask, chosen, otherwise), _lanewise(lambda builder, *args: builder.select(*args))


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    return _vector(value), _call("sqrt")


@intrinsic
def log(typing: Any, value: Any) -> Any:
    return _vector(value), _call("log")


@intrinsic
def floor(typing: Any, value: Any) -> Any:
    return _vector(value), _call("floor")


@intrinsic
def absolute(typing: Any, value: Any) -> Any:
    return _vector(value), _call("fabs")


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(builder: Any, sums: Any) -> Any:
        step = LANES // 2
        while step:
            partners = shuffle(builder, sums, sums, [lane ^ step for lane in range(LANES)])
            sums, step = builder.fadd(sums, partners), step // 2
        return builder.extract_element(sums, INT32(0))

    return types.float32(value), _lanewise(emit)


@intrinsic
def _power_of_two(typing: Any, exponent: Any) -> Any:
    def emit(builder: Any, whole: Any) -> Any:
        integers = builder.fptosi(whole, _INTEGERS)
        biased = builder.add(integers, ir.Constant(_INTEGERS, [127] * LANES))
        return builder.bitcast(builder.shl(biased, ir.Constant(_INTEGERS, [23] * LANES)), VECTOR)

    return _vector(exponent), _lanewise(emit)


@kernel
def clip(value: Vector, low: float, high: float) -> Vector:
    value = where(value < low, low, value)
    return where(value > high, high, value)


_LOG_2 = math.log(2)


@kernel
def exp(value: Vector) -> Vector:
    """e to the power of `value` clipped to ±30, which keeps slow denormals out of gradients."""
    value = clip(value, -30.0, 30.0)
    whole = floor(where(value == value, value, 0.0) * (1 / _LOG_2) + 0.5)
    x = value - whole * _LOG_2  # within ±0.35, where six Taylor terms reach float32's precision
    series = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return series * _power_of_two(whole)


@kernel
def tanh(value: Vector) -> Vector:
    return 1 - 2 / (exp(2 * value) + 1)


@kernel
def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return (count + LANES - 1) // LANES * LANES
