"""How far rounding alone can move a recording's results.

No fixed tolerance can say that. Adam's first step has the same size for a gradient of 1e-9 as for
one of 1, and a near tie in `argmax` or a unit at a ReLU's corner can fall either way. So the
operations are run again on torch, each with somewhat more rounding error than compiled code has.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.trace.counter import map_leaves
from rl_training.compiler.trace.record import Operation, Recording, Reference

_LOST = 2**6 - 1  # the bits of each number that are rounded away
_OF_LARGEST = 2e-6  # the error of a convolution's results
_LARGEST_ROUNDED = 2**20  # elements of an input. One that is larger, such as a table, is only read
_BITS = {torch.float32: np.int32, torch.float64: np.int64}
_SKIPPED = ("_assert_async", "_efficientzerotensor")  # new memory holds zeros already
_SELECTIONS = ("topk", "kthvalue", "median")


def elements(memory: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(memory)


def _in_order(name: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Torch leaves open which of equal elements these select. Compiled code takes the first."""
    if name == "topk":
        count, axis, largest, _ = args
        order = x.sort(dim=axis, descending=largest, stable=True)
        return tuple(part.narrow(axis, 0, count) for part in order)
    rank, axis, _ = args if name == "kthvalue" else ((x.shape[args[0]] + 1) // 2, *args)
    return tuple(part.select(axis, rank - 1) for part in x.sort(dim=axis, stable=True))


class _Rerun:
    def __init__(self, recording: Recording, rng: np.random.Generator) -> None:
        self._storages, self._rng = recording.storages, rng
        self.memory = {
            number: elements(backup, self._storages[number].tensor.dtype).clone()
            for number, backup in recording.backups.items()
        }

    def _window(self, place: Reference) -> Tensor:
        if place.storage not in self.memory:
            storage = self._storages[place.storage]
            self.memory[place.storage] = (
                elements(storage.tensor.untyped_storage(), place.dtype)
                if storage.external
                else torch.zeros(storage.size, dtype=place.dtype)
            )
        return self.memory[place.storage].as_strided(*place[2:])

    def _rounded(self, x: Tensor) -> Tensor:
        """Up or down at random. Whole numbers stay as they are, and so do rounded ones."""
        if x.dtype not in _BITS or not x.numel():
            return x
        bits = x.contiguous().view(-1).numpy().view(_BITS[x.dtype])
        rounded = bits + (np.frombuffer(self._rng.bytes(len(bits)), np.uint8) & _LOST)
        rounded &= ~_LOST
        return torch.from_numpy(rounded).view(x.dtype).view(x.shape)

    def _blurred(self, x: Tensor) -> Tensor:
        """Winograd's sums err in proportion to their neighbours, so even a 0 is not exact."""
        if not x.is_floating_point() or not x.numel():
            return x
        noise = np.frombuffer(self._rng.bytes(x.numel()), np.int8).reshape(x.shape)
        scale = _OF_LARGEST / 128 * float(torch.linalg.vector_norm(x, torch.inf))
        return torch.from_numpy(noise.astype(np.float32)).mul_(scale).add_(x)

    def run(self, operation: Operation) -> None:
        operator, args, kwargs, written = operation.original

        def operand(place: Any) -> Any:
            if not isinstance(place, Reference):
                return place
            x = self._window(place)
            is_input = self._storages[place.storage].external and place not in written
            return self._rounded(x) if is_input and x.numel() <= _LARGEST_ROUNDED else x

        selects = operation.name in _SELECTIONS and len(operation.results) == 2
        if selects and operation.args[0].shape:
            result: Any = _in_order(operation.name, *map(operand, operation.args))
        else:
            result = operator(*map_leaves(args, operand), **map_leaves(kwargs, operand))
        results = result if isinstance(result, list | tuple) else [result]
        for place, x in zip(operation.results, results, strict=True):
            if place is not None and not self._storages[place.storage].external:  # else in place
                x = self._blurred(x) if operation.name.startswith("convolution") else x
                x = self._rounded(x) if x.is_floating_point() else x.clone()
                self._window(place).copy_(x.reshape(place.shape))


def roughly(recording: Recording, seed: int) -> dict[int, Tensor]:
    """What each external storage that is written then holds, by its number. None is changed.

    Raises what an operation raises, as it may where rounding has changed an index.
    """
    rerun = _Rerun(recording, np.random.default_rng(seed))
    with torch.no_grad():
        for operation in recording.operations:
            if operation.name not in _SKIPPED and "empty" not in operation.name:
                rerun.run(operation)
    return {number: rerun.memory[number] for number in recording.backups}
