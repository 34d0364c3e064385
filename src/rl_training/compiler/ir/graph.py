"""The primitives that every recorded operation is lowered to.

A node is a flat array that never changes. Shapes exist only in windows, which say how one
array's elements lie in another.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from rl_training.compiler.ir.elements import PRODUCTS

Shape = tuple[int, ...]
Memory = int | str  # external memory: the number of a recording's storage, or a name
AnyNode = TypeVar("AnyNode", bound="Node")


class Lanes(NamedTuple):
    """The axis of a flat array that runs over samples."""

    stride: int
    size: int


@dataclass(eq=False, repr=False)
class Node:
    size: int
    kind: str
    number: int = field(init=False, default=-1)  # nodes are numbered in the program's order
    where: str | None = field(init=False, default=None)  # the line that first needed it

    def operands(self) -> Sequence["Node"]:
        return ()

    def __repr__(self) -> str:
        return f"n{self.number}"


class Window(NamedTuple):
    """Element (i, ...) is at offset + i * strides[0] + ..., plus each lookup times its stride."""

    shape: Shape
    strides: Shape
    offset: int = 0
    lookups: tuple[tuple[Node, int, int], ...] = ()  # indices, their bound and their stride

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def repeats(self) -> bool:
        """Whether an element may be seen more than once, leaving lookups aside."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    def merged(self) -> "Window":
        """The same, with the fewest axes."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if strides and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            elif size != 1:
                shape.append(size)
                strides.append(stride)
        return Window(tuple(shape), tuple(strides), self.offset, self.lookups)

    def is_all_of(self, size: int) -> bool:
        """Whether this merged window shows an array of `size` elements as it is."""
        return self.size == size and self.strides in ((), (1,)) and not self.lookups


class Piece(NamedTuple):
    value: Node
    window: Window  # where it goes
    accumulate: bool = False


@dataclass(eq=False, repr=False)
class Constant(Node):
    value: float


@dataclass(eq=False, repr=False)
class Iota(Node):
    """Each element is its own position."""


@dataclass(eq=False, repr=False)
class External(Node):
    """Memory that outlives the program, as it is when the program starts."""

    memory: Memory
    lanes: Lanes | None = None


@dataclass(eq=False, repr=False)
class View(Node):
    source: Node
    window: Window

    def operands(self) -> Sequence[Node]:
        return [self.source, *(indices for indices, _, _ in self.window.lookups)]


@dataclass(eq=False, repr=False)
class Map(Node):
    name: str
    arguments: tuple[Node, ...]

    def operands(self) -> Sequence[Node]:
        return self.arguments


@dataclass(eq=False, repr=False)
class Packed(Node):
    """A copy whose elements lie in memory in their flat order."""

    source: Node

    def operands(self) -> Sequence[Node]:
        return [self.source]


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """The sum, product, maximum or minimum of each run of `length` elements."""

    name: str
    source: Node
    length: int

    def operands(self) -> Sequence[Node]:
        return [self.source]


@dataclass(eq=False, repr=False)
class Write(Node):
    """Pieces put in place, in order: in a new array, or over `previous` in external memory."""

    pieces: tuple[Piece, ...]
    previous: Node | None = None

    def operands(self) -> Sequence[Node]:
        return [node for piece in self.pieces for node in operands_of(piece)]


def operands_of(piece: Piece) -> list[Node]:
    return [piece.value, *(indices for indices, _, _ in piece.window.lookups)]


def is_external(node: Node) -> bool:
    return isinstance(node, External) or (isinstance(node, Write) and node.previous is not None)


def factors_of(node: Node) -> tuple[Node, ...] | None:
    """The two operands of a sum of products, such as a matrix product or a convolution."""
    if isinstance(node, Reduce) and node.name == "add" and isinstance(node.source, Map):
        return node.source.arguments if node.source.name in PRODUCTS else None
    return None


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _renewed(value: Any, new: dict[Node, Node]) -> Any:
    if isinstance(value, Node):
        return new[value]
    if isinstance(value, tuple):
        items = [_renewed(item, new) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


class Graph:
    """Makes nodes, each only once. Its results are its writes to external memory."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.where: str | None = None  # of the nodes that are added now

    def add(self, cls: type[AnyNode], *values: Any) -> AnyNode:
        key = (cls, *values, repr(values[-1]) if cls is Constant else None)  # -0.0 is not 0.0
        if key not in self._nodes:
            self._nodes[key] = node = cls(*values)
            node.number, node.where = len(self._nodes), self.where
        return self._nodes[key]  # type: ignore[return-value]

    def copy(self, node: Node, new: dict[Node, Node]) -> Node:
        """A node of another graph, with each operand's counterpart in `new`."""
        values = (getattr(node, one.name) for one in fields(node) if one.init)
        return self.add(type(node), *(_renewed(value, new) for value in values))

    def view(self, source: Node, window: Window) -> Node:
        window = window.merged()
        if isinstance(source, Constant):
            return self.add(Constant, window.size, source.kind, source.value)
        if window.is_all_of(source.size):
            return source
        return self.add(View, window.size, source.kind, source, window)

    def needed(self) -> list[Node]:
        """The nodes that the results depend on, in order."""
        wanted = {node for node in self._nodes.values() if is_external(node)}
        for node in reversed(self._nodes.values()):
            if node in wanted:
                wanted.update(node.operands())
        return [node for node in self._nodes.values() if node in wanted]

    def lines(self) -> Iterator[str]:
        for node in self.needed():
            hidden = ("size", "kind", "number", "where")
            details = " ".join(str(v) for name, v in vars(node).items() if name not in hidden)
            yield f"{node}: {node.kind}[{node.size}] = {type(node).__name__} {details}"
