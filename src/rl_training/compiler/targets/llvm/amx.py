"""Sums of products of bfloat16 pairs on AMX, whose registers are tiles of 16 rows of 64 bytes.

Tiles 0 to 3 hold sums. Tiles 4 and 5 hold the factor that vector code would broadcast, with a row
for each row of the sums. Tiles 6 and 7 hold the other factor, with a row for each pair.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rl_training.compiler.ir.elements import F32, I32, I64, U8
from rl_training.compiler.ir.index import Variable
from rl_training.compiler.ir.kernels import Access, Kernel, Load
from rl_training.compiler.targets import tiling
from rl_training.compiler.targets.llvm.addressing import Memory, Point, Step
from rl_training.compiler.targets.llvm.builder import POINTER, Builder, Register, constant, sequence
from rl_training.compiler.targets.llvm.pairs import halves
from rl_training.compiler.targets.target import TILES
from rl_training.compiler.targets.tiling import TILE_SIDE, Pattern, distance, pattern

_LEFT, _RIGHT, _TILES = 4, 6, 8
_WORDS = TILE_SIDE * TILE_SIDE  # of 32 bits, in a tile
_SHALLOWEST = 4  # pairs, below which vector code is as fast

Steps = dict[Variable, Step]


class Product(NamedTuple):
    """How a kernel's sum is laid on tiles."""

    left: Access
    right: Access
    down: Variable  # the loop along the rows of the sums
    across: Variable  # the vectorised one
    deep: Variable
    over: tuple[Variable, ...]
    rows: int
    counts: tuple[int, int]  # of tiles of sums, down and across

    @property
    def depth(self) -> int:
        return tiling.largest_divisor(self.deep.size)

    @property
    def tile(self) -> dict[Variable, int]:
        return {self.down: self.rows * self.counts[0], self.across: self.counts[1]}


def product_of(
    kernel: Kernel, vectors: tiling.Vectors, steps: dict[Variable, int]
) -> Product | None:
    """Whether there is one depends on the kernel alone, so results do not depend on the threads."""
    fold, across = kernel.fold, vectors.computed
    if vectors.target.products != TILES or not fold or not across or vectors.across:
        return None
    factors = [x.access for x in fold.factors or () if isinstance(x, Load)]
    if not fold.in_pairs or len(factors) != 2:
        return None
    left, right = sorted(factors, key=lambda access: across in access.variables)
    how = pattern(right, across)
    is_whole = how is Pattern.BLOCK or (how is Pattern.ADJACENT and across.size % TILE_SIDE == 0)
    is_plain = all(isinstance(atom, Variable) for x in factors for atom, _ in x.row.terms)
    if not is_whole or not is_plain or left.sample or across in left.variables:
        return None
    downs = [v for v in kernel.variables if v in left.variables - right.variables]
    deeps = [v for v in fold.over if left.row.stride(v) == 1 and right.row.stride(v)]
    if not downs or not deeps or tiling.largest_divisor(deeps[0].size) < _SHALLOWEST:
        return None
    down = max(downs, key=lambda variable: variable.size)
    # The last tile overlaps the one before it, which only a plain store allows.
    rows = tiling.largest_divisor(steps[down]) if kernel.in_place else min(steps[down], TILE_SIDE)
    tall, wide = (
        steps[v] % (2 * n) == 0 if kernel.in_place else steps[v] >= 2 * n
        for v, n in ((down, rows), (across, 1))
    )
    return Product(left, right, down, across, deeps[0], fold.over, rows, (1 + tall, 1 + wide))


def _scratch(b: Builder, name: str, words: int) -> Register:
    return b.pure(f"alloca [{words} x i32], align 64 ; {name}", POINTER, 0)


class _Instructions:
    """`shapes` are each tile's rows, and its columns of 32 bits. A stride is in such columns."""

    def __init__(self, b: Builder, shapes: list[tuple[int, int]]) -> None:
        self._b, self._shapes = b, shapes

    def _call(self, name: str, *operands: Register | int) -> None:
        given = [constant(x, U8) if isinstance(x, int) else x for x in operands]
        self._b.in_order(self._b.call_text(f"x86.{name}", "void", given))

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        config, place = [1] + [0] * 63, _scratch(self._b, "configuration", 16)
        for tile, (rows, columns) in enumerate(self._shapes):
            config[16 + 2 * tile], config[48 + tile] = 4 * columns, rows
        self._b.in_order(f"store {sequence(config, U8)}, {place}, align 64")
        self._call("ldtilecfg", place)
        yield
        self._call("tilerelease")

    def zero(self, tile: int) -> None:
        self._call("tilezero", tile)

    def load(self, tile: int, start: Register, stride: int) -> None:
        self._call("tileloadd64", tile, start, constant(4 * stride, I64))

    def store(self, tile: int, start: Register, stride: int) -> None:
        self._call("tilestored64", tile, start, constant(4 * stride, I64))

    def multiply(self, sums: int, left: int, right: int) -> None:
        self._call("tdpbf16ps", sums, left, right)


