"""Rewrites the reductions that would be slow as they stand.

A weight's gradient sums over samples, which lie in the lanes, so one operand is transposed first.
The patches of a single image are copied side by side. A long sum is taken in two levels.
"""

import itertools
import math

from rl_training.compiler.ir import graph as ir
from rl_training.compiler.ir.arrays import Array, concatenate
from rl_training.compiler.ir.index import Variable, combine, single, through
from rl_training.compiler.passes.lanes import Layout, find_lanes
from rl_training.compiler.targets.target import Target

_LONGEST_TRANSPOSED = 1024  # sums longer than this are as quick along the lanes
_SHORT_SUM, _LARGE_COPY = 256, 2**17  # past both, a convolution's copy costs more than it saves
_FEWEST_USES = 8  # of each element of a copy
_LONG_SUM, _PARTIAL_SUM = 16_384, 1024


def on_common_axes(
    graph: ir.Graph, factors: tuple[ir.Node, ...], cuts: set[int]
) -> list[Array] | None:
    """The factors with one shape, whose axes begin at least at the given flat strides."""
    views = [
        (x.source, x.window)
        if isinstance(x, ir.View) and not x.window.lookups
        else (x, ir.Window((x.size,), (1,)))
        for x in factors
    ]
    cuts = cuts.union([1, factors[0].size], *(ir.contiguous_strides(w.shape) for _, w in views))
    steps = list(itertools.pairwise(sorted(cuts, reverse=True)))
    if any(outer % inner for outer, inner in steps):
        return None
    axes = [Variable(0, inner, outer // inner) for outer, inner in steps]
    flat, shape = combine((single(axis), axis.step) for axis in axes), [axis.size for axis in axes]
    indices = [through(flat, *window[:3], may_split=False) for _, window in views]
    return [
        Array(graph, source, shape, [index.stride(axis) or 0 for axis in axes], index.offset)
        for (source, _), index in zip(views, indices, strict=True)
    ]


def _packed(x: Array, order: list[int]) -> Array:
    """The same array, read from a copy whose axes lie in the given order."""
    order = [axis for axis in order if x.strides[axis]]
    compact = x.permute(order)
    strides = dict(zip(order, ir.contiguous_strides(compact.shape), strict=True))
    copy = x.graph.add(ir.Packed, compact.size, x.kind, compact.node)
    return Array(x.graph, copy, x.shape, [strides.get(axis, 0) for axis in range(x.ndim)])


def _distinct(x: Array) -> ir.Window:
    return x.permute([axis for axis in range(x.ndim) if x.strides[axis]]).window


def _in_whole_panels(factors: list[Array], axis: int, panel: int, target: Target) -> ir.Node:
    """The sum of products in two parts along its last kept axis. The last panel overlaps."""
    graph, shape, parts = factors[0].graph, factors[0].shape, []
    rest = shape[axis] % panel
    for start, width in ((0, shape[axis] - rest), (shape[axis] - panel, panel)):
        a, b = (x.narrow(axis, start, width) for x in factors)
        product = graph.add(ir.Map, a.size, a.kind, "mul", (a.node, b.node))
        length = math.prod(shape[axis + 1 :])
        sums = graph.add(ir.Reduce, a.size // length, a.kind, "add", product, length)
        packed = _with_packed_factor(graph, sums, True, target) or sums
        parts.append(Array(graph, packed, a.shape[: axis + 1]))
    return concatenate([parts[0], parts[1].narrow(axis, panel - rest, rest)], axis).node


def _with_packed_factor(
    graph: ir.Graph, node: ir.Reduce, laned: bool, target: Target
) -> ir.Node | None:
    lanes, factors = target.lanes, ir.factors_of(node)
    arrays = factors and on_common_axes(graph, factors, {node.length})
    if not factors or not arrays:
        return None
    shape = arrays[0].shape
    kept = sum(stride >= node.length for stride in ir.contiguous_strides(shape))
    if laned:
        if not kept or shape[kept - 1] < 0.75 * lanes or node.length > _LONGEST_TRANSPOSED:
            return None
        panel = lanes * target.registers // 8  # the width of a tile
        if shape[kept - 1] > 2 * panel and shape[kept - 1] % panel:
            return _in_whole_panels(arrays, kept - 1, panel, target)
        if shape[kept - 1] > panel and shape[kept - 1] % panel == 0:
            arrays = on_common_axes(graph, factors, {node.length, node.length * panel}) or arrays
            shape, kept = arrays[0].shape, kept + 1
        order = [*range(kept - 1), *range(kept, len(shape)), kept - 1]
        wanted = [bool(x.strides[kept - 1]) and not _distinct(x).repeats for x in arrays]
    else:
        order = list(range(len(shape)))
        wanted = [len(ir.Window(shape[kept:], x.strides[kept:]).merged().shape) > 1 for x in arrays]
    if sum(wanted) != 1 or math.prod(shape) < _FEWEST_USES * _distinct(arrays[wanted[1]]).size:
        return None
    over_positions = laned and len(shape) - kept > 1 and node.length > _SHORT_SUM
    if over_positions and _distinct(arrays[wanted[1]]).size > _LARGE_COPY:
        return None
    arrays[wanted[1]] = _packed(arrays[wanted[1]], order)
    product = graph.add(ir.Map, node.source.size, node.kind, "mul", tuple(x.node for x in arrays))
    return graph.add(ir.Reduce, node.size, node.kind, node.name, product, node.length)


def _in_two_levels(graph: ir.Graph, node: ir.Reduce) -> ir.Node:
    x, (count, rest) = Array(graph, node.source, [node.length]), divmod(node.length, _PARTIAL_SUM)
    total = x.strided((count, _PARTIAL_SUM), (_PARTIAL_SUM, 1)).reduce(node.name, [1])
    total = total.reduce(node.name, [0])
    if rest:
        total = total.apply(node.name, x.narrow(0, node.length - rest, rest).reduce(node.name, [0]))
    return total.node


def _rewritten(
    graph: ir.Graph, node: ir.Reduce, old: ir.Reduce, layout: Layout, target: Target
) -> ir.Node:
    laned = layout[old.source] is not None
    if layout[old] or (isinstance(node.source, ir.Map) and node.source.name == "dot"):
        return node
    if node.size == 1 and node.length >= _LONG_SUM and not laned:
        return _in_two_levels(graph, node)
    return _with_packed_factor(graph, node, laned, target) or node


def pack(graph: ir.Graph, target: Target) -> ir.Graph:
    nodes, result = graph.needed(), ir.Graph()
    layout, new = find_lanes(nodes), dict[ir.Node, ir.Node]()
    for old in nodes:
        result.where = old.where
        node = result.copy(old, new)
        if isinstance(node, ir.Reduce) and isinstance(old, ir.Reduce):
            node = _rewritten(result, node, old, layout, target)
        new[old] = node
    return result
