"""Embeddings of a state, and of a state and an action, for critics (Fujimoto et al., 2023)."""

import torch
from torch import Tensor, nn

from rl_training.config.continuous import SMALLEST_EMBEDDING_SCALE, ContinuousSettings
from rl_training.config.settings import Settings
from rl_training.networks.action_range import Narrowing
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import Mlp
from rl_training.spaces.layout import ObsLayout


def avg_l1_norm(x: Tensor) -> Tensor:
    return x / (x.abs().mean(-1, keepdim=True) + SMALLEST_EMBEDDING_SCALE)


class StateEmbedding(nn.Module):
    """Observations to (B, size) with a mean magnitude of 1, so that they cannot shrink away."""

    def __init__(self, settings: Settings, obs: ObsLayout, size: int) -> None:
        super().__init__()
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        self.head = Mlp([self.encoder.size, size, size, size], elu=True)
        # Random biases outweigh the input, so all states would begin with nearly one embedding.
        # They would then part abruptly, and throw off critics that had already converged.
        for name, parameter in self.head.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, obs: Inputs) -> Tensor:
        return avg_l1_norm(self.head(self.encoder(obs)))


class PairEmbedding(nn.Module):
    """A state's embedding and an action to (B, size)."""

    def __init__(self, settings: ContinuousSettings, action_size: int, size: int) -> None:
        super().__init__()
        self.head = Mlp([action_size + size, size, size, size], elu=True)
        self.narrowing = Narrowing.of(settings, action_size)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.head(torch.cat([self.narrowing(actions), states], dim=-1))
