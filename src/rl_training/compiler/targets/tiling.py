"""How a kernel's loops are run: which is vectorised, which are unrolled, and in what order.

The choices come from rough counts of cycles. Those that change the order of a sum depend on the
shapes and the CPU alone, so a result is the same with any number of threads.
"""

import enum
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rl_training.compiler.ir.elements import F32, cost
from rl_training.compiler.ir.index import Index, Lookup, SplitNeeded, Variable
from rl_training.compiler.ir.kernels import (
    Access,
    Apply,
    Expression,
    Fold,
    Kernel,
    Literal,
    Load,
    Store,
    walk,
)
from rl_training.compiler.targets.target import Target

_MOST_SELECTED = 32  # entries, up to which loading all and selecting beats a gather
_LONGEST_PASS, _PASS = 200, 128  # vectors of a reduction, whose operands stay in the cache
_CACHE_WAYS, _CACHE_SPAN = 6, 1024  # lines that may share a set, and floats until sets repeat
_CACHE_LINE, _PAGE = 16, 1024  # floats
_SECOND_LEVEL = 2**17  # floats that stay in the second-level cache
TILE_SIDE = 16  # of an AMX tile, in rows and in columns of 32 bits
_LATENCY = 8  # sums in flight that keep the arithmetic units busy


class Pattern(enum.Enum):
    """How the lanes of a vector lie in memory."""

    UNIFORM = enum.auto()
    BLOCK = enum.auto()  # a row of a block of samples, which has room for all lanes
    ADJACENT = enum.auto()
    SELECTED = enum.auto()  # one of a few rows, by lane
    SCATTERED = enum.auto()


