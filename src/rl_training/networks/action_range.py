"""Networks that learned on a part of the action range, made to work on the whole of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rl_training.config.groups import ActorCriticNetworks

_EDGE = 1 - 1e-6  # where the inverse of tanh is still finite


def _unchanged(actions: Tensor) -> Tensor:
    return actions


class _Range(nn.Module):
    middle: Tensor
    radius: Tensor

    def __init__(self, pairs: tuple[tuple[float, float], ...]) -> None:
        super().__init__()
        low, high = torch.tensor(pairs).T
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    @classmethod
    def of(cls, settings: ActorCriticNetworks, action_size: int) -> Callable[[Tensor], Tensor]:
        """Without an `initial_range` there is no module."""
        if settings.initial_range is None:
            return _unchanged
        if len(settings.initial_range) != action_size:
            raise settings.error("initial_range", f"needs {action_size} pairs of numbers.")
        return cls(settings.initial_range)


class Narrowing(_Range):
    """From actions in [-1, 1] to the units in which `initial_range` is [-1, 1]."""

    def forward(self, actions: Tensor) -> Tensor:
        return (actions - self.middle) / self.radius


class Widening(_Range):
    """The reverse, before an actor's tanh. `stretch` starts at 0, and lets it leave that range."""

    def __init__(self, pairs: tuple[tuple[float, float], ...]) -> None:
        super().__init__(pairs)
        self.stretch = nn.Parameter(torch.zeros(len(pairs)))

    def forward(self, raw: Tensor) -> Tensor:
        actions = (self.middle + self.radius * raw.tanh()).clamp(-_EDGE, _EDGE)
        return 0.5 * ((1 + actions) / (1 - actions)).log() + self.stretch * raw
