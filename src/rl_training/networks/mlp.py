"""The fully connected networks that both backends train."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_training.machine import require_memory

# Parameters, target, two Adam moments, gradient, and room for a step: six float32 in all.
_BYTES_PER_PARAMETER = 24


class Mlp(nn.Module):
    """Linear layers of `sizes` (input, hidden layers, output) with a ReLU between each two."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        shapes = list(itertools.pairwise(sizes))
        parameters = sum((n_in + 1) * n_out for n_in, n_out in shapes)
        require_memory(
            parameters * _BYTES_PER_PARAMETER,
            f"Training a network of {parameters:,} parameters",
            "Use smaller hidden_sizes.",
        )
        self.layers = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in shapes)

    def forward(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(x.relu() if depth else x)
        return x


class CategoricalQ(Mlp):
    """Observations (B, features) to logits (B, actions, atoms)."""

    def __init__(
        self, obs_size: int, hidden_sizes: Sequence[int], actions: int, atoms: int
    ) -> None:
        super().__init__([obs_size, *hidden_sizes, actions * atoms])
        self._shape = (actions, atoms)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).unflatten(-1, self._shape)


class Actor(Mlp):
    """Observations (B, features) to actions (B, action size) in [-1, 1]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).tanh()


class Critics(nn.Module):
    """Observations and actions to values (members, B)."""

    def __init__(self, input_size: int, hidden_sizes: Sequence[int], members: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(Mlp([input_size, *hidden_sizes, 1]) for _ in range(members))

    def forward(self, obs: Tensor, actions: Tensor, first_only: bool = False) -> Tensor:
        x = torch.cat([obs, actions], dim=-1)
        members = itertools.islice(self.members, 1 if first_only else None)
        return torch.stack([member(x).squeeze(-1) for member in members])
