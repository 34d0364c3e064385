"""Arrays with shapes, over the graph's flat nodes: the language that lowering rules are in."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.ir import graph as ir
from rl_training.compiler.ir.elements import BOOL, F32, F64, FLOATS, I32, I64, U8
from rl_training.compiler.ir.index import Variable, combine, single, through

PROMOTION = (BOOL, U8, I32, I64, F32, F64)
_COMPARISONS = ("eq", "ne", "lt", "le")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def broadcast(*shapes: ir.Shape) -> ir.Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple([max(sizes) if all(sizes) else 0 for sizes in columns][::-1])


def _composed(view: ir.View, window: ir.Window) -> ir.Window | None:
    """A window on a view, as a window on the view's source, if strides can say that."""
    axes = [Variable(0, axis, size) for axis, size in enumerate(window.shape)]
    flat = combine(zip(map(single, axes), window.strides, strict=True), window.offset)
    index = through(flat, *view.window[:3], may_split=False)
    factors = dict(index.terms)
    if view.window.lookups or not all(isinstance(atom, Variable) for atom in factors):
        return None
    return ir.Window(window.shape, tuple(factors.get(axis, 0) for axis in axes), index.offset)


def _unary(name: str) -> Callable[["Array"], "Array"]:
    return lambda x: x.apply(name)


def _binary(name: str) -> Callable[["Array", "Array | float"], "Array"]:
    return lambda x, other: x.apply(name, other)


