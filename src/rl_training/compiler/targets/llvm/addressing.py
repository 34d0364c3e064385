"""Instructions that read and write memory, for scalars and for each pattern of lanes."""

from collections.abc import Callable
from typing import NamedTuple

from rl_training.compiler.ir.elements import BOOL, BYTES, I32, I64, U8
from rl_training.compiler.ir.index import Atom, Index, Lookup, Part, Variable
from rl_training.compiler.ir.kernels import Access, Expression, Kernel
from rl_training.compiler.targets.llvm.builder import (
    POINTER,
    Branch,
    Builder,
    Instruction,
    Register,
    constant,
    sequence,
    type_of,
)
from rl_training.compiler.targets.target import Target
from rl_training.compiler.targets.tiling import Pattern, in_whole_blocks, pattern, selector


class Step(NamedTuple):
    """A loop's position: `base` + `shift`. That of a vectorised loop counts whole vectors."""

    base: Register
    shift: int = 0


class Point:
    """One iteration of a kernel's loops, with the values that have been computed there."""

    def __init__(self, steps: dict[Variable, Step], vector: Variable | None) -> None:
        self.steps, self.vector = steps, vector
        self.values: dict[Expression, Register] = {}


class Memory:
    def __init__(
        self,
        builder: Builder,
        kernel: Kernel,
        target: Target,
        arguments: Register,
        evaluate: Callable[[Expression, Point], Register],
    ) -> None:
        self._b, self._kernel, self._evaluate = builder, kernel, evaluate
        self._target, self._lanes = target, target.lanes
        self._arguments = {
            access: builder.pure(f"load ptr, {builder.offset(arguments, POINTER, n)}", POINTER, 0)
            for n, access in enumerate(kernel.accesses)
        }

    def _resized(self, value: Register, kind: str) -> Register:
        if value.kind == kind:
            return value
        return self._b.convert("trunc" if kind == I32 else "zext", value, kind)

    def _atom(self, atom: Atom, point: Point, kind: str) -> Register:
        b = self._b
        if isinstance(atom, Lookup):
            return self._resized(self._evaluate(atom.expression, point), kind)
        if isinstance(atom, Part):
            whole = self.index(atom.whole, point, kind)
            return b.binary("urem" if atom.remainder else "udiv", whole, atom.divisor)
        base, shift = point.steps[atom]
        value = b.binary("add", self._resized(base, kind), shift)
        if atom != point.vector:
            return value
        first = b.binary("mul", value, self._lanes)
        return b.binary("add", first, sequence(range(self._lanes), kind))

    def index(self, index: Index, point: Point, kind: str) -> Register:
        b, total = self._b, constant(index.offset, kind)
        terms = [b.binary("mul", self._atom(atom, point, kind), f) for atom, f in index.terms]
        for term in sorted(terms, key=lambda term: (term.lanes, term.depth)):
            total = b.binary("add", total, term)
        return total

    def mask(self, point: Point) -> Register | None:
        """The lanes that are within the vectorised loop, unless all always are."""
        if point.vector is None or point.vector.size % self._lanes == 0:
            return None
        return self._b.binary("icmp slt", self._atom(point.vector, point, I32), point.vector.size)

    def _pointer(self, start: Register, access: Access, point: Point, shift: int = 0) -> Register:
        """To a scalar or a first lane. What is constant comes last, to be part of the address."""
        b, lanes, stride = self._b, self._lanes, access.buffer.block_stride
        terms: list[tuple[Register, int]] = []
        width = 1 if access.sample is None else lanes
        shift *= width
        for atom, factor in access.row.terms:
            if isinstance(atom, Variable):
                factor *= lanes if atom == point.vector else width
                terms.append((point.steps[atom].base, factor))
                shift += point.steps[atom].shift * factor
            else:
                terms.append((self._atom(atom, point, I64), factor * width))
        if access.sample is not None:
            if point.vector is not None and access.sample.variable == point.vector:
                terms.append((point.steps[point.vector].base, stride))
                shift += point.steps[point.vector].shift * stride
            elif point.vector is not None and in_whole_blocks(access, point.vector):
                shift += access.sample.offset // lanes * stride
                for atom, factor in access.sample.terms:
                    assert isinstance(atom, Variable)
                    blocks = 1 if atom == point.vector else factor // lanes
                    terms.append((point.steps[atom].base, blocks * stride))
                    shift += point.steps[atom].shift * blocks * stride
            else:
                sample = self.index(access.sample, point, I64)
                terms += [(b.binary("udiv", sample, lanes), stride)]
                terms += [(b.binary("urem", sample, lanes), 1)]
        kind = _in_memory(access.buffer.kind)
        for value, factor in sorted(terms, key=lambda term: term[0].depth):
            if value.name != "0":
                start = b.offset(start, kind, b.binary("mul nuw nsw", value, factor))
        return b.offset(start, kind, shift)

    def _pointers(self, access: Access, point: Point) -> Register:
        b, lanes, stride = self._b, self._lanes, access.buffer.block_stride
        reach = access.row.largest * lanes + stride * (access.sample or Index()).largest
        kind = I32 if reach < 2**31 else I64
        offsets = self.index(access.row, point, kind)
        if access.sample is not None:
            sample = self.index(access.sample, point, kind)
            block = b.binary("mul", b.binary("udiv", sample, lanes), stride)
            offsets = b.binary("add", b.binary("mul", offsets, lanes), block)
            offsets = b.binary("add", offsets, b.binary("urem", sample, lanes))
        start, stored = self._arguments[access], _in_memory(access.buffer.kind)
        return b.pure(f"getelementptr {stored}, {start}, {offsets}", POINTER, lanes, offsets)

    def load(self, access: Access, point: Point) -> Register:
        b, start = self._b, self._arguments[access]
        if point.vector and (found := selector(access, point.vector)):
            lookup, stride, rest = found
            wanted, value = self._evaluate(lookup.expression, point), self._read(start, rest, point)
            for entry in range(1, lookup.size):
                row = self._read(start, rest, point, entry * stride)
                value = b.select(b.binary("icmp eq", wanted, entry), row, value)
        else:
            value = self._read(start, access, point)
        return b.binary("icmp ne", value, 0) if access.buffer.kind == BOOL else value

    def address(self, access: Access, point: Point) -> Register:
        """Of a scalar, or of the first of lanes that lie side by side."""
        return self._pointer(self._arguments[access], access, point)

    def load_from(self, access: Access, point: Point) -> Register:
        """The vector that begins at a scalar. All its lanes must be within the buffer."""
        pointer, kind = self.address(access, point), access.buffer.kind
        return self._loaded(access, _plain_load(pointer, kind, self._lanes), self._lanes, [pointer])

    def prefetch(self, access: Access, point: Point, ahead: int) -> None:
        """Into the second-level cache. The address need not be within the buffer."""
        b, kind = self._b, _in_memory(access.buffer.kind)
        here = self.address(access, point)
        there = b.pure(f"getelementptr {kind}, {here}, i64 {ahead}", POINTER, 0, here)
        read, locality, data = (constant(n, I32) for n in (0, 2, 1))
        b.in_order(b.call_text("prefetch.p0", "void", [there, read, locality, data]))

    def _read(self, start: Register, access: Access, point: Point, shift: int = 0) -> Register:
        b, kind, how = self._b, _in_memory(access.buffer.kind), pattern(access, point.vector)
        lanes = 0 if how is Pattern.UNIFORM else self._lanes
        pointer, mask = self._place(start, access, point, how, shift)
        plain, operands = _plain_load(pointer, kind, lanes), [pointer]
        text: Instruction = plain
        if mask is not None:
            zeros = constant(0, kind, lanes)
            name = f"masked.{'gather' if pointer.lanes else 'load'}.{zeros.suffix}.{pointer.suffix}"
            operands = [pointer, constant(BYTES[kind], I32), mask, zeros]
            text = self._masked(b.call_text(name, zeros.type, operands), plain, point, how)
        return self._loaded(access, text, lanes, operands)

    def _loaded(
        self, access: Access, text: Instruction, lanes: int, operands: list[Register]
    ) -> Register:
        kind = _in_memory(access.buffer.kind)
        if access.buffer in self._kernel.in_place:
            return self._b.in_order(text, kind, lanes)
        return self._b.pure(text, kind, lanes, *operands)

    def _place(
        self, start: Register, access: Access, point: Point, how: Pattern, shift: int = 0
    ) -> tuple[Register, Register | None]:
        if how in (Pattern.SCATTERED, Pattern.SELECTED):
            return self._pointers(access, point), self.mask(point) or constant(1, BOOL, self._lanes)
        mask = self.mask(point) if how is Pattern.ADJACENT else None
        return self._pointer(start, access, point, shift), mask

    def store(self, access: Access, value: Register, point: Point) -> None:
        b, how = self._b, pattern(access, point.vector)
        value = b.convert("zext", value, U8) if value.kind == BOOL else value
        value = value if how is Pattern.UNIFORM else b.splat(value, self._lanes)
        pointer, mask = self._place(self._arguments[access], access, point, how)
        plain, variable = _plain_store(value, pointer), point.vector
        if mask is None or variable is None:
            b.in_order(plain)
        elif how is Pattern.ADJACENT and not self._target.quick_masked_stores:
            rest = b.shuffle(value, value, range(variable.size % self._lanes))
            b.in_order(self._unless_last(plain, _plain_store(rest, pointer), point, variable))
        else:
            name = f"masked.{'scatter' if pointer.lanes else 'store'}.{value.suffix}"
            operands = [value, pointer, constant(BYTES[value.kind], I32), mask]
            b.in_order(b.call_text(f"{name}.{pointer.suffix}", "void", operands))

    def _masked(self, masked: str, plain: str, point: Point, how: Pattern) -> Instruction:
        """Without masked instructions, a mask costs a branch a lane. Only the last vector pays."""
        variable = point.vector
        if self._target.masks or how is not Pattern.ADJACENT or variable is None:
            return masked
        return self._unless_last(plain, masked, point, variable)

    def _unless_last(self, whole: str, part: str, point: Point, variable: Variable) -> Branch:
        step = self._b.binary("add", *point.steps[variable])
        return Branch(self._b.binary("icmp ult", step, variable.size // self._lanes), whole, part)


def _plain_load(pointer: Register, kind: str, lanes: int) -> str:
    return f"load {type_of(kind, lanes)}, {pointer}, align {BYTES[kind]}"


def _plain_store(value: Register, pointer: Register) -> str:
    return f"store {value}, {pointer}, align {BYTES[value.kind]}"


def _in_memory(kind: str) -> str:
    return U8 if kind == BOOL else kind
