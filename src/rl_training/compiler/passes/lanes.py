"""Layout: finds the axis of each node that runs over samples.

Such a node is stored with one sample in each lane of a vector, so that every operation on samples
is vectorised, whatever its other axes are. A wrong guess here costs time and nothing else.
"""

from collections.abc import Iterable, Sequence

from rl_training.compiler.ir import graph as ir

Layout = dict[ir.Node, ir.Lanes | None]


def _moved(lanes: ir.Lanes | None, window: ir.Window, inward: bool, size: int) -> ir.Lanes | None:
    """From the memory that a window shows to the window's own flat order, or the other way."""
    if lanes is None:
        return None
    for count, stride, step in zip(*window[:2], ir.contiguous_strides(window.shape), strict=True):
        have, want = (stride, step) if inward else (step, stride)
        if have and want and lanes.stride % have == 0:
            inner = lanes.stride // have
            if count % (inner * lanes.size) == 0 and size % (inner * want * lanes.size) == 0:
                return ir.Lanes(inner * want, lanes.size)
    return None


def _first(candidates: Iterable[ir.Lanes | None]) -> ir.Lanes | None:
    return next(filter(None, candidates), None)


def _from_operands(node: ir.Node, layout: Layout) -> ir.Lanes | None:
    if isinstance(node, ir.External):
        return node.lanes
    if isinstance(node, ir.View):
        looked_up = (layout[indices] for indices, _, _ in node.window.lookups)
        return _moved(layout[node.source], node.window, True, node.size) or _first(looked_up)
    if isinstance(node, ir.Map):
        return _first(map(layout.get, node.arguments))
    if isinstance(node, ir.Reduce):
        lanes = layout[node.source]
        kept = lanes is not None and lanes.stride % node.length == 0
        return ir.Lanes(lanes.stride // node.length, lanes.size) if lanes and kept else None
    if isinstance(node, ir.Write) and node.previous is None:
        return _first(_moved(layout[p.value], p.window, False, node.size) for p in node.pieces)
    return None


def _for_operands(node: ir.Node, lanes: ir.Lanes) -> Sequence[tuple[ir.Node, ir.Lanes | None]]:
    if isinstance(node, ir.View):
        return [(node.source, _moved(lanes, node.window, False, node.source.size))]
    if isinstance(node, ir.Reduce):
        return [(node.source, ir.Lanes(lanes.stride * node.length, lanes.size))]
    if isinstance(node, ir.Write):
        return [(p.value, _moved(lanes, p.window, True, p.value.size)) for p in node.pieces]
    return [(operand, lanes) for operand in node.operands()]


def find_lanes(nodes: Sequence[ir.Node]) -> Layout:
    """From the inputs forwards, and then from the uses of what no input reaches, such as noise."""
    layout: Layout = {}
    for node in nodes:
        layout[node] = _from_operands(node, layout)
    for node in reversed(nodes):
        if lanes := layout[node]:
            for operand, wanted in _for_operands(node, lanes):
                fixed = ir.is_external(operand) or isinstance(operand, ir.Packed)
                if not layout[operand] and not fixed and operand.operands():
                    layout[operand] = wanted
    for node in nodes:
        layout[node] = layout[node] or _from_operands(node, layout)
    return layout
