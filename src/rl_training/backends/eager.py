"""The `torch` backend: a learner's methods, called as they are."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rl_training.algorithms.learner import Learner, Memory, seeded
from rl_training.backends.batches import as_inputs, batches_for, send
from rl_training.data.agent_replay import AgentReplay, Draw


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
    def __init__(self, learner: Learner, threads: int) -> None:
        self._learner, self._threads = learner, threads

    def call(
        self, function: Callable[..., Any], seed: int | None, obs: np.ndarray, *others: Memory
    ) -> Any:
        """A method of the learner that takes observations and gives several tensors, on arrays."""
        learner, device = self._learner, self._learner.device

        def tensor(array: np.ndarray) -> torch.Tensor:
            return send(torch.from_numpy(np.ascontiguousarray(array)), device)

        with torch_threads(self._threads), seeded(seed, device), torch.no_grad():
            results = function(
                as_inputs([tensor(part) for part in learner.obs.split(obs)]),
                *(None if other is None else tensor(other) for other in others),
            )
        return [None if result is None else result.cpu().numpy() for result in results]

    def outputs(self, obs: np.ndarray, noise: Memory, memory: Memory, seed: int | None) -> Any:
        return self.call(self._learner.outputs, seed, obs, noise, memory)

    def update(self, replay: AgentReplay, draw: Draw) -> Callable[[int], None]:
        """A function that learns from what `draw` holds. It takes a seed for torch's draws."""
        batches = batches_for(self._learner, replay, draw, fixed_shapes=False)

        def update(seed: int) -> None:
            batches.gather()
            with torch_threads(self._threads), seeded(seed, self._learner.device):
                batches.learn()

        return update
