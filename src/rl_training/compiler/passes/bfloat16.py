"""Rounds the factors of large products to bfloat16. Their sums stay in float32.

The CPU multiplies pairs: each 32 bits hold two numbers, from two steps of the sum. So each factor
is copied into pairs first, in the order that the product reads it.
"""

import math
from collections.abc import Iterator, Sequence

from rl_training.compiler.ir import graph as ir
from rl_training.compiler.ir.arrays import Array, elementwise
from rl_training.compiler.ir.elements import F32, I32, ROUNDABLE
from rl_training.compiler.passes.lanes import Layout, find_lanes
from rl_training.compiler.passes.pack import on_common_axes
from rl_training.compiler.targets.target import TILES, Target
from rl_training.compiler.targets.tiling import largest_divisor

_SHORTEST_SUM, _FEWEST_PRODUCTS = 32, 2**18
_FEWEST_USES = 32  # of each number, which pay for its copy


def _factors(node: ir.Node, kinds: Sequence[str] = ROUNDABLE) -> Sequence[ir.Node]:
    source = node.source if isinstance(node, ir.Reduce) else None
    return source.arguments if isinstance(source, ir.Map) and source.name in kinds else ()


def _behind(node: ir.Node) -> tuple[ir.Node, ir.Window]:
    if isinstance(node, ir.View):
        return node.source, node.window
    return node, ir.Window((node.size,), (1,))


def _origins(nodes: Sequence[ir.Node], layout: Layout) -> dict[ir.Node, set[ir.Node]]:
    """The products and the batch's own fields that each node follows from, element by element."""
    found: dict[ir.Node, set[ir.Node]] = {}
    for node in nodes:
        if _factors(node) or (isinstance(node, ir.External) and layout[node]):
            found[node] = {node} if node.kind == F32 else set()
        elif isinstance(node, ir.Reduce) or (isinstance(node, ir.View) and node.window.repeats):
            found[node] = set()
        else:
            found[node] = set().union(*(found[x] for x in node.operands() if x.kind == F32))
    return found


def _first_and_last_layers(nodes: Sequence[ir.Node], layout: Layout) -> Iterator[ir.Node]:
    """With three digits, a reading of 300.4 K would be 300, and close values would tie.

    A last layer is one whose results reach no layer with other weights. Its gradients, which read
    its weights the other way, are not among these.
    """
    origins = _origins(nodes, layout)
    products = [node for node in nodes if _factors(node, ["matmul"])]
    weights, forward, hidden = dict[ir.Node, object](), dict[object, object](), set[ir.Node]()
    for node in products:
        views = [_behind(factor) for factor in _factors(node)]
        reached = set().union(*(origins[source] for source, _ in views))
        if any(isinstance(origin, ir.External) for origin in reached):
            yield node
        for source, window in (view for view in views if layout[node] and not layout[view[0]]):
            weight = source, window.offset
            hidden.update(origin for origin in reached if weights.get(origin) != weight)
            if forward.setdefault(weight, window.strides[-1:]) == window.strides[-1:]:
                weights[node] = weight
    yield from weights.keys() - hidden


