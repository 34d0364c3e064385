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


class _Acting:
    """`outputs` for one observation. Several are taken in turn, so each gets the same numbers."""

    def __init__(self, learner: Learner, *examples: np.ndarray | None) -> None:
        self._learner = learner
        self._obs, self._noise, self._memory = (None if x is None else x.copy() for x in examples)
        self._parts = learner.obs.split(self._obs)  # type: ignore[arg-type]
        self._results: list[np.ndarray] = []
        self._function = CompiledFunction("outputs", self._on_torch, learner, (), Workspace(1))

    def _on_torch(self) -> None:
        noise, memory = (
            x if x is None else torch.from_numpy(x) for x in (self._noise, self._memory)
        )
        obs = as_inputs([torch.from_numpy(part) for part in self._parts])
        with torch.no_grad():
            results = [x for x in self._learner.outputs(obs, noise, memory) if x is not None]
            if not self._results:
                kinds = [str(x.dtype).removeprefix("torch.") for x in results]
                self._results = list(map(np.empty, [x.shape for x in results], kinds))
            for array, result in zip(self._results, results, strict=True):
                torch.from_numpy(array).copy_(result)

    def results(self) -> tuple[np.ndarray, Memory]:
        results = self._results
        return results[0].copy(), results[1].copy() if len(results) > 1 else None

    def __call__(self, obs: np.ndarray, noise: Memory, memory: Memory, seed: int | None) -> Any:
        self._obs[...] = obs  # type: ignore[index]
        if len(self._parts) > 1:  # the images are views of it, and the features are a copy
            self._parts[0][...] = self._learner.obs.split(obs)[0]
        if noise is not None:
            self._noise[...] = noise  # type: ignore[index]
        if memory is not None:
            self._memory[...] = memory  # type: ignore[index]
        try:
            self._function(seed)
        except RefusedError as refused:
            refused.result = self.results()
            raise
        return self.results()


class FusedBackend:
    """Its methods raise `RefusedError` for code that cannot be compiled."""

    def __init__(self, learner: Learner, threads: int) -> None:
        self._learner, self._workspace = learner, Workspace(threads)
        self._acting: dict[tuple[Any, ...], _Acting] = {}
        self._lock = threading.Lock()

    def outputs(self, obs: np.ndarray, noise: Memory, memory: Memory, seed: int | None) -> Any:
        if len(obs) != 1:
            given = (obs, noise, memory)
            rows = ([x if x is None else x[n : n + 1] for x in given] for n in range(len(obs)))
            results = zip(*(self.outputs(*row, seed) for row in rows), strict=True)  # type: ignore[call-arg, arg-type]
            return [None if parts[0] is None else np.concatenate(parts) for parts in results]
        form = (noise is None or noise.shape, memory is None)
        with self._lock:
            if form not in self._acting:
                self._acting[form] = _Acting(self._learner, obs, noise, memory)
            return self._acting[form](obs, noise, memory, seed)

    def update(self, replay: AgentReplay, draw: Draw) -> Callable[[int], None]:
        learner, workspace = self._learner, self._workspace
        batches = batches_for(learner, replay, draw, fixed_shapes=True)
        without_masks, with_masks = (
            CompiledFunction("learn", batches.learn, learner, batches.batch_axes, workspace)
            for _ in range(2)
        )

        def update(seed: int) -> None:
            batches.gather()
            (with_masks if replay.masked else without_masks)(seed)

        return update