class _Emulation(_Instructions):
    """The same on any CPU, with the tiles in memory."""

    def _at(self, start: Register, row: Register, stride: int) -> Register:
        return self._b.offset(start, I32, self._b.binary("mul", row, stride))

    def _tile(self, tile: int) -> Register:
        return self._b.offset(_scratch(self._b, "tiles", _TILES * _WORDS), I32, tile * _WORDS)

    def _copy(self, tile: int, source: tuple[Register, int], to: tuple[Register, int]) -> None:
        b, (rows, columns) = self._b, self._shapes[tile]

        def body(row: Register, carried: list[Register]) -> list[Register]:
            value = _read(b, self._at(source[0], row, source[1]), I32, columns)
            b.in_order(f"store {value}, {self._at(to[0], row, to[1])}, align 4")
            return carried

        b.loop(rows, body)

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        yield

    def zero(self, tile: int) -> None:
        self._b.in_order(f"store {constant(0, I32, _WORDS)}, {self._tile(tile)}, align 4")

    def load(self, tile: int, start: Register, stride: int) -> None:
        self._copy(tile, (start, stride), (self._tile(tile), TILE_SIDE))

    def store(self, tile: int, start: Register, stride: int) -> None:
        self._copy(tile, (self._tile(tile), TILE_SIDE), (start, stride))

    def multiply(self, sums: int, left: int, right: int) -> None:
        """The low and the high numbers are summed apart, and then added to the tile."""
        b, (rows, depth) = self._b, self._shapes[left]

        def one_row(row: Register, carried: list[Register]) -> list[Register]:
            def one_pair(pair: Register, parts: list[Register]) -> list[Register]:
                x = _read(b, self._at(self._at(self._tile(left), row, TILE_SIDE), pair, 1), I32, 0)
                y = _read(b, self._at(self._tile(right), pair, TILE_SIDE), I32, TILE_SIDE)
                terms = zip(halves(b, x), halves(b, y), parts, strict=True)
                return [b.intrinsic("fmuladd", *term) for term in terms]

            parts = b.loop(depth, one_pair, [constant(0, F32, TILE_SIDE)] * 2)
            place = self._at(self._tile(sums), row, TILE_SIDE)
            total = b.binary("fadd", _read(b, place, F32, TILE_SIDE), b.binary("fadd", *parts))
            b.in_order(f"store {total}, {place}, align 4")
            return carried

        b.loop(rows, one_row)


def _read(b: Builder, place: Register, kind: str, lanes: int) -> Register:
    return b.in_order(f"load {constant(0, kind, lanes).type}, {place}, align 4", kind, lanes)


class TileSums:
    def __init__(self, b: Builder, memory: Memory, product: Product, emulated: bool) -> None:
        self._b, self._memory, self._product = b, memory, product
        rows, depth = product.rows, product.depth
        shapes = [(rows, TILE_SIDE)] * 4 + [(rows, depth)] * 2 + [(depth, TILE_SIDE)] * 2
        self.unit = (_Emulation if emulated else _Instructions)(b, shapes)
        self._tiles = list(itertools.product(*map(range, product.counts)))

    def _load(self, tile: int, access: Access, steps: Steps, along: Variable) -> None:
        start = self._memory.address(access, Point(steps, self._product.across))
        self.unit.load(tile, start, distance(access, along))

    def _multiply(self, loops: tuple[Variable, ...], steps: Steps) -> None:
        b, (left, right, down, across, deep, _, rows, _) = self._b, self._product
        if loops:
            size = self._product.depth if loops[0] == deep else 1

            def body(counter: Register, carried: list[Register]) -> list[Register]:
                self._multiply(loops[1:], steps | {loops[0]: Step(b.binary("mul", counter, size))})
                return carried

            b.loop(loops[0].size // size, body)
            return
        for i, j in self._tiles:
            if j == 0:
                self._load(_LEFT + i, left, steps | {down: Step(steps[down].base, i * rows)}, down)
            if i == 0:
                self._load(_RIGHT + j, right, steps | {across: Step(steps[across].base, j)}, deep)
            self.unit.multiply(2 * i + j, _LEFT + i, _RIGHT + j)

    def compute(self, steps: Steps) -> None:
        """The sums of the cells that begin at these steps."""
        for i, j in self._tiles:
            self.unit.zero(2 * i + j)
        self._multiply(self._product.over, steps)
        for i, j in self._tiles:
            self.unit.store(2 * i + j, self._place(i * self._product.rows, j), TILE_SIDE)

    def _place(self, row: int, column: int) -> Register:
        start = _scratch(self._b, "sums", 4 * _WORDS)
        return self._b.offset(start, F32, 2 * _WORDS * column + TILE_SIDE * row)

    def sum_of(self, cell: Steps) -> Register:
        place = self._place(cell[self._product.down].shift, cell[self._product.across].shift)
        return _read(self._b, place, F32, TILE_SIDE)
