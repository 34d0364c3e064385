"""Proportional prioritized replay (Schaul et al., 2016), on a binary tree.

A row is drawn with probability p / sum(p), where p = (|loss| + 1e-6) ** alpha. Node n has the
children 2n and 2n + 1, the root is 1, and the rows are the leaves. A parent is always computed
anew from its children, so rounding errors cannot pile up.
"""

import math

import numpy as np

from rl_training.storage.tree import Tree, read

FLOOR = 1e-6

# Columns of the tree. A new row has a priority in SUM alone until its loss is measured: if it
# counted towards PEAK, new rows could hand one huge priority on to each other for ever.
SUM, PEAK = range(2)


class Priorities:
    """`add`, `update` and `draw` are written to be compiled."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self._alpha = float(alpha)
        self._leaves = 1 << (capacity - 1).bit_length()
        self._tree = np.zeros((2 * self._leaves, 2))

    def _set(self, row: int, total: float, peak: float) -> None:
        tree, node = self._tree, self._leaves + row
        tree[node, SUM], tree[node, PEAK] = total, peak
        while node > 1:
            total, peak = total + tree[node ^ 1, SUM], max(peak, tree[node ^ 1, PEAK])
            node >>= 1
            tree[node, SUM], tree[node, PEAK] = total, peak

    def add(self, row: int) -> None:
        """Give a new row the highest measured priority that replay holds now."""
        peak = self._tree[1, PEAK]
        self._set(row, peak if peak else 1.0, 0.0)

    def update(self, rows: np.ndarray, losses: np.ndarray) -> None:
        for sample in range(len(rows)):
            priority = (abs(float(losses[sample])) + FLOOR) ** self._alpha
            self._set(rows[sample], priority, priority)

    def draw(self, points: np.ndarray, rows: np.ndarray, weights: np.ndarray, beta: float) -> None:
        """Fill `rows`, and `weights` with probability ** -beta over the batch's largest.

        `points` holds uniform numbers. Each becomes a point in its own equal part of the total.
        """
        tree, size = self._tree, len(rows)
        for sample in range(size):
            rows[sample], points[sample] = 1, (sample + points[sample]) / size * tree[1, SUM]
        while rows[0] < self._leaves:  # a level at a time, so that cache misses overlap
            for sample in range(size):
                left = 2 * rows[sample]
                right = int(points[sample] >= tree[left, SUM]) & int(tree[left + 1, SUM] > 0)
                rows[sample] = left + right
                points[sample] -= right * tree[left, SUM]
        least = math.inf
        for sample in range(size):
            least = min(least, tree[rows[sample], SUM])
        for sample in range(size):
            weights[sample] = (least / tree[rows[sample], SUM]) ** beta
            rows[sample] -= self._leaves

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