class Vectors(NamedTuple):
    computed: Variable | None  # the loop whose steps are the lanes
    stored: Variable | None  # another, if values are transposed on their way out
    cycles: float
    target: Target

    @property
    def across(self) -> bool:
        """Whether the lanes are part of the reduction."""
        return self.computed is not None and self.computed.loop == 1

    def steps(self, variable: Variable) -> int:
        return -(-variable.size // self.target.lanes) if variable in self[:2] else variable.size


def selector(access: Access, variable: Variable) -> tuple[Lookup, int, Access] | None:
    """The one small lookup that varies by lane, its stride, and the access without it."""
    for atom, stride in access.row.terms:
        if isinstance(atom, Lookup) and variable in atom.expression.variables:
            rest = access._replace(row=Index(tuple(t for t in access.row.terms if t[0] != atom)))
            simple = pattern(rest, variable) not in (Pattern.SELECTED, Pattern.SCATTERED)
            return (atom, stride, rest) if simple and atom.size <= _MOST_SELECTED else None
    return None


def in_whole_blocks(access: Access, variable: Variable) -> bool:
    """Whether the loop runs over whole blocks of samples, which other loops choose."""
    width, sample = access.buffer.width, access.sample or Index()
    others = [term for term in sample.terms if term != (variable, 1)]
    if len(others) == len(sample.terms) or not all(isinstance(a, Variable) for a, _ in others):
        return False
    return not any(n % width for n in (variable.size, sample.offset, *(f for _, f in others)))


def largest_divisor(size: int, most: int = TILE_SIDE) -> int:
    return max(n for n in range(1, most + 1) if size % n == 0)


def pattern(access: Access, variable: Variable | None) -> Pattern:
    if variable is None or variable not in access.variables:
        return Pattern.UNIFORM
    stride, (lanes, sample) = access.row.stride(variable), (access.buffer.lanes, access.sample)
    if sample is None and stride == 1:
        return Pattern.ADJACENT
    if sample and lanes and (sample.variable, lanes.size, stride) == (variable, variable.size, 0):
        return Pattern.BLOCK
    if stride == 0 and in_whole_blocks(access, variable):
        return Pattern.BLOCK
    return Pattern.SELECTED if selector(access, variable) else Pattern.SCATTERED


def _cycles(expressions: list[Expression], variable: Variable | None, lanes: int) -> float:
    total = 0.0
    for x in (x for x in expressions if x.variables):
        if isinstance(x, Load):
            kind = pattern(x.access, variable)
            if variable and (found := selector(x.access, variable)):
                total += found[0].size
            total += 2 * lanes if kind is Pattern.SCATTERED else 1
        elif isinstance(x, Apply):
            total += cost(x.name)
    return total


def _store_cycles(stores: tuple[Store, ...], variable: Variable | None, lanes: int) -> float:
    total = 0.0
    for access, _, _ in stores if variable else ():
        if variable and pattern(access, variable) in (Pattern.BLOCK, Pattern.ADJACENT):
            continue
        apart = variable and (
            access.row.stride(variable) or (access.sample and access.sample.stride(variable))
        )
        total += 4 * lanes if apart else math.inf
    return total + len(stores)


def vectorise(kernel: Kernel, target: Target) -> Vectors:
    fold, lanes, options = kernel.fold, target.lanes, []
    outside = walk(kernel.roots, into_folds=False)
    inside, over = (walk([fold.body], into_folds=False), fold.over) if fold else ([], ())
    loops = kernel.passes + kernel.variables
    for variable in (None, *loops, *over):
        choice = Vectors(variable, None, 0, target)
        own = None if choice.across else variable
        each = _cycles(outside, own, lanes) + _store_cycles(kernel.stores, own, lanes)
        each += 6 * choice.across
        each += math.prod(map(choice.steps, over)) * (_cycles(inside, variable, lanes) + 1)
        options.append(choice._replace(cycles=each * math.prod(map(choice.steps, loops))))
    if not fold and len(kernel.stores) == 1 and not kernel.in_place:
        for computed, stored in itertools.permutations(loops, 2):
            if _store_cycles(kernel.stores, stored, lanes) == 1:
                choice = Vectors(computed, stored, 0, target)
                each = min(lanes, stored.size) * (_cycles(outside, computed, lanes) + 2)
                each += min(lanes, computed.size) * 4
                options.append(choice._replace(cycles=each * math.prod(map(choice.steps, loops))))
    return min(options, key=lambda option: option.cycles)


def in_passes(kernel: Kernel, target: Target) -> list[Kernel]:
    """A convolution's gradient is added up a part of the images at a time."""
    fold, ((access, value, accumulate),) = kernel.fold, kernel.stores
    if value is not fold or not isinstance(fold, Fold) or not fold.factors or accumulate:
        return [kernel]
    if len(fold.over) < 2 or len(kernel.variables) < 2 or kernel.in_place:
        return [kernel]
    vectors, inner = vectorise(kernel, target), 1
    if not vectors.across or math.prod(map(vectors.steps, fold.over)) <= _LONGEST_PASS:
        return [kernel]
    for count, variable in reversed(list(enumerate(fold.over, 1))):
        if inner * vectors.steps(variable) > _PASS:
            parts = [n for n in range(2, _PASS // inner + 1) if variable.size % n == 0]
            if parts and variable != vectors.computed and 2 * inner < _PASS:
                raise SplitNeeded(variable, parts[-1])
            if inner == 1:
                break
            passes = fold.over[:count]
            part = Fold(fold.kind, fold.variables | {*passes}, "add", fold.over[count:], fold.body)
            zeros = Kernel(kernel.variables, (Store(access, Literal(fold.kind, frozenset(), 0)),))
            return [zeros, Kernel(kernel.variables, (Store(access, part, True),), passes)]
        inner *= vectors.steps(variable)
    return [kernel]


def by_element(kernel: Kernel, vectors: Vectors) -> tuple[Load, Variable] | None:
    """A product's scalar factor, and the loop along which it is loaded a vector at a time.

    NEON multiplies by any one lane of a register, so one load serves that many steps of the loop.
    """
    fold, lanes, neon = kernel.fold, vectors.target.lanes, vectors.target.neon
    if not neon or not fold or not fold.factors or not vectors.computed or vectors.across:
        return None
    for x in fold.factors:
        if isinstance(x, Load) and x.kind == F32 and vectors.computed not in x.variables:
            for last in fold.over[-1:]:
                side_by_side = pattern(x.access, last) in (Pattern.ADJACENT, Pattern.BLOCK)
                if side_by_side and last.size % lanes == 0:
                    return x, last
            for variable in kernel.variables:
                if pattern(x.access, variable) is Pattern.ADJACENT:
                    return x, variable
    return None


def _tile_sizes(steps: int, most: int, exact: bool) -> list[int]:
    """The last tile overlaps the one before it, which only a plain store allows."""
    sizes = {-(-steps // -(-steps // size)) for size in range(1, min(steps, most) + 1)}
    return sorted(size for size in sizes if not exact or steps % size == 0)


def _in_one_cache_set(access: Access, tile: dict[Variable, int]) -> int:
    """How many of a tile's rows of an operand compete for one set of the first-level cache."""
    strides = ((distance(access, variable), size) for variable, size in tile.items())
    return math.prod(-(-size * math.gcd(n, _CACHE_SPAN) // _CACHE_SPAN) for n, size in strides if n)


def _first_reads(access: Access, tile: dict[Variable, int], fold: Fold) -> float:
    """The share of a tile's loads that no step before made, as a convolution's windows overlap."""
    for last, (variable, size) in itertools.product(fold.over[-1:], tile.items()):
        step, apart = distance(access, last), distance(access, variable)
        if step and apart and step % apart == 0 and step // apart < size:
            return max(step // apart / size, 0.5)
        if step and apart and apart % step == 0 and apart // step < last.size:
            return (1 + (size - 1) * apart / step / last.size) / size
    return 1


def _traffic(access: Access, vectors: Vectors, tile: dict[Variable, int], fold: Fold) -> float:
    """The cost of one load in a tile's innermost loop, which is less if its neighbours are read."""
    how, lanes = pattern(access, vectors.computed), vectors.target.lanes
    innermost = [*tile, *fold.over[-1:]]
    distances = [distance(access, variable) for variable in innermost]
    if how is Pattern.UNIFORM and fold.in_pairs and 1 in distances:
        # The hardware prefetches lines that follow each other, as those of a window's row do.
        lines = [size for v, size in tile.items() if distance(access, v) == _CACHE_LINE]
        return 0.3 - 0.01 * max(lines, default=0)
    if how is Pattern.UNIFORM:
        return 0.3 if 1 in distances or access.sample else 0.5
    if lanes in distances or (how is Pattern.ADJACENT and vectors.computed in innermost):
        return 0.4 * _first_reads(access, tile, fold)
    return 0.8 if 2 * lanes == _CACHE_LINE else 0.6


def choose_tile(
    kernel: Kernel, vectors: Vectors, steps: dict[Variable, int]
) -> dict[Variable, int]:
    """How many steps of up to two loops are taken together, with their sums in registers.

    Where windows overlap, the tile decides the order in which they are added. So there it is
    chosen for all the steps, and only then cut to fit one thread's share.
    """
    if not any(store.accumulate for store in kernel.stores):
        return _quickest_tile(kernel, vectors, steps)
    tile = _quickest_tile(kernel, vectors, {v: vectors.steps(v) for v in steps})
    return {v: largest_divisor(steps[v], size) for v, size in tile.items()}


def _quickest_tile(
    kernel: Kernel, vectors: Vectors, steps: dict[Variable, int]
) -> dict[Variable, int]:
    fold, lanes, registers = kernel.fold, vectors.target.lanes, vectors.target.registers
    if fold is None:
        return {}
    inside = [x for x in walk([fold.body], into_folds=False) if x.variables]
    loads = [x for x in inside if isinstance(x, Load)]
    work = [x for x in inside if isinstance(x, Apply) and not (fold.factors and x is fold.body)]
    length, most = math.prod(map(vectors.steps, fold.over)), registers - 4
    most = most if fold.factors and not work else registers // 4
    scalar, along = by_element(kernel, vectors) or (None, None)

    def cycles(tile: dict[Variable, int]) -> float:
        def copies(x: Expression) -> int:
            return math.prod(size for variable, size in tile.items() if variable in x.variables)

        def share(x: Load) -> float:
            """Of a load, for each of its copies."""
            if x is not scalar or along is None:
                return 1
            size = lanes if along in fold.over else tile.get(along, 1)
            return -(-size // lanes) / size if size >= lanes else 1

        cells, counts = math.prod(tile.values()), [copies(x) * share(x) for x in loads]
        arithmetic = cells + sum(copies(x) * cost(x.name) for x in work)
        held = min(counts) if fold.factors and counts and min(counts) < cells else 1
        if scalar:  # both factors stay in registers
            held = sum(map(copies, loads)) if along in fold.over else sum(counts)
        if cells > 1 and (cells > most or cells + held + 1 > registers or arithmetic > 160):
            return math.inf
        crowded = max((_in_one_cache_set(x.access, tile) for x in loads), default=0) > _CACHE_WAYS
        traffic = sum(
            count * _traffic(x.access, vectors, tile, fold)
            for count, x in zip(counts, loads, strict=True)
        )
        step = max(arithmetic, sum(counts), _LATENCY) + traffic * (1 + 4 * crowded) + 1
        each = length * step + 3 * cells + 12
        return each * math.prod(-(-steps[v] // tile.get(v, 1)) for v in steps) + 30 * cells

    sizes = {v: _tile_sizes(steps[v], most, bool(kernel.in_place)) for v in kernel.variables}
    tiles: list[dict[Variable, int]] = [{}, *({v: n} for v in sizes for n in sizes[v][1:])]
    for u, v in itertools.combinations(sizes, 2):
        tiles += [{u: m, v: n} for m in sizes[u][1:] for n in sizes[v][1:] if m * n <= most]
    return min(tiles, key=cycles)


def distance(access: Access, variable: Variable) -> int:
    """Roughly how far in memory a step of the loop moves."""
    if access.sample and variable in access.sample.variables():
        return access.buffer.block_stride
    return (access.row.stride(variable) or 0) * access.buffer.width


def _extent(access: Access) -> int:
    return (access.row.largest + 1) * ((access.sample or Index()).largest + 1)


def prefetched(fold: Fold, tile: dict[Variable, int]) -> Iterator[tuple[Access, int]]:
    """Large arrays that a sum goes down by columns, and how far ahead the next tiles read.

    The hardware does not prefetch across pages.
    """
    for x, last in itertools.product(fold.factors or (), fold.over[-1:]):
        if isinstance(x, Load) and not x.access.sample and _extent(x.access) > 2 * _SECOND_LEVEL:
            along_rows = any(distance(x.access, variable) == 1 for variable in tile)
            if along_rows and distance(x.access, last) >= _PAGE // 2:
                yield x.access, 2 * _CACHE_LINE


def loop_order(kernel: Kernel, vectors: Vectors) -> list[Variable]:
    """The loops go once through the largest array of a product, or else through the results."""
    leading = kernel.stores[0].access
    if any(isinstance(atom, Lookup) for atom, _ in leading.row.terms):
        return list(kernel.variables)  # so that the last of several writes to one place stays
    order = sorted(kernel.variables, key=lambda variable: -distance(leading, variable))
    if kernel.fold and kernel.fold.factors:
        operands = [x.access for x in kernel.fold.factors if isinstance(x, Load)]
        larger = max([*operands, leading], key=_extent)
        if min(map(_extent, operands), default=0) > _SECOND_LEVEL and not vectors.across:
            # Neither stays in the cache, but the part that a tile loads as vectors does.
            larger = max(operands, key=lambda access: vectors.computed in access.variables)
        order.sort(key=lambda variable: -distance(larger, variable))
    return [*kernel.passes, *order]
