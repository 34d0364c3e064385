"""The fields of a transition, and where each lies in a row of float32 numbers."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]


class Schema:
    """Fields lie side by side in the order of `shapes`, so reading a row costs few cache misses.

    The methods take rows as an array or a tensor `(..., width)`, and return views.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = dict(shapes)
        ends = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
        self.slices = dict(zip(shapes, map(slice, ends, ends[1:]), strict=True))
        self.width = ends[-1]

    def field(self, rows: Any, name: str) -> Any:
        """One field, as `(..., *its shape)`."""
        shape, columns = self.shapes[name], self.slices[name]
        if len(shape) > 1:
            return rows[..., columns].reshape(*rows.shape[:-1], *shape)
        return rows[..., columns if shape else columns.start]

    def split(self, rows: Any) -> dict[str, Any]:
        """Every field, by name."""
        return {name: self.field(rows, name) for name in self.shapes}

    def columns(self, rows: Any) -> dict[str, Any]:
        """Every field as `(..., its width)`, which is the form that compiled loops can index."""
        return {name: rows[..., columns] for name, columns in self.slices.items()}
