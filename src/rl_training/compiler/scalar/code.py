"""Writes the instructions of a function on scalars and strided arrays, for `inliner.py`.

Sizes, strides, addresses and the numbers in attributes are read from a table at each call, so
objects of any size share one piece of machine code.
"""

import ctypes
import itertools
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_training.compiler.ir.elements import BOOL, F32, F64, I32, I64, U8
from rl_training.compiler.targets.llvm.builder import POINTER, PREFIX, Register, constant

_KINDS = {"float32": F32, "float64": F64, "int64": I64, "int32": I32, "uint8": U8, "bool": U8}
_KINDS["uint32"] = I32
_HEADER = object.__basicsize__  # of any object. It ends with the object's type
_AXES, _SHAPE, _STRIDES, _DTYPE = 8, 16, 24, 40  # in an array, after its header and its data
_RANKS = (BOOL, I64, F64)  # the kinds of a number, each of which holds those before it


@dataclass(frozen=True)
class Array:
    pointer: Register
    dtype: np.dtype
    shape: tuple[Register, ...]
    strides: tuple[Register, ...]  # in bytes. The last axis is contiguous
    whole: np.ndarray | memoryview | None = None  # the object itself, unless this is a part


def kind_of(value: Any) -> str:
    if isinstance(value, Register):
        return value.kind
    return BOOL if isinstance(value, bool) else I64 if isinstance(value, int) else F64


