"""The `torch` backend: a learner's methods, called as they are."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rl_training.algorithms.learner import Learner, seeded
from rl_training.backends.acting import Forward
from rl_training.backends.batches import Batches

Seeded = Callable[[int | None], Any]  # it takes a seed for torch's draws


@contextlib.contextmanager
def torch_threads(threads: int) -> Iterator[None]:
    """Torch's thread count is global, so it is put back after each use."""
    found = torch.get_num_threads()
    if found == threads:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(found)


class TorchBackend:
    fixed_shapes = False

    def __init__(self, learner: Learner, threads: int) -> None:
        self._device, self._threads = learner.device, threads

    def seeded(self, function: Callable[[], Any]) -> Seeded:
        def call(seed: int | None) -> Any:
            with torch_threads(self._threads), seeded(seed, self._device):
                return function()

        return call

    def outputs(self, forward: Forward) -> Seeded:
        return self.seeded(forward.outputs)

    def update(self, batches: Batches) -> Seeded:
        return self.seeded(batches.learn)
