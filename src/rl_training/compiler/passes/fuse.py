"""Fusion: decides which nodes are stored. Each of the others is computed where it is used."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_training.compiler.ir import graph as ir
from rl_training.compiler.ir.elements import cost
from rl_training.compiler.passes.lanes import Layout

# Operations that are cheaper to repeat than to store: few, if the array stays in the first cache.
_MOST_RECOMPUTED, _MOST_RECOMPUTED_IF_SMALL, _SMALL = 24, 3, 8192
_COSTLIEST_EPILOGUE = 10  # it is written out for every cell of a tile
_DEEPEST = 48

Root = tuple[ir.Node, int]  # a stored node, and which piece of it: one kernel


class _Use(NamedTuple):
    root: Root
    views: Any  # those on the way from the root
    repeated: bool  # whether each element is needed more than once


@dataclass
class Fusion:
    nodes: Sequence[ir.Node]
    layout: Layout
    stored: set[ir.Node]
    overwritten_at: dict[ir.Node, int]  # of each state of external memory: the write that ends it

    def lines(self) -> Iterator[str]:
        for node in filter(self.stored.__contains__, self.nodes):
            lanes = self.layout[node] or ""
            yield f"{node}: {type(node).__name__} {node.kind}[{node.size}] {lanes}"


def _is_plain_view(node: ir.Node) -> bool:
    return isinstance(node, ir.View) and not node.window.lookups


def _behind_views(node: ir.Node) -> ir.Node:
    while isinstance(node, ir.View) and not node.window.lookups:
        node = node.source
    return node


def _recomputable(nodes: Sequence[ir.Node]) -> dict[ir.Node, frozenset[ir.Node]]:
    """Nodes made by a few cheap operations from external memory and from much smaller arrays."""
    found: dict[ir.Node, frozenset[ir.Node]] = {}
    for node in nodes:
        if ir.is_external(node) or not node.operands():
            found[node] = frozenset()
        elif isinstance(node, ir.View) and not node.window.lookups:
            moving = (n for n, stride in zip(*node.window[:2], strict=True) if stride)
            if 4 * math.prod(moving) <= node.size:
                found[node] = frozenset()
            elif node.source in found:
                found[node] = found[node.source]
        elif (
            isinstance(node, ir.Map) and cost(node.name) <= 1 and found.keys() >= {*node.arguments}
        ):
            operations = frozenset([node]).union(*(found[x] for x in node.arguments))
            most = _MOST_RECOMPUTED if node.size > _SMALL else _MOST_RECOMPUTED_IF_SMALL
            if len(operations) <= most:
                found[node] = operations
    return found


def fuse(nodes: Sequence[ir.Node], layout: Layout) -> Fusion:
    ends = {
        n.previous: n.number for n in nodes if isinstance(n, ir.Write) and n.previous is not None
    }
    recomputable, stored = _recomputable(nodes), set[ir.Node]()
    uses: dict[ir.Node, dict[_Use, int]] = collections.defaultdict(dict)  # each with its depth
    costs: collections.Counter[Root] = collections.Counter()
    deadlines: dict[Root, float] = collections.defaultdict(lambda: math.inf)
    adding_products: set[Root] = set()

    def use(operands: Sequence[ir.Node], sites: dict[_Use, int]) -> None:
        for operand in operands:
            uses[operand].update(sites)

    for node in reversed(nodes):
        own = uses[node]
        if isinstance(node, ir.Write):
            stored.add(node)
            for number, piece in enumerate(node.pieces):
                use(ir.operands_of(piece), {_Use((node, number), (), False): 0})
            continue
        if not node.operands():
            continue
        sources = [_behind_views(operand) for operand in node.operands()]
        deadline = min(ends.get(source, math.inf) for source in sources)
        adds = isinstance(node, ir.Map) and node.name == "add"
        adds_product = adds and any(map(ir.factors_of, sources))
        # A single number is computed once, ahead of the loops of each kernel that uses it.
        hoisted = isinstance(node, ir.Map) and node.size == 1 and cost(node.name) < 10
        slight = node in recomputable and len(recomputable[node]) <= 2
        repeats = (s.repeated and not (slight and isinstance(s.root[0], ir.Map)) for s in own)
        if not _is_plain_view(node) and (
            isinstance(node, ir.Reduce | ir.Packed)
            or any(site.root[0].number > deadline for site in own)
            or (not hoisted and (any(repeats) or (len(own) > 1 and node not in recomputable)))
            or max(own.values()) > _DEEPEST
            or (adds_product and any(site.root in adding_products for site in own))
        ):
            stored.add(node)
            own = {_Use((node, 0), (), False): 0}
        for site in own:
            costs[site.root] += cost(node.name) if isinstance(node, ir.Map) and not hoisted else 0
            deadlines[site.root] = min(deadlines[site.root], deadline)
            if adds_product:
                adding_products.add(site.root)
        deeper = {s: depth + 1 for s, depth in own.items()}
        use(node.operands()[isinstance(node, ir.View) :], deeper)
        if isinstance(node, ir.View):
            again = node.window.repeats or bool(node.window.lookups)
            through = {
                _Use(site.root, (site.views, node), site.repeated or again): depth + 1
                for site, depth in own.items()
            }
            use([node.source], through)

    # A reduction with one use is finished by the kernel that uses it, if that one does little.
    taken: set[Root] = set()
    for node in reversed(nodes):
        if isinstance(node, ir.Reduce) and len(uses[node]) == 1:
            ((root, _, repeated),) = uses[node]
            user = root[0]
            if (
                not repeated
                and not isinstance(user, ir.Reduce | ir.Packed)
                and not (isinstance(user, ir.Write) and user.pieces[root[1]].window.lookups)
                and root not in taken
                and costs[root] <= _COSTLIEST_EPILOGUE
                and user.number < deadlines[node, 0]
                and (layout[node] is None) == (layout[user] is None)
            ):
                taken.add(root)
                stored.remove(node)
    return Fusion(nodes, layout, stored, ends)
