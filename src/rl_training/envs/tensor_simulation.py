"""N copies of a `TensorEnv` on arrays that stay in place, compiled where that can be done."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rl_training.compiler.errors import RefusedError
from rl_training.compiler.function import CompiledFunction
from rl_training.compiler.shortcut import Shortcut, no_shortcut
from rl_training.compiler.targets.target import host_target
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.compiler.trace import hooks
from rl_training.envs.tensor_dynamics import Dynamics, Outcome, Tensors, dtype_for
from rl_training.errors import NotCompiledError, warn

Arrays = dict[str, np.ndarray]


def _arrays_like(tensors: Tensors, rows: int) -> Arrays:
    forms = ((name, x.shape[1:], x.detach().numpy().dtype) for name, x in tensors.items())
    return {name: np.zeros((rows, *shape), dtype) for name, shape, dtype in forms}


def _array_for(space: Space, rows: int) -> np.ndarray:
    return np.zeros((rows, *(space.shape or ())), dtype_for(space))


def _tensors(arrays: Arrays) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


class Function:
    """`reset` or `step`. Call it with a seed, unless its `shortcut` has taken that seed."""

    def __init__(
        self, name: str, run: Callable[[], None], info: Arrays, backend: str, **options: Any
    ) -> None:
        self.name, self.info, self._run, self._backend = name, info, run, backend
        self.shortcut: Shortcut = no_shortcut
        self.nan_origins: list[str] = []
        self.refusal: str | None = None  # why it runs on torch
        self._compiled = CompiledFunction(run, on_nan=self.nan_origins.append, **options)
        if backend == "torch":
            self.refusal = "the backend is torch"
        elif not hooks.AVAILABLE:
            self._refuse(f"torch {torch.__version__} cannot be recorded")

    def _refuse(self, cause: str) -> None:
        if self._backend == "fused":
            raise NotCompiledError(f"in the environment's {self.name}, {cause}")
        self.refusal = cause
        warn(f"The environment's {self.name} runs on torch, which is slower: {cause}.")

    def needs_python(self) -> str | None:
        """Why it has no shortcut, as far as its calls so far show."""
        if self.refusal or all(x.segments.are_all_compiled() for x in self._compiled.variants):
            return self.refusal
        return f"its {self.name} prints, or has an operation that only torch can run"

    def __call__(self, seed: int) -> None:
        if self.refusal is not None:
            with torch_threads(1), seeded(seed):
                return self._run()
        self.shortcut = no_shortcut
        try:
            with torch.inference_mode(False):
                self._compiled(seed)
            self.shortcut = self._compiled.shortcut
        except RefusedError as refused:  # this call has run on torch
            if self._backend == "fused":
                refused.undo()
            self._refuse(str(refused))


class Simulation:
    """`step` reads `actions`. `reset` begins new episodes in the rows that are `waiting`.

    Both write `state`, `obs`, `has_nan` and their own `info`. After a reset, `obs` and `info` mean
    nothing in the other rows.
    """

    def __init__(self, dynamics: Dynamics, rows: int, backend: str) -> None:
        self.state = _arrays_like(dynamics.first["reset"].state, rows)
        self.obs, self.actions = (
            _array_for(x, rows) for x in (dynamics.observations, dynamics.actions)
        )
        self.rewards, self.terminated = np.zeros(rows), np.zeros(rows, bool)
        self.waiting, self.has_nan = np.ones(rows, bool), np.zeros(1, bool)
        infos = {name: _arrays_like(first.info, rows) for name, first in dynamics.first.items()}
        with torch.inference_mode(False):
            state, info = _tensors(self.state), {name: _tensors(x) for name, x in infos.items()}
            given = _tensors(
                {"obs": self.obs, "reward": self.rewards, "terminated": self.terminated}
            )
            actions, waiting, has_nan = map(
                torch.from_numpy, (self.actions, self.waiting, self.has_nan)
            )

        def keep(outcome: Outcome, info: Tensors) -> None:
            for places, results in zip((state, given, info), outcome, strict=True):
                for name, x in results.items():
                    places[name].copy_(x)
            floats = (x for x in state.values() if x.is_floating_point() and x.numel())
            has_nan.copy_(sum(((x != x).int().amax() for x in floats), torch.zeros(())) > 0)

        def chosen(new: Tensor, old: Tensor) -> Tensor:
            return torch.where(waiting.view(rows, *[1] * (new.ndim - 1)), new, old)

        def reset() -> None:
            outcome = dynamics.reset(rows)
            begun = {name: chosen(x, state[name]) for name, x in outcome.state.items()}
            keep(outcome._replace(state=begun), info["reset"])

        def step() -> None:
            keep(dynamics.step(state, actions), info["step"])

        # A few rows would leave most lanes empty.
        inputs = (*state.values(), actions, waiting) * (2 * rows > host_target().lanes)
        self.reset, self.step = (
            Function(
                name,
                run,
                infos[name],
                backend,
                roots=[dynamics.functions[name]],
                batch_axes=[(x, 0) for x in inputs if x.numel()],
                unwatched=(__name__, Dynamics.__module__),
            )
            for name, run in (("reset", reset), ("step", step))
        )

    def describe_nan(self, function: Function) -> str:
        name = next(name for name, x in self.state.items() if np.isnan(x).any())
        traced = "".join(f" Traced back, {origin}." for origin in function.nan_origins[:1])
        return f"{function.name} returned NaN in {name}.{traced}"
