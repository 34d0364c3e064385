"""Recurrent cores."""

import torch
from torch import Tensor, nn

from rl_training.config.groups import Network
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import Mlp, require_trainable
from rl_training.spaces.layout import ObsLayout


class Recurrent(nn.Module):
    """Dense layers, then an LSTM or a GRU. Its memory is one vector: an LSTM's h, then its c."""

    def __init__(self, kind: str, input_size: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        *dense, size = (input_size, *hidden_sizes)
        require_trainable(4 * size * (dense[-1] + size))
        self.dense = nn.Sequential(Mlp(dense), nn.ReLU()) if len(dense) > 1 else nn.Identity()
        self.cell = (nn.LSTM if kind == "lstm" else nn.GRU)(dense[-1], size)
        self.memory_size = 2 * size if kind == "lstm" else size

    def forward(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """(T, B, features) and (B, memory_size) to (T, B, size) and the memory afterwards."""
        if isinstance(self.cell, nn.GRU):
            x, after = self.cell(self.dense(x), memory[None])
            return x, after[0]
        state = tuple(part.contiguous() for part in memory[None].chunk(2, dim=-1))
        x, after = self.cell(self.dense(x), state)
        return x, torch.cat(after, dim=-1)[0]

    def remembering(self, x: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The same for one step (B, features) too, and from an empty memory if there is none."""
        memory = x.new_zeros(x.shape[-2], self.memory_size) if memory is None else memory
        out, memory = self(x if x.ndim == 3 else x[None], memory)
        return out if x.ndim == 3 else out[0], memory


class History(nn.Module):
    """An encoded observation beside a recurrent core's summary of the episode so far."""

    def __init__(self, kind: str, settings: Network, obs: ObsLayout) -> None:
        super().__init__()
        width = settings.hidden_sizes[-1]
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        self.core = Recurrent(kind, self.encoder.size, (width, width))
        self.size = self.encoder.size + width

    def forward(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.encoder(obs)
        summary, memory = self.core.remembering(x, memory)
        return torch.cat([x, summary], dim=-1), memory
