"""`x[i]` for an index that is a 0-d tensor.

Torch reads such an index into Python and gives a view. A program needs it as data, so the recording
gathers a copy, and keeps the copy and its source in step, as a view would be.
"""

import collections
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_training.compiler.trace.hooks import storage_key


@dataclass(eq=False)
class _Pick:
    source: Tensor
    index: tuple[Any, ...]  # slices, and a tensor of one element at `axis`
    axis: int
    copy: Tensor
    stale: bool = False
    tracked: bool = False  # whether autograd saw a write that made it stale


def _sides(pick: _Pick, tracked: bool) -> tuple[Tensor, Tensor]:
    return (pick.source, pick.copy) if tracked else (pick.source.data, pick.copy.data)


class Picks:
    def __init__(self) -> None:
        self._by_copy: dict[int, _Pick] = {}
        self._by_source: dict[int, list[_Pick]] = collections.defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._by_copy)

    def item(self, x: Tensor, index: Any) -> Any:
        """`x[index]`, for any index."""
        parts = index if isinstance(index, tuple) else (index,)
        others = [at for at, part in enumerate(parts) if not isinstance(part, slice)]
        at = parts[others[0]] if len(others) == 1 else None
        if not isinstance(at, Tensor) or at.ndim or at.dtype not in (torch.int64, torch.int32):
            return x[index]
        axis = others[0]
        index = (*parts[:axis], at[None].clone(), *parts[axis + 1 :])  # `at` may change later
        pick = _Pick(x, index, axis, x[index].squeeze(axis))
        self._by_copy[storage_key(pick.copy)] = pick
        self._by_source[storage_key(x)].append(pick)
        return pick.copy

    def before_use(self, tensor: Tensor) -> None:
        """Gather again, if the tensor is part of a copy whose source has been written."""
        pick = self._by_copy.get(storage_key(tensor))
        if pick is not None and pick.stale:
            self.before_use(pick.source)
            source, copy = _sides(pick, pick.tracked)
            with torch.set_grad_enabled(pick.tracked):
                copy.copy_(source[pick.index].squeeze(pick.axis))
            pick.stale = pick.tracked = False

    def after_write(self, tensor: Tensor, through: _Pick | None = None) -> None:
        """Pass a write on to the source, if the tensor is part of a copy."""
        tracked = tensor.requires_grad and torch.is_grad_enabled()
        self._outdate(tensor, tracked, through)
        if (pick := self._by_copy.get(storage_key(tensor))) is not None:
            source, copy = _sides(pick, tracked)
            source[pick.index] = copy.unsqueeze(pick.axis)
            self.after_write(source, pick)

    def _outdate(self, source: Tensor, tracked: bool, spared: _Pick | None = None) -> None:
        for pick in self._by_source.get(storage_key(source), ()):
            if pick is not spared:
                pick.stale, pick.tracked = True, pick.tracked or tracked
                self._outdate(pick.copy, tracked)

    def become_views(self) -> None:
        """For after the recording, as the code may have kept a copy for later calls."""
        for pick in self._by_copy.values():
            index = [int(part) if isinstance(part, Tensor) else part for part in pick.index]
            if not pick.copy.requires_grad and not pick.copy.is_inference():
                view = pick.source.data[tuple(index)]
                pick.copy.data = view if view.shape == pick.copy.shape else pick.copy.data
