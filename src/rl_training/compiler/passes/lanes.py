"""Layout: finds the axis of each node that runs over samples.

Such a node is stored with one sample in each lane of a vector, so that every operation on samples
is vectorised, whatever its other axes are. A wrong guess here costs time and nothing else.
"""

from collections.abc import Iterable, Sequence

from rl_training.compiler.ir.graph import (
    External,
    Lanes,
    Map,
    Node,
    Packed,
    Reduce,
    View,
    Window,
    Write,
    contiguous_strides,
    is_external,
)

Layout = dict[Node, Lanes | None]


def _moved(lanes: Lanes | None, window: Window, inward: bool, size: int) -> Lanes | None:
    """From the memory that a window shows to the window's own flat order, or the other way."""
    if lanes is None:
        return None
    for count, stride, step in zip(*window[:2], contiguous_strides(window.shape), strict=True):
        have, want = (stride, step) if inward else (step, stride)
        if have and want and lanes.stride % have == 0:
            inner = lanes.stride // have
            if count % (inner * lanes.size) == 0 and size % (inner * want * lanes.size) == 0:
                return Lanes(inner * want, lanes.size)
    return None


def _first(candidates: Iterable[Lanes | None]) -> Lanes | None:
    return next(filter(None, candidates), None)


def _from_operands(node: Node, layout: Layout) -> Lanes | None:
    if isinstance(node, External):
        return node.lanes
    if isinstance(node, View):
        looked_up = (layout[indices] for indices, _, _ in node.window.lookups)
        return _moved(layout[node.source], node.window, True, node.size) or _first(looked_up)
    if isinstance(node, Map):
        return _first(map(layout.get, node.arguments))
    if isinstance(node, Reduce):
        lanes = layout[node.source]
        kept = lanes is not None and lanes.stride % node.length == 0
        return Lanes(lanes.stride // node.length, lanes.size) if lanes and kept else None
    if isinstance(node, Write) and node.previous is None:
        return _first(_moved(layout[p.value], p.window, False, node.size) for p in node.pieces)
    return None


def _for_operands(node: Node, lanes: Lanes) -> Sequence[tuple[Node, Lanes | None]]:
    if isinstance(node, View):
        return [(node.source, _moved(lanes, node.window, False, node.source.size))]
    if isinstance(node, Reduce):
        return [(node.source, Lanes(lanes.stride * node.length, lanes.size))]
    if isinstance(node, Write):
        return [(p.value, _moved(lanes, p.window, True, p.value.size)) for p in node.pieces]
    return [(operand, lanes) for operand in node.operands()]


def find_lanes(nodes: Sequence[Node]) -> Layout:
    """From the inputs forwards, and then from the uses of what no input reaches, such as noise."""
    layout: Layout = {}
    for node in nodes:
        layout[node] = _from_operands(node, layout)
    for node in reversed(nodes):
        if lanes := layout[node]:
            for operand, wanted in _for_operands(node, lanes):
                fixed = is_external(operand) or isinstance(operand, Packed)
                if not layout[operand] and not fixed and operand.operands():
                    layout[operand] = wanted
    for node in nodes:
        layout[node] = layout[node] or _from_operands(node, layout)
    return layout
