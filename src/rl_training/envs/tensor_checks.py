"""Finding the mistakes in a `TensorEnv`'s functions that would otherwise go unseen."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rl_training.compiler.effects import side_effect
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.envs.faults import located
from rl_training.envs.tensor_dynamics import Dynamics, Outcome, dtype_for
from rl_training.errors import InputError

_ROWS = 7  # unlike most other sizes, so that axes that are mixed up do not fit


def _tried(method: str, call: Callable[[], Outcome], seed: int) -> tuple[Outcome, bytes]:
    """With the state that it leaves torch's generator in."""
    try:
        with torch_threads(1), seeded(seed):
            return call(), torch.get_rng_state().numpy().tobytes()
    except InputError:
        raise
    except Exception as error:
        advice = " Use torch.where in place of a branch." * ("is ambiguous" in str(error))
        problem = f"{method} fails on a batch of {_ROWS} copies. {located(error)}."
        raise InputError(problem + advice) from error


def _difference(first: Outcome, second: Outcome, rows: Any) -> str | None:
    others = second.tensors()
    for name, x in first.tensors().items():
        ours, theirs = (y.detach()[rows].double() for y in (x, others[name]))
        if not torch.allclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True):
            return name
    return None


def _require_pure(dynamics: Dynamics, method: str, call: Callable[[], Outcome]) -> None:
    """The first call may fill a cache."""
    first, second = (_tried(method, call, 0)[0] for _ in range(2))
    if effect := side_effect(call, dynamics.functions[method], [Dynamics.__module__]):
        raise InputError(
            f"{method} must change nothing outside itself, because copies would share that and "
            f"checkpoints would lose it. But {effect}. Keep it in the state, or return it in info."
        )
    if name := _difference(first, second, ...):
        raise InputError(
            f"{method} returned another {name} when it was called again with the same input and "
            "seed. Take random numbers from torch.rand and the like, and keep the rest in state."
        )


def examined(
    reset: Callable[..., Any], step: Callable[..., Any], observations: Space, actions: Space
) -> Dynamics:
    dynamics = Dynamics(reset, step, observations, actions)
    begin = functools.partial(dynamics.reset, _ROWS)
    _require_pure(dynamics, "reset", begin)
    (space := copy.deepcopy(actions)).seed(0)
    states = [_tried("reset", begin, seed)[0].state for seed in range(2)]
    chosen = torch.from_numpy(
        np.array([space.sample() for _ in range(2 * _ROWS)], dtype_for(space))
    ).split(_ROWS)
    advance = functools.partial(dynamics.step, states[0], chosen[0])
    _require_pure(dynamics, "step", advance)

    def mixed(kept: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return torch.cat([other[:1], kept[1:2], other[2:]])

    state = {name: mixed(x, states[1][name]) for name, x in states[0].items()}
    among_others = functools.partial(dynamics.step, state, mixed(*chosen))
    (first, drawn), (second, drawn_again) = (_tried("step", x, 0) for x in (advance, among_others))
    if drawn == drawn_again and (name := _difference(first, second, 1)):
        raise InputError(
            f"step returned {name} for one copy that depends on the other copies. The first axis "
            "runs over them, so give each sum, mean, norm or maximum its dim."
        )
    return dynamics
