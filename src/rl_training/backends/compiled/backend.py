"""A learner's updates and acting, each through a compiled function."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl_training.algorithms.learner import Learner, Memory
from rl_training.backends.batches import as_inputs, batches_for
from rl_training.backends.compiled.function import CompiledFunction, RefusedError
from rl_training.backends.compiled.program import Workspace
from rl_training.data.agent_replay import AgentReplay, Draw

Acted = tuple[np.ndarray, Memory]


def _row(number: int, *arrays: Memory) -> tuple[Any, Any, Any]:
    obs, noise, memory = (None if x is None else x[number : number + 1] for x in arrays)
    return obs, noise, memory


class _Acting:
    """`outputs` for one observation, with arrays that stay in place for its inputs and results."""

    def __init__(
        self, learner: Learner, watched: bool, obs: np.ndarray, noise: Memory, memory: Memory
    ) -> None:
        self._learner, self._obs = learner, obs.copy()
        self._noise: Any = None if noise is None else noise.copy()
        self._memory: Any = None if memory is None else memory.copy()
        self._features, *self._images = learner.obs.split(self._obs)
        self._results: list[np.ndarray] = []
        self._function = CompiledFunction(
            "outputs", self._on_torch, learner, (), Workspace(1), watched
        ).call

    def _on_torch(self) -> None:
        given = (self._noise, self._memory)
        noise, memory = (None if x is None else torch.from_numpy(x) for x in given)
        obs = as_inputs([torch.from_numpy(part) for part in (self._features, *self._images)])
        with torch.no_grad():
            results = [x for x in self._learner.outputs(obs, noise, memory) if x is not None]
            self._results = self._results or [
                np.empty(x.shape, str(x.dtype).removeprefix("torch.")) for x in results
            ]
            for array, result in zip(self._results, results, strict=True):
                torch.from_numpy(array).copy_(result)

    def call(self, obs: np.ndarray, noise: Memory, memory: Memory, seed: int | None) -> Acted:
        self._obs[...] = obs
        if self._images:  # they are views of it, and the features beside them are a copy
            self._features[...] = self._learner.obs.split(obs)[0]
        if noise is not None:
            self._noise[...] = noise
        if memory is not None:
            self._memory[...] = memory
        try:
            self._function(seed)
        except RefusedError as refused:
            refused.result = (*self._results, None)[:2]
            raise
        results = self._results
        return results[0].copy(), results[1].copy() if len(results) > 1 else None


class FusedBackend:
    """Its methods raise `RefusedError` for code that cannot be compiled."""

    def __init__(self, learner: Learner, threads: int, watched: bool = True) -> None:
        self._learner, self._workspace, self._watched = learner, Workspace(threads), watched
        self._acting: dict[tuple[Any, ...], _Acting] = {}
        self._lock = threading.Lock()

    def outputs(self, obs: np.ndarray, noise: Memory, memory: Memory, seed: int | None) -> Acted:
        """Rows are taken one at a time, so each gets the same numbers in any batch."""
        form = (noise is None or noise.shape[1:], memory is None)
        with self._lock:
            if form not in self._acting:
                self._acting[form] = _Acting(
                    self._learner, self._watched, *_row(0, obs, noise, memory)
                )
            call = self._acting[form].call
            if len(obs) == 1:
                return call(obs, noise, memory, seed)
            rows = [call(*_row(n, obs, noise, memory), seed) for n in range(len(obs))]
        outputs, memories = zip(*rows, strict=True)
        return np.concatenate(outputs), None if memories[0] is None else np.concatenate(memories)

    def update(self, replay: AgentReplay, draw: Draw) -> Callable[[int], None]:
        learner, workspace = self._learner, self._workspace
        batches = batches_for(learner, replay, draw, fixed_shapes=True)
        without_masks, with_masks = (
            CompiledFunction(
                "learn", batches.learn, learner, batches.batch_axes, workspace, self._watched
            ).call
            for _ in range(2)
        )

        def update(seed: int) -> None:
            batches.gather()
            (with_masks if replay.masked else without_masks)(seed)

        return update
