"""Writes one function in LLVM's language.

An instruction without side effects is written once, in the outermost loop that has its operands.
LLVM's own optimiser would do the same, in several times the time.
"""

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_training.compiler.ir.elements import BOOL, F32, F64, FLOATS, I32, I64

POINTER = "ptr"
PREFIX = "@rl_training."  # of each function that can be found once it is loaded

_SUFFIXES = {F32: "f32", F64: "f64", POINTER: "p0"}


class Register(NamedTuple):
    name: str
    kind: str
    lanes: int = 0  # 0 for a scalar
    depth: int = 0  # the loops around its definition

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type in the name of an intrinsic."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.kind, self.kind)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def constant(value: float, kind: str, lanes: int = 0) -> Register:
    if kind == F32:
        too_large = abs(value) > 3.4028235677973366e38
        (value,) = struct.unpack("f", struct.pack("f", value * math.inf if too_large else value))
    text = f"0x{struct.pack('>d', value).hex()}" if kind in FLOATS else str(int(value))
    return Register(f"splat ({kind} {text})" if lanes else text, kind, lanes)


def sequence(values: Sequence[int], kind: str = I32) -> Register:
    return Register(f"<{', '.join(f'{kind} {value}' for value in values)}>", kind, len(values))


class Branch(NamedTuple):
    """One of two instructions with the same type of result."""

    condition: Register
    yes: str
    no: str


Instruction = str | Branch


@dataclass
class _Scope:
    block: str
    lines: list[str] = field(default_factory=list)
    known: dict[Instruction, Register] = field(default_factory=dict)

    def write(self, result: Register, text: Instruction) -> None:
        if isinstance(text, str):
            self.lines.append(text if result.kind == "void" else f"{result.name} = {text}")
            return
        yes, no, self.block = (f"{word}_{result.name[1:]}" for word in ("yes", "no", "after"))
        self.lines.append(f"br {text.condition}, label %{yes}, label %{no}")
        for label, side in ((yes, text.yes), (no, text.no)):
            self.lines.append(f"{label}:")
            self.write(result._replace(name=f"%{label}.value"), side)
            self.lines.append(f"br label %{self.block}")
        self.lines.append(f"{self.block}:")
        if result.kind != "void":
            self.write(result, f"phi {result.type} [%{yes}.value, %{yes}], [%{no}.value, %{no}]")


class Builder:
    def __init__(self) -> None:
        self._scopes = [_Scope("entry")]
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}

    def pure(self, text: Instruction, kind: str, lanes: int, *operands: Register) -> Register:
        depth = max([operand.depth for operand in operands], default=0)
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = result = Register(f"%r{next(self._numbers)}", kind, lanes, depth)
            scope.write(result, text)
        return scope.known[text]

    def in_order(self, text: Instruction, kind: str = "void", lanes: int = 0) -> Register:
        """An instruction that stays where it is written."""
        result = Register(f"%r{next(self._numbers)}", kind, lanes, len(self._scopes) - 1)
        self._scopes[-1].write(result, text)
        return result

    def loop(
        self,
        count: int,
        body: Callable[[Register, list[Register]], list[Register]],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """Run `body(i, carried)` for i below `count`, which is positive. It returns `carried`."""
        if count == 1:
            return body(constant(0, I64), list(carried))
        label, depth = f"loop{next(self._numbers)}", len(self._scopes)
        starts = [constant(0, I64), *carried]
        counter, *values = phis = [
            start._replace(name=f"%r{next(self._numbers)}", depth=depth) for start in starts
        ]
        self._scopes.append(_Scope(label))
        results = body(counter, values)
        following = self.in_order(f"add nuw nsw {counter}, 1", I64)
        more = self.in_order(f"icmp ne {following}, {count}", BOOL)
        inner, outer = self._scopes.pop(), self._scopes[-1]
        outer.lines += [f"br label %{label}", f"{label}:"]
        outer.lines += [
            f"{phi.name} = phi {phi.type} [{a.name}, %{outer.block}], [{b.name}, %{inner.block}]"
            for phi, a, b in zip(phis, starts, [following, *results], strict=True)
        ]
        outer.block = f"after_{label}"
        outer.lines += [*inner.lines, f"br {more}, label %{label}, label %{outer.block}"]
        outer.lines.append(f"{outer.block}:")
        return [result._replace(depth=depth - 1) for result in results]

    def splat(self, value: Register, lanes: int) -> Register:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Register(f"splat ({value})", value.kind, lanes)
        text = f"insertelement {type_of(value.kind, lanes)} poison, {value}, i32 0"
        first = self.pure(text, value.kind, lanes, value)
        return self.shuffle(first, first, [0] * lanes)

    def shuffle(self, a: Register, b: Register, order: Sequence[int]) -> Register:
        return self.pure(f"shufflevector {a}, {b}, {sequence(order)}", a.kind, len(order), a, b)

    def extract(self, vector: Register, lane: int) -> Register:
        return self.pure(f"extractelement {vector}, i32 {lane}", vector.kind, 0, vector)

    def alike(self, *operands: Register | float) -> list[Register]:
        """As vectors, if any is one. Numbers take the type of the last register."""
        registers = [operand for operand in operands if isinstance(operand, Register)]
        kind, lanes = registers[-1].kind, max(register.lanes for register in registers)
        return [
            self.splat(x, lanes) if isinstance(x, Register) else constant(x, kind, lanes)
            for x in operands
        ]

    def binary(self, name: str, left: Register | float, right: Register | float) -> Register:
        a, b = self.alike(left, right)
        kind = BOOL if name[1:4] == "cmp" else a.kind
        return self.pure(f"{name} {a}, {b.name}", kind, a.lanes, a, b)

    def select(self, condition: Register, yes: Register | float, no: Register | float) -> Register:
        condition, a, b = self.alike(condition, yes, no)
        return self.pure(f"select {condition}, {a}, {b}", a.kind, a.lanes, condition, a, b)

    def convert(self, name: str, value: Register, kind: str) -> Register:
        text = f"{name} {value} to {type_of(kind, value.lanes)}"
        return self.pure(text, kind, value.lanes, value)

    def call_text(self, name: str, returns: str, operands: Sequence[Register]) -> str:
        types = ", ".join(operand.type for operand in operands)
        self._declarations[f"declare {returns} @llvm.{name}({types})"] = None
        return f"call {returns} @llvm.{name}({', '.join(map(str, operands))})"

    def intrinsic(self, name: str, *operands: Register | float) -> Register:
        """One whose operands and result all have the same type."""
        first, *_ = alike = self.alike(*operands)
        text = self.call_text(f"{name}.{first.suffix}", first.type, alike)
        return self.pure(text, first.kind, first.lanes, *alike)

    def offset(self, pointer: Register, kind: str, elements: Register | int) -> Register:
        if isinstance(elements, int):
            if not elements:
                return pointer
            elements = constant(elements, I64)
        text = f"getelementptr inbounds {kind}, {pointer}, {elements}"
        return self.pure(text, POINTER, elements.lanes or pointer.lanes, pointer, elements)

    def source(self, name: str, parameters: Sequence[Register]) -> str:
        header = f"define void {PREFIX}{name}({', '.join(map(str, parameters))}) #0 {{"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        lines = [header, "entry:", *self._scopes[0].lines, "ret void", "}", attributes]
        return "\n".join([*lines, *self._declarations])