def _half(x: Array, axis: int) -> Array:
    return x.narrow(axis, 0, x.shape[axis] // 2)


def _split(x: Array, axis: int, *sizes: int) -> Array:
    strides = [x.strides[axis] * inner for inner in ir.contiguous_strides(sizes)]
    shape = (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    return x.strided(shape, (*x.strides[:axis], *strides, *x.strides[axis + 1 :]))


def _runs(x: Array) -> list[list[int]]:
    """The axes that move, in the order of memory. Those of overlapping windows are together."""
    runs, reach = list[list[int]](), 0
    moving = (axis for axis in range(x.ndim) if x.strides[axis] and x.shape[axis] > 1)
    for axis in sorted(moving, key=x.strides.__getitem__):
        if x.strides[axis] > reach:
            runs.append([])
        runs[-1].append(axis)
        reach += x.strides[axis] * (x.shape[axis] - 1)
    return runs[::-1]


def _compact(x: Array, runs: list[list[int]]) -> Array:
    """Each element once, with an axis for each run."""
    steps = [math.gcd(*(x.strides[axis] for axis in run)) for run in runs]
    spans = [sum(x.strides[axis] * (x.shape[axis] - 1) for axis in run) for run in runs]
    return x.strided([span // step + 1 for span, step in zip(spans, steps, strict=True)], steps)


def _distinct(x: Array) -> int:
    return _compact(x, _runs(x)).size


def _in_pairs(x: Array, distance: int, last: Sequence[int] | None) -> Array:
    """Each element with the one `distance` further on. The `last` axes end the copy's order.

    Without them, the copy has the samples in its lanes, as `x` has.
    """
    runs = _runs(x)
    for axis in last or ():
        runs.sort(key=lambda run: axis in run)
    low = _compact(x, runs)
    pairs = elementwise("pair", [low, low.strided(low.shape, low.strides, distance)], I32)
    pairs = pairs if last is None else pairs.packed()
    strides = [0] * x.ndim
    for run, step, stride in zip(runs, low.strides, pairs.strides, strict=True):
        for axis in run:
            strides[axis] = x.strides[axis] // step * stride
    return pairs.strided(x.shape, strides)


def _depth_axis(arrays: Sequence[Array], kept: int, target: Target) -> list[int]:
    """AMX reads one factor by rows that run along the sum."""
    shape = arrays[0].shape
    deepest = max(range(kept, len(shape)), key=lambda axis: (largest_divisor(shape[axis]), axis))
    return [deepest] if target.products == TILES else []


def _by_samples(arrays: list[Array], kept: int, layout: Layout, target: Target) -> list[Array]:
    """For a layer's results or its inputs' gradients, which have a sample in each lane."""
    shape = arrays[0].shape
    axes = [a for a in range(kept, len(shape)) if shape[a] % 2 == 0]
    if not (axes := [axis for axis in axes if all(x.strides[axis] for x in arrays)]):
        return []
    axis = min(axes, key=lambda axis: sum(_distinct(_half(x, axis)) for x in arrays))
    halves = [_half(x, axis) for x in arrays]
    last = _depth_axis(halves, kept, target)
    return [
        _in_pairs(x, x.strides[axis] * x.shape[axis], None if layout.get(x.source) else last)
        for x in halves
    ]


def _over_samples(arrays: list[Array], kept: int, axis: int, target: Target) -> list[Array]:
    """For a weight's gradient. A pair's samples are a block apart, so one thread has both."""
    shape, lanes = arrays[0].shape, target.lanes
    own = [(a, n) for a in range(kept) for n in (0, 1) if not arrays[1 - n].strides[a]]
    own = [(a, n) for a, n in own if [a] in _runs(arrays[n]) and shape[a] >= lanes]
    if not own or shape[axis] % (2 * lanes):
        return []
    own = [(a, n) for a, n in own if max(map(len, _runs(arrays[n]))) == 1] or own
    (across, vectors), distances = max(own), [x.strides[axis] * lanes for x in arrays]
    arrays = [_split(x, axis, shape[axis] // (2 * lanes), 2, lanes) for x in arrays]
    # The axis of 2 gives its place to the lanes, which come last in the sum.
    order = [*range(axis + 1), *range(axis + 3, len(shape) + 2), axis + 2]
    panel = lanes * target.registers // 8
    panel = panel if shape[across] % panel == 0 else shape[across]
    arrays = [_split(x.permute(order), across, shape[across] // panel, panel) for x in arrays]
    summed = range(kept + 1, arrays[0].ndim)
    lasts = [[summed[-1]], [*summed, across + 1]]
    return [_in_pairs(x, distances[n], lasts[n == vectors]) for n, x in enumerate(arrays)]


def _is_large(arrays: Sequence[Array], node: ir.Reduce) -> bool:
    products = node.source.size
    is_long = node.length >= _SHORTEST_SUM and products >= _FEWEST_PRODUCTS
    return is_long and products >= _FEWEST_USES * max(map(_distinct, arrays))


def _rounded(graph: ir.Graph, node: ir.Reduce, layout: Layout, target: Target) -> ir.Node | None:
    samples = layout[node.source]
    cuts = {node.length, *((samples.stride, math.prod(samples)) if samples else ())}
    arrays = on_common_axes(graph, tuple(_factors(node)), cuts)
    if not arrays or not _is_large(arrays, node):
        return None
    steps = ir.contiguous_strides(arrays[0].shape)
    kept = sum(step >= node.length for step in steps)
    if samples and samples.stride < node.length:
        arrays = _over_samples(arrays, kept, steps.index(samples.stride), target)
    else:
        arrays = _by_samples(arrays, kept, layout, target)
    if not arrays:
        return None
    dots = graph.add(ir.Map, node.source.size // 2, F32, "dot", tuple(x.node for x in arrays))
    return graph.add(ir.Reduce, node.size, F32, "add", dots, node.length // 2)


def round_products(graph: ir.Graph, target: Target) -> ir.Graph:
    """Each product that the rules have marked as `ROUNDABLE` becomes a plain one, or of pairs."""
    nodes, result = graph.needed(), ir.Graph()
    old_layout, layout = find_lanes(nodes), dict[ir.Node, ir.Lanes | None]()
    exact, new = set(_first_and_last_layers(nodes, old_layout)), dict[ir.Node, ir.Node]()
    for old in nodes:
        result.where = old.where
        node = result.copy(old, new)
        if isinstance(node, ir.Reduce) and (factors := _factors(node)):
            rounded = None if old in exact else _rounded(result, node, layout, target)
            plain = result.add(ir.Map, node.source.size, F32, "mul", tuple(factors))
            node = rounded or result.add(ir.Reduce, node.size, F32, "add", plain, node.length)
        new[old], layout[node] = node, old_layout[old]
    return result
