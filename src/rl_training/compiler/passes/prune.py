"""Computes only the parts of an array that are read.

Autograd takes the gradient of all of a concatenated input, for one, where only that of one part
may be needed.
"""

import collections
from collections.abc import Sequence

from rl_training.compiler.ir.arrays import Array
from rl_training.compiler.ir.graph import (
    Graph,
    Map,
    Node,
    Reduce,
    View,
    Window,
    contiguous_strides,
    is_external,
)

_LARGEST_SHARE, _MOST_PARTS = 0.75, 4  # of an array that is computed in parts

Wanted = dict[Node, dict[Window, None]]  # the parts of each node that are read, in a fixed order


def _whole(node: Node) -> Window:
    return Window((node.size,), (1,))


def _part(x: Array) -> tuple[Window, Sequence[int]]:
    """The elements of its source that an array shows, and its strides among those alone."""
    moving = [axis for axis in range(x.ndim) if x.strides[axis] and x.shape[axis] > 1]
    moving.sort(key=lambda axis: -x.strides[axis])
    part = x.permute(moving).window
    if part.repeats:
        return _whole(x.source), x.strides
    strides = dict(zip(moving, contiguous_strides(part.shape), strict=True))
    return part, [strides.get(axis, 0) for axis in range(x.ndim)]


def _operands(graph: Graph, node: Node, part: Window) -> list[Array]:
    """What one part of a map or a reduction is computed from."""
    if isinstance(node, Reduce):
        strides = (*(stride * node.length for stride in part.strides), 1)
        part = Window((*part.shape, node.length), strides, part.offset * node.length)
    return [Array(graph, operand, *part[:3]) for operand in node.operands()]


def _viewed(graph: Graph, node: Node) -> Array | None:
    if isinstance(node, View) and not node.window.lookups:
        return Array(graph, node.source, *node.window[:3])
    return None


def _wanted(graph: Graph, nodes: Sequence[Node]) -> tuple[Wanted, set[Node]]:
    """What is read of each node, and the nodes that are worth computing in parts."""
    wanted: Wanted = collections.defaultdict(dict)
    in_parts: set[Node] = set()
    for node in reversed(nodes):
        if node not in wanted and not is_external(node):
            continue
        parts, read = wanted[node], []
        few = sum(part.size for part in parts) <= _LARGEST_SHARE * node.size
        if isinstance(node, Map | Reduce) and few and len(parts) <= _MOST_PARTS:
            in_parts.add(node)
            read = [x for part in parts for x in _operands(graph, node, part)]
        elif viewed := _viewed(graph, node):
            read = [viewed]
        else:
            for operand in node.operands():
                wanted[operand][_whole(operand)] = None
        for x in read:
            wanted[x.source][_part(x)[0]] = None
    return wanted, in_parts


def prune(graph: Graph) -> Graph:
    nodes, result = graph.needed(), Graph()
    wanted, in_parts = _wanted(graph, nodes)
    if not in_parts:
        return graph
    new: dict[Node, Node] = {}
    new_parts: dict[tuple[Node, Window], Node] = {}

    def read(x: Array) -> Node:
        if x.source not in in_parts:
            return result.view(new[x.source], x.window)
        part, strides = _part(x)
        return Array(result, new_parts[x.source, part], x.shape, strides).node

    for node in filter(wanted.__contains__, nodes):
        if node not in in_parts:
            viewed = _viewed(graph, node)
            new[node] = read(viewed) if viewed else result.copy(node, new)
            continue
        for part in wanted[node]:
            operands, form = tuple(map(read, _operands(graph, node, part))), (part.size, node.kind)
            if isinstance(node, Reduce):
                new_parts[node, part] = result.add(Reduce, *form, node.name, *operands, node.length)
            elif isinstance(node, Map):
                new_parts[node, part] = result.add(Map, *form, node.name, operands)
    return result
