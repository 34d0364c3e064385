"""Signs that learning is held back, measured on rows of replay. Nothing is drawn or changed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rl_training.backends.executor import Executor
from rl_training.replay.replay import AgentReplay

_ROWS, _ROWS_OF_IMAGES = 256, 64
_RELUS = (nn.functional.relu, torch.relu, Tensor.relu)


class _Activity(TorchFunctionMode):
    """Notes, for each unit or channel of each ReLU, whether any row has made it positive."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _RELUS and result.ndim > 1:
            by_unit = result.movedim(1 if result.ndim == 4 else -1, 0).flatten(1)
            self.alive.append((by_unit > 0).any(1))
        return result


def _clipped_share(executor: Executor, rows: np.ndarray, replay: AgentReplay) -> float:
    """The mass of the targets that lies more than half an atom outside the support."""
    support, chances = executor.distribution(replay.encoded(rows, True), None)
    if chances.ndim == 3:
        chances = chances[np.arange(len(rows)), (chances @ support).argmax(1)]
    fields = replay.fields
    discounts = fields.discounts[rows] * (1 - fields.terminated[rows])
    targets = fields.rewards[rows][:, None] + discounts[:, None] * support
    margin = (support[1] - support[0]) / 2
    outside = (targets < support[0] - margin) | (targets > support[-1] + margin)
    return float((chances * outside).sum(1).mean())


def diagnostics(executor: Executor, replay: AgentReplay) -> dict[str, float]:
    learner, found = executor.learner, {}
    if not learner.updates or not len(replay):
        return {}
    count = _ROWS_OF_IMAGES if learner.obs.images else _ROWS
    rows = np.linspace(0, len(replay) - 1, count).astype(np.int64)
    with executor.on_one_thread():
        with _Activity() as activity:
            executor.act(executor.holding(replay.encoded(rows, False), None), None, once=True)
        if activity.alive:
            found["dead_units"] = 1 - torch.cat(activity.alive).float().mean().item()
        if learner.distributional and learner.support is not None:
            found["clipped_targets"] = _clipped_share(executor, rows, replay)
    return found
