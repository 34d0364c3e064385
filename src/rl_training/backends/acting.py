"""A learner's `outputs` on arrays that stay in place, for both backends."""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rl_training.algorithms.learner import Learner
from rl_training.backends.batches import as_inputs, copied, normalized, send
from rl_training.errors import TrainingError
from rl_training.networks.encoders import Inputs


class ActingArrays:
    """What the network reads and writes for N rows. Without a memory, that has no columns."""

    def __init__(self, learner: Learner, action_size: int, rows: int) -> None:
        self.rows, self.obs = rows, learner.obs.zeros(rows)
        self.memory = np.zeros((rows, learner.memory_size), np.float32)
        self.next_memory = np.zeros_like(self.memory)
        self.outputs = np.zeros((rows, action_size), np.float32)
        self.hold: Callable[[ndarray], ndarray] | None = None  # makes acting noise persist
        self.first_outputs = self.outputs[0].data  # Python reads these sooner


class Forward:
    """`scaling` is a normalizer's, and `noise` shows the shape of the learner's acting noise."""

    def __init__(
        self, learner: Learner, arrays: ActingArrays, scaling: ndarray | None, noise: ndarray | None
    ) -> None:
        self._learner, self.noise = learner, None if noise is None else noise.copy()
        self._obs = [torch.from_numpy(part) for part in learner.obs.split(arrays.obs)]
        self._scaling = None if scaling is None else torch.from_numpy(scaling)
        self._noise = None if self.noise is None else torch.from_numpy(self.noise)
        self._memory = torch.from_numpy(arrays.memory) if learner.memory_size else None
        self._outputs = torch.from_numpy(arrays.outputs)
        self._next_memory = torch.from_numpy(arrays.next_memory)
        inputs = (*self._obs, self._noise, self._memory)
        self.batch_axes = [(x, 0) for x in inputs if x is not None and x.numel()]

    def _inputs(self) -> tuple[Inputs, Tensor | None, Tensor | None]:
        """The observations, the noise and the memory, on the learner's device."""
        features, *images = self._obs
        obs = as_inputs([copied(x) for x in (normalized(features, self._scaling), *images)])
        memory, noise = (None if x is None else copied(x) for x in (self._memory, self._noise))
        return send((obs, noise, memory), self._learner.device)

    @torch.no_grad()
    def outputs(self) -> None:
        outputs, memory = self._learner.outputs(*self._inputs())
        if outputs.shape != self._outputs.shape:
            raise TrainingError(
                f"the learner's outputs have shape {tuple(outputs.shape)}, "
                f"but must have shape {tuple(self._outputs.shape)}."
            )
        self._outputs.copy_(outputs)
        if memory is not None and self._memory is not None:
            self._next_memory.copy_(memory)

    @torch.no_grad()
    def distribution(self) -> list[ndarray]:
        obs, _, memory = self._inputs()
        returns, probabilities = self._learner.distribution(obs, memory)
        return [x.cpu().numpy().copy() for x in (self._learner.unscaled(returns), probabilities)]
