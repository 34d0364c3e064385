"""Small networks that are fitted side by side, each to its own sample of the same rows."""

import math

import torch
from torch import Tensor, nn

from rl_training.algorithms.trainable import Trainable
from rl_training.estimation.regression import Whitening

_WIDTH, _BATCH, _LEARNING_RATE, _DECAY = 64, 64, 1e-2, 0.02
_MOST_UPDATES, _EPOCHS = 2_500, 16
_HUBER_THRESHOLD = 0.2  # so that rare jumps, such as a new setpoint, do not blur the rest


class _Members(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int, rng: torch.Generator) -> None:
        super().__init__()

        def drawn(rows: int, columns: int, size: float) -> Tensor:
            return size * torch.randn(count, rows, columns, generator=rng)

        sizes = (inputs, _WIDTH), (_WIDTH, _WIDTH)
        self.weights = nn.ParameterList([drawn(a, b, a**-0.5) for a, b in sizes])
        self.biases = nn.ParameterList([drawn(1, _WIDTH, 0.3) for _ in sizes])
        self.head = nn.Parameter(drawn(_WIDTH + inputs + 1, outputs, 0.0))

    def forward(self, inputs: Tensor) -> Tensor:
        """The head also reads the inputs, as most plants are nearly linear."""
        x = inputs
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = torch.baddbmm(bias, x, weight).relu()
        return torch.cat([x, inputs, torch.ones_like(x[..., :1])], dim=-1) @ self.head


class Ensemble:
    """`chances` (members, rows) are each row's weight for each member."""

    def __init__(
        self, inputs: Tensor, targets: Tensor, chances: Tensor, rng: torch.Generator
    ) -> None:
        self._whitening, self._means, self._sizes = (
            Whitening(inputs),
            targets.mean(0),
            targets.std(0),
        )
        given, wanted = (
            self._whitening(inputs),
            (targets - self._means) / self._sizes.clamp(min=1e-30),
        )
        members = _Members(len(chances), inputs.shape[1], targets.shape[1], rng)
        self._network = Trainable(members, inputs.device, _LEARNING_RATE, None, _DECAY)
        updates = min(_MOST_UPDATES, math.ceil(_EPOCHS * len(inputs) / _BATCH))
        batches = torch.multinomial(chances, updates * _BATCH, True, generator=rng)
        with torch.enable_grad():
            for done, rows in enumerate(batches.split(_BATCH, dim=1)):
                errors = members(given[rows]), wanted[rows]
                self._network.scale_rate(1 - done / updates)
                self._network.descend(
                    nn.functional.huber_loss(*errors, delta=_HUBER_THRESHOLD), done + 1
                )
        parts = zip(inputs.split(4_096), targets.split(4_096), strict=True)
        self.residuals = torch.cat([y - self(x.expand(len(chances), -1, -1)) for x, y in parts], 1)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        """From (members, N, inputs) to (members, N, targets), as `residuals` are for all rows."""
        return self._means + self._sizes * self._network.online(self._whitening(inputs))