class Array:
    def __init__(
        self,
        graph: ir.Graph,
        source: ir.Node,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        shape = tuple(shape)
        strides = ir.contiguous_strides(shape) if strides is None else strides
        window = ir.Window(shape, (*strides,), offset)
        if isinstance(source, ir.Constant):
            window = ir.Window(shape, (0,) * len(shape))
        while isinstance(source, ir.View) and window.size and (inner := _composed(source, window)):
            source, window = source.source, inner
        self.graph, self.source, self.window = graph, source, window
        self.shape, self.strides, self.offset = window[:3]
        self.kind, self.size, self.ndim = source.kind, window.size, len(shape)

    @property
    def node(self) -> ir.Node:
        return self.graph.view(self.source, self.window)

    @property
    def constant(self) -> float | None:
        return self.source.value if isinstance(self.source, ir.Constant) else None

    def full(self, value: float, shape: Sequence[int] = (), kind: str | None = None) -> "Array":
        return full(self.graph, value, shape, kind or self.kind)

    def iota(self, axis: int, kind: str = I64) -> "Array":
        """Each element's position along an axis."""
        strides = [int(other == axis % self.ndim) for other in range(self.ndim)]
        counts = self.graph.add(ir.Iota, self.shape[axis], kind)
        return Array(self.graph, counts, self.shape, strides)

    # Views

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Array":
        return Array(self.graph, self.source, shape, strides, self.offset + shift)

    def reshape(self, *shape: int) -> "Array":
        return self if shape == self.shape else Array(self.graph, self.node, shape)

    def permute(self, order: Sequence[int]) -> "Array":
        return self.strided([self.shape[a] for a in order], [self.strides[a] for a in order])

    def expand(self, shape: Sequence[int]) -> "Array":
        if shape == self.shape and 1 not in shape:
            return self
        kept = [s * (n != 1) for n, s in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + kept)

    def unsqueeze(self, axis: int) -> "Array":
        at = axis % (self.ndim + 1)
        shape, strides = self.shape, self.strides
        return self.strided((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Array":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def last(self, axis: int) -> "Array":
        """With an axis moved to the end."""
        axis %= self.ndim
        return self.permute([*range(axis), *range(axis + 1, self.ndim), axis])

    def from_last(self, axis: int) -> "Array":
        axis, last = axis % self.ndim, self.ndim - 1
        return self.permute([*range(axis), last, *range(axis, last)])

    def packed(self) -> "Array":
        """A copy whose elements lie in memory in the order of its axes."""
        return Array(
            self.graph, self.graph.add(ir.Packed, self.size, self.kind, self.node), self.shape
        )

    def in_lanes_of(self, other: "Array") -> "Array":
        """The same values. Their first axis is the batch axis if that of `other` is.

        A packed copy has no batch axis, and nor has what is computed from it alone. So the result
        is a choice between the two arrays, which never falls on the other.
        """
        source = other.source
        if isinstance(source, ir.View):  # a gather that has a second use would be stored
            source = self.graph.view(source.source, source.window._replace(lookups=()))
        shape = (self.shape[0], *[1] * (self.ndim - 1))
        samples = Array(self.graph, source, shape, other.strides[:1] * self.ndim, other.offset)
        return self.full(True, (), BOOL).where(self, samples)

    # Elementwise

    def to(self, kind: str) -> "Array":
        if kind == self.kind:
            return self
        if self.constant is not None and (kind in FLOATS or math.isfinite(self.constant)):
            return self.full(self.constant, self.shape, kind)
        if isinstance(self.source, ir.Iota) and kind in (I32, I64):
            source = self.graph.add(ir.Iota, self.source.size, kind)
            return Array(self.graph, source, *self.window[:3])
        return elementwise("cast", [self], kind)

    def apply(self, name: str, *others: "Array | float") -> "Array":
        """An operation whose operands are first brought to one type."""
        x, *rest = operands = promoted([self, *others])
        if name in _NEUTRAL and rest[0].constant == _NEUTRAL[name]:
            return x.expand(broadcast(x.shape, rest[0].shape))
        if name in ("add", "mul") and x.constant is not None and rest[0].constant is None:
            return rest[0].apply(name, x)
        if x.kind == BOOL:
            name = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
        if x.kind == F64 and name in ("expm1", "log1p", "erf"):
            raise UnsupportedError(f"takes {name} of float64 numbers")
        return elementwise(name, operands, BOOL if name in _COMPARISONS else x.kind)

    def where(self, yes: "Array | float", no: "Array | float") -> "Array":
        first = yes if isinstance(yes, Array) else no if isinstance(no, Array) else None
        like = self.full(0, (), F32) if first is None else first
        _, a, b = promoted([like, yes, no])
        return elementwise("where", [self, a, b], a.kind)

    def __rsub__(self, other: float) -> "Array":
        return promoted([self, other])[1] - self

    def __rtruediv__(self, other: float) -> "Array":
        return self.full(other) / self

    def __neg__(self) -> "Array":
        return self * -1

    def __gt__(self, other: "Array | float") -> "Array":
        return promoted([self, other])[1] < self

    def __ge__(self, other: "Array | float") -> "Array":
        return promoted([self, other])[1] <= self

    def __invert__(self) -> "Array":
        return self.apply("xor", True if self.kind == BOOL else -1)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __truediv__ = _binary("sub"), _binary("div")
    __lt__, __le__, equals = _binary("lt"), _binary("le"), _binary("eq")
    __and__, __or__ = _binary("and"), _binary("or")
    exp, log, sqrt = _unary("exp"), _unary("log"), _unary("sqrt")

    def isnan(self) -> "Array":
        return self.apply("ne", self)

    def clamp(self, low: "Array | float", high: "Array | float") -> "Array":
        return self.apply("max", low).apply("min", high)

    def abs(self) -> "Array":
        return self.apply("abs") if self.kind in FLOATS else (self < 0).where(-self, self)

    # Reductions, which keep their axes with a size of 1

    def reduce(self, name: str, axes: Iterable[int]) -> "Array":
        reduced = sorted({axis % self.ndim for axis in axes}) if self.ndim else []
        kept = [axis for axis in range(self.ndim) if axis not in reduced]
        shape = [1 if axis in reduced else size for axis, size in enumerate(self.shape)]
        length = math.prod(self.shape[axis] for axis in reduced)
        if length <= 1:
            is_one = name == "mul" or (name, self.kind) == ("min", BOOL)  # for no elements
            return self if length else self.full(is_one, shape)
        source = self.permute(kept + reduced).node
        node = self.graph.add(ir.Reduce, self.size // length, self.kind, name, source, length)
        return Array(self.graph, node, shape)

    def sum(self, *axes: int) -> "Array":
        return self.reduce("add", axes)

    def mean(self, *axes: int) -> "Array":
        total = self.sum(*axes)
        return total / (self.size // total.size)


def full(graph: ir.Graph, value: float, shape: Sequence[int], kind: str) -> Array:
    value = float(value) if kind in FLOATS else int(bool(value) if kind == BOOL else value)
    return Array(graph, graph.add(ir.Constant, 1, kind, value), shape)


def promoted(operands: Sequence[Array | float]) -> list[Array]:
    """In one type, by PyTorch's rule: arrays with axes count most, and numbers least."""
    arrays = [x for x in operands if isinstance(x, Array)]
    numbers = [x for x in operands if not isinstance(x, Array)]
    groups = (
        [x.kind for x in arrays if x.ndim],
        [x.kind for x in arrays],
        [BOOL if isinstance(x, bool) else I64 if isinstance(x, int) else F32 for x in numbers],
    )
    widest = [max(group, key=PROMOTION.index) for group in groups if group]
    kind = max(widest, key=lambda kind: (kind != BOOL) + (kind in FLOATS))
    return [x.to(kind) if isinstance(x, Array) else arrays[0].full(x, (), kind) for x in operands]


def elementwise(name: str, operands: Sequence[Array], kind: str) -> Array:
    """It is computed once along an axis where all operands repeat."""
    graph, shape = operands[0].graph, broadcast(*(x.shape for x in operands))
    operands = [x.expand(shape) for x in operands]
    compact = [n if any(x.strides[a] for x in operands) else 1 for a, n in enumerate(shape)]
    nodes = tuple(x.strided(compact, x.strides).node for x in operands)
    node = graph.add(ir.Map, math.prod(compact), kind, name, nodes)
    return Array(graph, node, compact).expand(shape)


def piece(value: Array, place: ir.Window, accumulate: bool = False) -> ir.Piece:
    return ir.Piece(value.expand(place.shape).node, place.merged(), accumulate)


def external(graph: ir.Graph, memory: ir.Memory, size: int, kind: str) -> Array:
    return Array(graph, graph.add(ir.External, size, kind, memory, None), (size,))


def store(place: Array, value: Array) -> None:
    """The one write to a view of external memory."""
    memory, part = place.source, piece(value.to(place.kind), place.window)
    place.graph.add(ir.Write, memory.size, memory.kind, (part,), memory)


def assemble(like: Array, shape: ir.Shape, pieces: Sequence[ir.Piece], base: Array | None) -> Array:
    """A new array: `base`, with the pieces put in it. With no base they must cover it."""
    size, first = math.prod(shape), []
    if base is not None:
        node = base.expand(shape).node
        fresh = isinstance(node, ir.Write) and node.previous is None and len(node.pieces) < 64
        first = [*node.pieces] if fresh else [ir.Piece(node, ir.Window((size,), (1,)).merged())]  # type: ignore[attr-defined]
    filled = tuple(part for part in (*first, *pieces) if part.value.size)
    return Array(like.graph, like.graph.add(ir.Write, size, like.kind, filled), shape)


def place(shape: ir.Shape, part: ir.Shape, starts: Sequence[int]) -> ir.Window:
    """The window of a box in a contiguous array."""
    strides = ir.contiguous_strides(shape)
    return ir.Window(part, strides, sum(a * b for a, b in zip(starts, strides, strict=True)))


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    shape, starts, pieces = list(parts[0].shape), [0] * parts[0].ndim, []
    shape[axis] = sum(part.shape[axis] for part in parts)
    for part in parts:
        pieces.append(piece(part, place(tuple(shape), part.shape, starts)))
        starts[axis] += part.shape[axis]
    return assemble(parts[0], tuple(shape), pieces, None)


def pad(x: Array, before: Sequence[int], after: Sequence[int], value: float = 0) -> Array:
    """Along the last axes. A negative amount cuts."""
    starts, shape = [0] * x.ndim, list(x.shape)
    for axis, (a, b) in enumerate(zip(before, after, strict=True), x.ndim - len(before)):
        starts[axis], shape[axis] = max(a, 0), shape[axis] + a + b
        x = x.narrow(axis, max(-a, 0), x.shape[axis] + min(a, 0) + min(b, 0))
    if tuple(shape) == x.shape:
        return x
    return assemble(x, (*shape,), [piece(x, place((*shape,), x.shape, starts))], x.full(value))


def contract(a: Array, b: Array, axes: int = 1, roundable: str | None = None) -> Array:
    """The sum of a product over its last axes, which are dropped. See `ROUNDABLE`."""
    product = a * b
    is_whole = all(x.kind == F32 and x.constant is None for x in (a, b))
    if roundable and is_whole and 0 not in product.strides[-axes:]:
        marked = elementwise(roundable, [a, b], F32)
        if marked.source.size == marked.size and math.prod(marked.shape[-axes:]) > 1:
            product = marked
    return product.sum(*range(-axes, 0)).reshape(*product.shape[:-axes])
