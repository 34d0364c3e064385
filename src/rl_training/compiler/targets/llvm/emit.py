"""Writes a kernel in LLVM's language, as `void kernel(ptr arguments, i64 first)`."""

import contextlib
import itertools
import math

from rl_training.compiler.ir.elements import BOOL, BYTES, FLOATS, I64, U8
from rl_training.compiler.ir.index import Variable
from rl_training.compiler.ir.kernels import Apply, Expression, Fold, Kernel, Literal, Load, Position
from rl_training.compiler.targets import tiling
from rl_training.compiler.targets.llvm import amx, functions, pairs
from rl_training.compiler.targets.llvm.addressing import Memory, Point, Step
from rl_training.compiler.targets.llvm.builder import POINTER, Builder, Register, constant

_ARGUMENTS, _FIRST = Register("%arguments", POINTER), Register("%first", I64)

Steps = dict[Variable, Step]


def _neutral(name: str, kind: str) -> float:
    if name in ("add", "mul"):
        return int(name == "mul")
    if kind in FLOATS:
        return math.inf if name == "min" else -math.inf
    if kind in (BOOL, U8):
        return 0 if name == "max" else -1
    highest: int = 2 ** (8 * BYTES[kind] - 1) - 1
    return highest if name == "min" else -highest - 1