class ScalarCode:
    def __init__(self) -> None:
        self.table: list[int] = []
        self.kept: list[object] = []  # the owners of the addresses in it
        self._entry: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}
        self._arrays: dict[int, Array] = {}

    def emit(self, text: str, kind: str = "void", at_entry: bool = False) -> Register:
        result = Register(f"%r{next(self._numbers)}", kind)
        line = text if kind == "void" else f"{result.name} = {text}"
        (self._entry if at_entry else self._body).append(line)
        return result

    def call(self, name: str | Register, returns: str, *operands: Register) -> Register:
        if isinstance(name, str):
            types = ", ".join(operand.type for operand in operands)
            self._declarations[f"declare {returns} @{name}({types})"] = None
        callee = f"@{name}" if isinstance(name, str) else name.name
        return self.emit(f"call {returns} {callee}({', '.join(map(str, operands))})", returns)

    # Control

    def label(self) -> str:
        return f"block{next(self._numbers)}"

    def begin(self, label: str) -> None:
        """The code so far goes on at `label`, which begins here."""
        self._body += [f"br label %{label}", f"{label}:"]

    def jump(self, label: str, unless: Register | None = None) -> None:
        onward = self.label()
        test = "" if unless is None else f"{unless}, label %{onward}, "
        self._body += [f"br {test}label %{label}", f"{onward}:"]

    def require(self, condition: Register) -> None:
        self.jump("out_of_range", unless=condition)

    # Numbers

    def variable(self, kind: str) -> Register:
        return self.emit(f"alloca {kind}", POINTER, at_entry=True)

    def from_table(self, value: float, kind: str) -> Register:
        place = self.emit(f"getelementptr i64, ptr %table, i64 {len(self.table)}", POINTER, True)
        bits = struct.unpack("q", struct.pack("d", value))[0] if kind == F64 else int(value)
        self.table.append(bits)
        return self.emit(f"load {kind}, {place}", kind, at_entry=True)

    def pointer_to(self, target: Any) -> Register:
        """A ctypes function or pointer."""
        return self.from_table(ctypes.cast(target, ctypes.c_void_p).value or 0, POINTER)

    def cast(self, value: Any, kind: str) -> Register:
        if not isinstance(value, Register):
            return constant(bool(value) if kind == BOOL else value, kind)
        if value.kind == kind:
            return value
        if kind == BOOL:
            return self.compare("ne", value, 0)
        if value.kind == F64:
            return self.emit(f"fptosi {value} to {kind}", kind)
        widening = "uitofp" if value.kind == BOOL else "sitofp"
        return self.emit(f"{widening if kind == F64 else 'zext'} {value} to {kind}", kind)

    def alike(self, *values: Any, least: str = I64) -> list[Register]:
        kind = max(least, *map(kind_of, values), key=_RANKS.index)
        return [self.cast(value, kind) for value in values]

    def arithmetic(self, name: str, left: Any, right: Any) -> Register:
        a, b = self.alike(left, right, least=F64 if name in ("div", "pow") else I64)
        if name == "pow":
            return self.call("llvm.pow.f64", F64, a, b)
        return self.emit(f"{'f' * (a.kind == F64)}{name} {a}, {b.name}", a.kind)

    def compare(self, name: str, left: Any, right: Any) -> Register:
        a, b = self.alike(left, right)
        if a.kind == F64:
            return self.emit(f"fcmp {'u' if name == 'ne' else 'o'}{name} {a}, {b.name}", BOOL)
        return self.emit(f"icmp {'s' * (name not in ('eq', 'ne'))}{name} {a}, {b.name}", BOOL)

    def select(self, condition: Register, yes: Any, no: Any) -> Register:
        a, b = self.alike(yes, no, least=BOOL)
        return self.emit(f"select {condition}, {a}, {b}", a.kind)

    # Arrays

    def array(self, given: np.ndarray | memoryview) -> Array:
        if id(given) not in self._arrays:
            self.kept.append(given)
            source = np.asarray(given)
            assert source.size < 2 or source.strides[-1] == source.itemsize or source.shape[-1] < 2
            strides = [self.from_table(stride, I64) for stride in source.strides[:-1]]
            self._arrays[id(given)] = Array(
                self.from_table(source.ctypes.data, POINTER),
                source.dtype,
                tuple(self.from_table(size, I64) for size in source.shape),
                (*strides, constant(source.itemsize, I64)),
                given,
            )
        return self._arrays[id(given)]

    def vector_in(self, given: Register, dtype: np.dtype) -> Array:
        """`intrinsics.vector_in`, from the fields of NumPy's array struct, which its ABI fixes."""

        def field(base: Register, offset: int, kind: str) -> Register:
            place = self.emit(f"getelementptr i8, {base}, i64 {offset}", POINTER)
            return self.emit(f"load {kind}, {place}", kind)

        def need(value: Register, wanted: Register) -> None:
            self.jump(end, unless=self.emit(f"icmp eq {value}, {wanted.name}", BOOL))

        end, length, data, start = self.label(), self.variable(I64), self.variable(POINTER), _HEADER
        self.emit(f"store i64 0, {length}")
        self.emit(f"store ptr null, {data}")
        need(field(given, start - 8, POINTER), self.from_table(id(np.ndarray), POINTER))
        need(field(given, start + _AXES, I32), constant(1, I32))
        need(field(given, start + _DTYPE, POINTER), self.from_table(id(dtype), POINTER))
        stride = constant(dtype.itemsize, I64)
        need(field(field(given, start + _STRIDES, POINTER), 0, I64), stride)
        self.emit(f"store {field(field(given, start + _SHAPE, POINTER), 0, I64)}, {length}")
        self.emit(f"store {field(given, start, POINTER)}, {data}")
        self.begin(end)
        return Array(field(data, 0, POINTER), dtype, (field(length, 0, I64),), (stride,))

    def _advance(self, array: Array, index: Register) -> Register:
        offset = self.arithmetic("mul", index, array.strides[0])
        return self.emit(f"getelementptr i8, {array.pointer}, {offset}", POINTER)

    def row(self, array: Array, index: Any) -> Array:
        index = self.cast(index, I64)
        self.require(self.emit(f"icmp ult {index}, {array.shape[0].name}", BOOL))
        return Array(self._advance(array, index), array.dtype, array.shape[1:], array.strides[1:])

    def rows(self, array: Array, start: Any, stop: Any) -> Array:
        start, stop = self.alike(start, stop)
        self.require(self.emit(f"icmp ule {start}, {stop.name}", BOOL))
        self.require(self.emit(f"icmp ule {stop}, {array.shape[0].name}", BOOL))
        shape = (self.arithmetic("sub", stop, start), *array.shape[1:])
        return Array(self._advance(array, start), array.dtype, shape, array.strides)

    def size(self, vector: Array) -> Register:
        """In bytes."""
        (length,) = vector.shape
        return self.arithmetic("mul", length, vector.dtype.itemsize)

    def view(self, vector: Array, dtype: np.dtype) -> Array:
        length = self.arithmetic("sdiv", self.size(vector), dtype.itemsize)
        return Array(vector.pointer, dtype, (length,), (constant(dtype.itemsize, I64),))

    def load(self, element: Array) -> Register:
        kind = _KINDS[element.dtype.name]
        value = self.emit(f"load {kind}, {element.pointer}, align 1", kind)
        if kind in (F64, I64):
            return value
        widenings = {"f": ("fpext", F64), "i": ("sext", I64)}
        name, wide = widenings.get(element.dtype.kind, ("zext", I64))
        value = self.emit(f"{name} {value} to {wide}", wide)
        return self.cast(value, BOOL) if element.dtype == bool else value

    def store(self, element: Array, value: Any) -> None:
        kind = _KINDS[element.dtype.name]
        value = self.cast(value, BOOL) if element.dtype == bool else value
        value = self.cast(value, F64 if kind in (F32, F64) else I64)
        if value.kind != kind:
            value = self.emit(f"{'fp' * (kind == F32)}trunc {value} to {kind}", kind)
        self.emit(f"store {value}, {element.pointer}, align 1")

    def _common_size(self, a: Array, b: Array) -> Register:
        assert a.dtype == b.dtype
        self.require(self.compare("eq", a.shape[0], b.shape[0]))
        return self.size(a)

    def copy(self, target: Array, source: Array) -> None:
        operands = (target.pointer, source.pointer, self._common_size(target, source))
        self.call("llvm.memmove.p0.p0.i64", "void", *operands, constant(0, BOOL))

    def same_bytes(self, a: Array, b: Array) -> Register:
        order = self.call("memcmp", I32, a.pointer, b.pointer, self._common_size(a, b))
        return self.emit(f"icmp eq {order}, 0", BOOL)

    def source(self, parameters: list[Register], result: Register) -> str:
        """An index out of range raises IndexError, so the caller must hold the interpreter lock."""
        self._body += [f"ret {result}", "out_of_range:"]
        error = self.from_table(id(IndexError), POINTER)
        self.call(self.pointer_to(ctypes.pythonapi.PyErr_SetNone), "void", error)
        self.begin("raised")
        arguments = ", ".join(["ptr noalias %table", *map(str, parameters)])
        lines = [f"define i64 {PREFIX}method({arguments}) nounwind {{", *self._entry, *self._body]
        return "\n".join([*lines, "ret i64 0", "}", *self._declarations])
