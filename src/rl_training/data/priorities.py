"""Proportional prioritized replay (Schaul et al., 2016), on a binary tree in compiled code.

A row is drawn with probability p / sum(p), where p = (|loss| + 1e-6) ** alpha. Node n has the
children 2n and 2n + 1, the root is 1, and the rows are the leaves. A parent is always computed
anew from its children, so rounding errors cannot pile up.
"""

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.storage.tree import Tree, read

FLOOR = 1e-6

# Columns of the tree. A new row has a priority in SUM alone until its loss is measured: if it
# counted towards PEAK, new rows could hand one huge priority on to each other for ever.
SUM, PEAK = range(2)


@kernel
def _set(tree: np.ndarray, row: int, priority: float, peak: float) -> None:
    node = len(tree) // 2 + row
    tree[node, SUM], tree[node, PEAK] = priority, peak
    while node > 1:
        priority += tree[node ^ 1, SUM]
        peak = max(peak, tree[node ^ 1, PEAK])
        node >>= 1
        tree[node, SUM], tree[node, PEAK] = priority, peak


@Entry
def _add(tree: np.ndarray, row: int) -> None:
    _set(tree, row, tree[1, PEAK] if tree[1, PEAK] > 0 else 1.0, 0.0)


@Entry
def _update(tree: np.ndarray, rows: np.ndarray, losses: np.ndarray, alpha: float) -> None:
    for sample in range(len(rows)):
        priority = (abs(losses[sample]) + FLOOR) ** alpha
        _set(tree, rows[sample], priority, priority)


@Entry
def _draw(
    tree: np.ndarray, points: np.ndarray, beta: float, rows: np.ndarray, weights: np.ndarray
) -> None:
    leaves, samples = len(tree) // 2, len(rows)
    for sample in range(samples):  # one point in each of `samples` equal parts of the total
        points[sample] = (sample + points[sample]) / samples * tree[1, SUM]
        rows[sample] = 1
    while rows[0] < leaves:  # a level at a time, so that the samples' cache misses overlap
        for sample in range(samples):
            left = 2 * rows[sample]
            right = (points[sample] >= tree[left, SUM]) & (tree[left + 1, SUM] > 0)
            points[sample] -= right * tree[left, SUM]
            rows[sample] = left + right
    lowest = np.inf
    for node in rows:
        lowest = min(lowest, tree[node, SUM])
    for sample in range(samples):
        weights[sample] = (lowest / tree[rows[sample], SUM]) ** beta
        rows[sample] -= leaves


class Priorities:
    def __init__(self, capacity: int, alpha: float) -> None:
        self._alpha = float(alpha)
        self._leaves = 1 << (capacity - 1).bit_length()
        self._tree = tree = np.zeros((2 * self._leaves, 2))
        rows, floats = np.zeros(1, np.intp), np.zeros(1, np.float32)
        self._add = _add.compile_for(tree, 0)
        self._update = _update.compile_for(tree, rows, floats, 0.0)
        self._draw = _draw.compile_for(tree, np.zeros(1), 0.0, rows, floats)

    def add(self, row: int) -> None:
        """Give a new row the highest measured priority that replay holds now."""
        self._add(self._tree, row)

    def update(self, rows: np.ndarray, losses: np.ndarray) -> None:
        self._update(self._tree, rows, losses, self._alpha)

    def draw(
        self, rng: np.random.Generator, beta: float, rows: np.ndarray, weights: np.ndarray
    ) -> None:
        """Fill `rows`, and `weights` with probability ** -beta over the batch's largest."""
        self._draw(self._tree, rng.random(len(rows)), beta, rows, weights)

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