class _Emitter:
    def __init__(
        self, kernel: Kernel, vectors: tiling.Vectors, split: Variable | None, count: int
    ) -> None:
        self._b, self._kernel, self._vectors, self._split = Builder(), kernel, vectors, split
        self._lanes, self._order = vectors.target.lanes, tiling.loop_order(kernel, vectors)
        self._steps = {v: count if v == split else vectors.steps(v) for v in self._order}
        self._by_element = tiling.by_element(kernel, vectors)
        self._memory = Memory(self._b, kernel, vectors.target, _ARGUMENTS, self._value)
        self._sums: amx.TileSums | None = None
        if product := amx.product_of(kernel, vectors, self._steps):
            self._sums = amx.TileSums(self._b, self._memory, product, vectors.target.emulates)
        self._tile = product.tile if product else tiling.choose_tile(kernel, vectors, self._steps)

    def source(self) -> str:
        with self._sums.unit.configured() if self._sums else contextlib.nullcontext():
            self._outer(self._order, {})
        return f"; tile {self._tile}\n" + self._b.source("kernel", [_ARGUMENTS, _FIRST])

    def _outer(self, loops: list[Variable], steps: Steps) -> None:
        if not loops:
            (self._transposed if self._vectors.stored else self._cells)(steps)
            return
        b, variable = self._b, loops[0]
        total, size = self._steps[variable], self._tile.get(variable, 1)

        def body(counter: Register, carried: list[Register]) -> list[Register]:
            start = b.binary("mul nuw nsw", counter, size) if size not in (1, total) else counter
            start = b.intrinsic("umin", start, total - size) if total % size else start
            start = b.binary("add nuw nsw", start, _FIRST) if variable == self._split else start
            self._outer(loops[1:], steps | {variable: Step(start)})
            return carried

        b.loop(-(-total // size), body)

    def _cells(self, steps: Steps) -> None:
        """The shorter side of a tile varies fastest, so its operands stay in registers."""
        sides = sorted(self._tile, key=lambda variable: -self._tile[variable])
        cells = [
            steps | {v: Step(steps[v].base, shift) for v, shift in zip(sides, shifts, strict=True)}
            for shifts in itertools.product(*(range(self._tile[v]) for v in sides))
        ]
        vector = None if self._vectors.across else self._vectors.computed
        points, fold = [Point(cell, vector) for cell in cells], self._kernel.fold
        if self._sums:
            self._sums.compute(steps)
        elif fold is not None:
            for point, total in zip(points, self._fold(fold, cells), strict=True):
                point.values[fold] = total
        for point in points:
            if self._sums and fold:
                point.values[fold] = self._sums.sum_of(point.steps)
            for access, expression, accumulate in self._kernel.stores:
                value = self._value(expression, point)
                if accumulate:
                    value = self._combine("add", self._memory.load(access, point), value)
                self._memory.store(access, value, point)

    def _fold(self, fold: Fold, cells: list[Steps]) -> list[Register]:
        b, vector = self._b, self._vectors.computed

        def nest(loops: tuple[Variable, ...], steps: Steps, sums: list[Register]) -> list[Register]:
            if not loops:
                for access, ahead in tiling.prefetched(fold, self._tile):
                    self._memory.prefetch(access, Point(cells[0] | steps, vector), ahead)
                points = (Point(cell | steps, vector) for cell in cells)
                return [self._add_term(fold, *pair) for pair in zip(sums, points, strict=True)]
            unrolled = self._lanes if loops[0] in (self._by_element or ()) else 1

            def body(counter: Register, carried: list[Register]) -> list[Register]:
                start = b.binary("mul nuw nsw", counter, unrolled) if unrolled > 1 else counter
                for shift in range(unrolled):
                    carried = nest(loops[1:], steps | {loops[0]: Step(start, shift)}, carried)
                return carried

            return b.loop(self._vectors.steps(loops[0]) // unrolled, body, sums)

        start = constant(_neutral(fold.name, fold.kind), fold.kind, self._lanes if vector else 0)
        sums = nest(fold.over, {}, [start] * len(cells))
        return self._across(fold.name, sums) if self._vectors.across else sums

    def _add_term(self, fold: Fold, total: Register, point: Point) -> Register:
        b, body = self._b, fold.body
        mask = self._memory.mask(point) if self._vectors.across else None
        if fold.factors and fold.kind in FLOATS:
            factors = [self._factor(factor, point) for factor in fold.factors]
            factors = [b.select(mask, x, 0) for x in factors] if mask else factors
            if fold.in_pairs:
                return pairs.add_dot(b, factors[0], factors[1], total, self._vectors.target)
            return b.intrinsic("fmuladd", *factors, total)
        if isinstance(body, Apply) and body.name == "where":  # as a masked instruction
            condition, term, otherwise = body.arguments
            if isinstance(otherwise, Literal) and otherwise.value == _neutral(fold.name, fold.kind):
                wanted, body = self._value(condition, point), term
                mask = b.binary("and", mask, wanted) if mask else wanted
        updated = self._combine(fold.name, total, self._value(body, point))
        return b.select(mask, updated, total) if mask else updated

    def _factor(self, x: Expression, point: Point) -> Register:
        """Where it can be, a lane of a vector that holds its value for neighbouring steps too."""
        if self._by_element and x is self._by_element[0]:
            lanes, (scalar, along) = self._lanes, self._by_element
            unrolled = lanes if along.loop == 1 else self._tile.get(along, 1)
            if unrolled >= lanes:
                base, shift = point.steps[along]
                first = min(shift - shift % lanes, unrolled - lanes)
                start = Point(point.steps | {along: Step(base, first)}, point.vector)
                loaded = self._memory.load_from(scalar.access, start)
                return self._b.shuffle(loaded, loaded, [shift - first] * lanes)
        return self._value(x, point)

    def _combine(self, name: str, a: Register, b: Register) -> Register:
        if a.kind == BOOL:
            name = "or" if name in ("add", "max") else "and"
        return functions.apply(self._b, name, (a, b), a.kind)

    def _across(self, name: str, vectors: list[Register]) -> list[Register]:
        """Reduces the lanes of each vector, of as many vectors at once as there are lanes."""
        b, lanes, totals = self._b, self._lanes, []
        for start in range(0, len(vectors), lanes):
            group = vectors[start : start + lanes]
            owners: list[list[int | None]] = [[number] * lanes for number in range(len(group))]
            half = lanes // 2
            while half:
                # Of each run of 2 * half lanes, the first half is x's and the second y's.
                low = [i + (lanes - half) * bool(i & half) for i in range(lanes)]
                high = [i + half for i in low]
                if len(group) % 2:
                    group, owners = [*group, group[-1]], [*owners, [None] * lanes]
                group = [
                    self._combine(name, b.shuffle(x, y, low), b.shuffle(x, y, high))
                    for x, y in zip(group[::2], group[1::2], strict=True)
                ]
                both = zip(owners[::2], owners[1::2], strict=True)
                owners, half = [[(x + y)[i] for i in low] for x, y in both], half // 2
            count = min(lanes, len(vectors) - start)
            totals += [b.extract(group[0], owners[0].index(number)) for number in range(count)]
        return totals

    def _rows(self, steps: Steps, variable: Variable) -> list[Steps]:
        """The single steps within one vector of a loop. Those past its end repeat its last."""
        b, lanes = self._b, self._lanes
        first = b.binary("mul nuw nsw", steps[variable].base, lanes)
        rows = [Step(first, shift) for shift in range(min(lanes, variable.size))]
        if variable.size > lanes and variable.size % lanes:
            rows = [Step(b.intrinsic("umin", b.binary("add", *r), variable.size - 1)) for r in rows]
        return [steps | {variable: row} for row in rows]

    def _transposed(self, steps: Steps) -> None:
        b, lanes, ((access, expression, _),) = self._b, self._lanes, self._kernel.stores
        computed, stored = self._vectors[:2]
        assert computed is not None
        assert stored is not None
        points = [Point(row, computed) for row in self._rows(steps, stored)]
        block = [b.splat(self._value(expression, point), lanes) for point in points]
        block += [block[0]] * (lanes - len(block))
        half = lanes // 2
        while half:  # swap the two off-diagonal quarters of every square of this size
            low = [i + (lanes - half) * bool(i & half) for i in range(lanes)]
            for i in (i for i in range(lanes) if not i & half):
                x, y = block[i], block[i + half]
                high = [j + half for j in low]
                block[i], block[i + half] = b.shuffle(x, y, low), b.shuffle(x, y, high)
            half //= 2
        for row, value in reversed(list(zip(self._rows(steps, computed), block, strict=False))):
            self._memory.store(access, value, Point(row, stored))

    def _value(self, x: Expression, point: Point) -> Register:
        if x not in point.values:
            if isinstance(x, Literal):
                value = constant(x.value, x.kind)
            elif isinstance(x, Position):
                value = self._memory.index(x.index, point, x.kind)
            elif isinstance(x, Load):
                value = self._memory.load(x.access, point)
            else:
                assert isinstance(x, Apply)
                operands = [self._value(argument, point) for argument in x.arguments]
                if x.name == "pair":
                    value = pairs.pair(self._b, operands[0], operands[1], self._vectors.target)
                else:
                    value = functions.apply(self._b, x.name, operands, x.kind)
            point.values[x] = value
        return point.values[x]


def emit(kernel: Kernel, vectors: tiling.Vectors, split: Variable | None, count: int) -> str:
    """The loop `split`, if there is one, takes `count` steps from `first`."""
    return _Emitter(kernel, vectors, split, count).source()
