"""The `torch` backend: a learner's methods, called as they are."""

from collections.abc import Callable
from typing import Any

from rl_training.algorithms.learner import Learner
from rl_training.backends.acting import Forward
from rl_training.backends.batches import Batches
from rl_training.compiler.torch_state import seeded, torch_threads

Seeded = Callable[[int | None], Any]  # it takes a seed for torch's draws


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
