"""The action-value network: an encoder, an optional recurrent core and a head."""

import torch
from torch import Tensor, nn

from rl_training.config.discrete import DQNSettings
from rl_training.envs.layout import ObsLayout
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import Mlp, require_trainable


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


class QNetwork(nn.Module):
    """Observations to values (B, actions), or with `atoms` to logits (B, actions, atoms).

    A dueling head (Wang et al., 2016) has one more row of outputs, the state's value, and adds to
    it each action's advantage over their mean.
    """

    def __init__(self, settings: DQNSettings, obs: ObsLayout, actions: int, atoms: int = 0) -> None:
        super().__init__()
        self._atoms, self._rows, self._dueling = atoms, actions + settings.dueling, settings.dueling
        self.encoder = Encoder(obs, settings.encoder)
        sizes, self.core = [self.encoder.size, *settings.hidden_sizes], None
        if settings.recurrent:
            self.core = Recurrent(settings.recurrent, self.encoder.size, settings.hidden_sizes)
            sizes = [sizes[-1]] * 2
        noisy_layers = min(2, len(sizes)) if settings.noisy else 0
        self.head = Mlp([*sizes, self._rows * max(1, atoms)], noisy_layers, settings.layer_norm)

    def features(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What the head sees, for (B, ...) or (T, B, ...), and the memory afterwards."""
        x = self.encoder(obs)
        if self.core is None:
            return x, None
        memory = x.new_zeros(x.shape[-2], self.core.memory_size) if memory is None else memory
        out, memory = self.core(x if x.ndim == 3 else x[None], memory)
        return out if x.ndim == 3 else out[0], memory

    def values(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        out = self.head(features, noise).unflatten(-1, (self._rows, -1))
        if self._dueling:
            advantages = out[..., :-1, :]
            out = out[..., -1:, :] + advantages - advantages.mean(-2, keepdim=True)
        return out if self._atoms else out.squeeze(-1)

    def forward(self, obs: Inputs, noise: Tensor | None = None) -> Tensor:
        """A recurrent network starts from an empty memory."""
        return self.values(self.features(obs, None)[0], noise)
