"""Proportional prioritized replay (Schaul et al., 2016), on a binary tree in compiled code.

A row is drawn with probability p / sum(p), where p = (|loss| + 1e-6) ** alpha. Node n has the
children 2n and 2n + 1, the root is 1, and the rows are the leaves. A parent is always computed
anew from its children, so rounding errors cannot pile up.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from rl_training.native.loading import PREFIX, address
from rl_training.storage.tree import Tree, read

FLOOR = 1e-6

# Columns of the tree. A new row has a priority in SUM alone until its loss is measured: if it
# counted towards PEAK, new rows could hand one huge priority on to each other for ever.
SUM, PEAK = range(2)

_SOURCE = f"""
declare double @llvm.maxnum.f64(double, double)

; Gives each row its pair of numbers, and each node above it their sum and their maximum.
define void {PREFIX}set(ptr %tree, i64 %leaves, ptr %rows, ptr %pairs, i64 %count) nounwind {{
entry:
  br label %leaf
leaf:
  %sample = phi i64 [0, %entry], [%following, %root]
  %row.at = getelementptr i64, ptr %rows, i64 %sample
  %pair.at = getelementptr [2 x double], ptr %pairs, i64 %sample
  %row = load i64, ptr %row.at
  %given = load [2 x double], ptr %pair.at
  %first = add i64 %leaves, %row
  br label %write
write:
  %node = phi i64 [%first, %leaf], [%parent, %climb]
  %pair = phi [2 x double] [%given, %leaf], [%joined, %climb]
  %node.at = getelementptr [2 x double], ptr %tree, i64 %node
  store [2 x double] %pair, ptr %node.at
  %top = icmp eq i64 %node, 1
  br i1 %top, label %root, label %climb
climb:
  %sibling = xor i64 %node, 1
  %sibling.at = getelementptr [2 x double], ptr %tree, i64 %sibling
  %other = load [2 x double], ptr %sibling.at
  %own.sum = extractvalue [2 x double] %pair, {SUM}
  %other.sum = extractvalue [2 x double] %other, {SUM}
  %own.peak = extractvalue [2 x double] %pair, {PEAK}
  %other.peak = extractvalue [2 x double] %other, {PEAK}
  %sum = fadd double %own.sum, %other.sum
  %peak = call double @llvm.maxnum.f64(double %own.peak, double %other.peak)
  %half = insertvalue [2 x double] poison, double %sum, {SUM}
  %joined = insertvalue [2 x double] %half, double %peak, {PEAK}
  %parent = lshr i64 %node, 1
  br label %write
root:
  %following = add i64 %sample, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %leaf, label %done
done:
  ret void
}}

; Takes each node down to the leaf that holds its point, a level at a time, so that the samples'
; cache misses overlap.
define void {PREFIX}descend(ptr %tree, i64 %leaves, ptr %nodes, ptr %points, i64 %count) nounwind {{
entry:
  br label %level
level:
  %first = load i64, ptr %nodes
  %inner = icmp ult i64 %first, %leaves
  br i1 %inner, label %step, label %done
step:
  %sample = phi i64 [0, %level], [%following, %step]
  %node.at = getelementptr i64, ptr %nodes, i64 %sample
  %point.at = getelementptr double, ptr %points, i64 %sample
  %node = load i64, ptr %node.at
  %point = load double, ptr %point.at
  %left = shl i64 %node, 1
  %right = add i64 %left, 1
  %left.at = getelementptr [2 x double], ptr %tree, i64 %left, i64 {SUM}
  %right.at = getelementptr [2 x double], ptr %tree, i64 %right, i64 {SUM}
  %left.sum = load double, ptr %left.at
  %right.sum = load double, ptr %right.at
  %past = fcmp oge double %point, %left.sum
  %filled = fcmp ogt double %right.sum, 0.0
  %turn = and i1 %past, %filled
  %factor = uitofp i1 %turn to double
  %passed = fmul double %factor, %left.sum
  %rest = fsub double %point, %passed
  %side = zext i1 %turn to i64
  %child = add i64 %left, %side
  store double %rest, ptr %point.at
  store i64 %child, ptr %node.at
  %following = add i64 %sample, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %step, label %level
done:
  ret void
}}
"""


@functools.cache
def _compiled(name: str) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address(_SOURCE, name))


class _Call:
    """One of the two functions, bound to its arrays: a whole number and `width` floats a sample."""

    def __init__(self, name: str, tree: np.ndarray, count: int, width: int) -> None:
        self.nodes, self.numbers = np.zeros(count, np.int64), np.zeros((count, width))
        arrays = (self.nodes.ctypes.data, self.numbers.ctypes.data)
        self.run = functools.partial(
            _compiled(name), tree.ctypes.data, len(tree) // 2, *arrays, count
        )


class Priorities:
    def __init__(self, capacity: int, alpha: float) -> None:
        self._alpha = float(alpha)
        self._leaves = 1 << (capacity - 1).bit_length()
        self._tree = tree = np.zeros((2 * self._leaves, 2))
        self._add = _Call("set", tree, 1, 2)
        self._update = functools.cache(lambda count: _Call("set", tree, count, 2))
        self._descend = functools.cache(lambda count: _Call("descend", tree, count, 1))

    def add(self, row: int) -> None:
        """Give a new row the highest measured priority that replay holds now."""
        call = self._add
        call.nodes[0], call.numbers[0, SUM] = row, self._tree.item(1, PEAK) or 1.0
        call.run()

    def update(self, rows: np.ndarray, losses: np.ndarray) -> None:
        call = self._update(len(rows))
        call.nodes[:] = rows
        call.numbers.T[:] = (np.abs(losses, dtype=float) + FLOOR) ** self._alpha
        call.run()

    def draw(
        self, rng: np.random.Generator, beta: float, rows: np.ndarray, weights: np.ndarray
    ) -> None:
        """Fill `rows`, and `weights` with probability ** -beta over the batch's largest."""
        count, call = len(rows), self._descend(len(rows))
        call.nodes[:] = 1  # with one point in each of `count` equal parts of the total
        call.numbers[:, 0] = (np.arange(count) + rng.random(count)) / count * self._tree[1, SUM]
        call.run()
        priorities = self._tree[call.nodes, SUM]
        weights[:] = (priorities.min() / priorities) ** beta
        np.subtract(call.nodes, self._leaves, out=rows)

    def state(self, filled: int) -> Tree:
        return {"leaves": self._tree[self._leaves :][:filled]}

    def restore(self, state: Tree, filled: int) -> None:
        tree, level = self._tree, self._leaves
        leaves = read(state["leaves"], (filled, 2), np.float64)
        if not (np.isfinite(leaves).all() and (leaves[:, SUM] > 0).all()):
            raise ValueError("a priority is not a positive number")
        tree[level : level + filled] = leaves
        while level > 1:
            left, right = tree[level : 2 * level : 2], tree[level + 1 : 2 * level : 2]
            tree[level // 2 : level, SUM] = left[:, SUM] + right[:, SUM]
            tree[level // 2 : level, PEAK] = np.maximum(left[:, PEAK], right[:, PEAK])
            level //= 2
