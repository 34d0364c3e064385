"""Embeddings that are learned by predicting the next state (SALE, Fujimoto et al., 2023)."""

import torch
from torch import Tensor, nn

from rl_training.algorithms.batch import Batch
from rl_training.config.groups import ActorCriticNetworks
from rl_training.config.settings import Settings
from rl_training.networks.action_range import Narrowing
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import Mlp
from rl_training.spaces.layout import ObsLayout

_SLACK = 1 + 1e-6  # for a discount's rounding to float32


def avg_l1_norm(x: Tensor) -> Tensor:
    return x / (x.abs().mean(-1, keepdim=True) + 1e-8)


class StateEmbedding(nn.Module):
    """Observations to (B, size) with a mean magnitude of 1, so that they cannot shrink away."""

    def __init__(self, settings: ActorCriticNetworks, obs: ObsLayout, size: int) -> None:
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

    def __init__(self, settings: ActorCriticNetworks, action_size: int, size: int) -> None:
        super().__init__()
        self.head = Mlp([action_size + size, size, size, size], elu=True)
        self.narrowing = Narrowing.of(settings, action_size)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.head(torch.cat([self.narrowing(actions), states], dim=-1))


def next_embedding_errors(
    state: nn.Module, pair: nn.Module, batch: Batch, settings: Settings
) -> Tensor:
    """Each sample's mean of (pair(state(s), a) - state(s'))², with no gradient through s': (B,).

    It is 0 where the episode ended early. `Agent.end` is given no state to follow it, and a time
    limit cuts n steps short, so that one pair would have several targets.
    """
    whole = (batch.discounts > 0) & (batch.discounts < settings.gamma**settings.n_step * _SLACK)
    with torch.no_grad():
        next_states = state(batch.next_obs)
    return whole * (pair(state(batch.obs), batch.actions) - next_states).square().mean(-1)
