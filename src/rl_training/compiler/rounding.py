"""How far rounding alone can move a recording's results.

No fixed tolerance can say that. Adam's first step has the same size for a gradient of 1e-9 as for
one of 1, and a near tie in `argmax` or a unit at a ReLU's corner can fall either way. So the
operations are run again on torch, each with somewhat more rounding error than compiled code has.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.rerun import Rerun
from rl_training.compiler.trace.recording import Operation, Recording, Reference, elements

_LOST = 2**6 - 1  # the bits of each number that are rounded away
_LOST_IN_BFLOAT16 = 2**16 - 1
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward")
_OF_LARGEST = 2e-6  # the error of a convolution's results
_LARGEST_ROUNDED = 2**20  # elements of an input. One that is larger, such as a table, is only read
_BITS = {torch.float32: np.int32, torch.float64: np.int64}
_SELECTIONS = ("topk", "kthvalue", "median")


def _in_order(name: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Torch leaves open which of equal elements these select. Compiled code takes the first."""
    if name == "topk":
        count, axis, largest, _ = args
        order = x.sort(dim=axis, descending=largest, stable=True)
        return tuple(part.narrow(axis, 0, count) for part in order)
    rank, axis, _ = args if name == "kthvalue" else ((x.shape[args[0]] + 1) // 2, *args)
    return tuple(part.select(axis, rank - 1) for part in x.sort(dim=axis, stable=True))


class _RoughRerun(Rerun):
    def __init__(self, recording: Recording, rng: np.random.Generator, in_bfloat16: bool) -> None:
        storages, backups = recording.storages, recording.backups.items()
        super().__init__(
            recording, {n: elements(x, storages[n].tensor.dtype).clone() for n, x in backups}
        )
        self._rng, self._in_bfloat16 = rng, in_bfloat16

    def _rounded(self, x: Tensor, lost: int = _LOST) -> Tensor:
        """Up or down at random. Whole numbers stay as they are, and so do rounded ones."""
        if x.dtype not in _BITS or not x.numel():
            return x
        bits = x.contiguous().view(-1).numpy().view(_BITS[x.dtype])
        kind = np.min_scalar_type(lost)
        rounded = bits + (np.frombuffer(self._rng.bytes(len(bits) * kind.itemsize), kind) & lost)
        rounded &= ~lost
        return torch.from_numpy(rounded).view(x.dtype).view(x.shape)

    def _blurred(self, x: Tensor) -> Tensor:
        """Winograd's sums err in proportion to their neighbours, so even a 0 is not exact."""
        if not x.is_floating_point() or not x.numel():
            return x
        noise = np.frombuffer(self._rng.bytes(x.numel()), np.int8).reshape(x.shape)
        scale = _OF_LARGEST / 128 * float(torch.linalg.vector_norm(x, torch.inf))
        return torch.from_numpy(noise.astype(np.float32)).mul_(scale).add_(x)

    def operand(self, place: Reference, operation: Operation) -> Tensor:
        x, external = self.window(place), self.storages[place.storage].external
        if self._in_bfloat16 and operation.name in _PRODUCTS and x.dtype == torch.float32:
            return self._rounded(x, _LOST_IN_BFLOAT16)
        is_input = external and place not in operation.original.written
        return self._rounded(x) if is_input and x.numel() <= _LARGEST_ROUNDED else x

    def compute(self, operation: Operation) -> list[Any]:
        selects = operation.name in _SELECTIONS and len(operation.results) == 2
        if selects and operation.args[0].shape:
            x, *options = operation.args
            return list(_in_order(operation.name, self.operand(x, operation), *options))
        return super().compute(operation)

    def result(self, x: Tensor, operation: Operation) -> Tensor:
        x = self._blurred(x) if operation.name.startswith("convolution") else x
        return self._rounded(x) if x.is_floating_point() else x.clone()


def roughly(recording: Recording, seed: int, in_bfloat16: bool = False) -> dict[int, Tensor]:
    """What each external storage that is written then holds, by its number. None is changed.

    Raises what an operation raises, as it may where rounding has changed an index.
    """
    rerun = _RoughRerun(recording, np.random.default_rng(seed), in_bfloat16)
    for operation in rerun.operations:
        rerun.run(operation)
    return {number: rerun.memory[number] for number in recording.backups}
