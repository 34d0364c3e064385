"""TD7's networks (Fujimoto et al., 2023). Each sees its input, normalised, beside embeddings."""

import torch
from torch import Tensor, nn

from rl_training.config.continuous import TD7Settings
from rl_training.networks.action_range import Narrowing, Widening
from rl_training.networks.embeddings import PairEmbedding, StateEmbedding, avg_l1_norm
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import mlp_for
from rl_training.spaces.layout import ObsLayout


class Embedder(nn.Module):
    """Observations and actions to the embeddings of the state, and of the pair."""

    def __init__(self, settings: TD7Settings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        self.state = StateEmbedding(settings, obs, settings.embedding_size)
        self.pair = PairEmbedding(settings, action_size, settings.embedding_size)

    def forward(self, obs: Inputs, actions: Tensor) -> tuple[Tensor, Tensor]:
        states = self.state(obs)
        return states, self.pair(states, actions)


class EmbeddedActor(nn.Module):
    def __init__(self, settings: TD7Settings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        hidden = settings.hidden_sizes
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        self.first = nn.Linear(self.encoder.size, hidden[0])
        self.head = mlp_for(settings, [hidden[0] + settings.embedding_size, *hidden, action_size])
        self.widening = Widening.of(settings, action_size)

    def forward(self, obs: Inputs, states: Tensor) -> Tensor:
        x = avg_l1_norm(self.first(self.encoder(obs)))
        return self.widening(self.head(torch.cat([x, states], dim=-1))).tanh()


class EmbeddedCritics(nn.Module):
    """To values (critics, B)."""

    def __init__(self, settings: TD7Settings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        hidden, members = settings.critic_sizes(), range(settings.n_critics)
        sizes = [hidden[0] + 2 * settings.embedding_size, *hidden, 1]
        elu = settings.critic_activation == "elu"
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        inputs = self.encoder.size + action_size
        self.firsts = nn.ModuleList(nn.Linear(inputs, hidden[0]) for _ in members)
        self.members = nn.ModuleList(mlp_for(settings, sizes, elu=elu) for _ in members)
        self.narrowing = Narrowing.of(settings, action_size)

    def forward(self, obs: Inputs, actions: Tensor, states: Tensor, pairs: Tensor) -> Tensor:
        x = torch.cat([self.encoder(obs), self.narrowing(actions)], dim=-1)
        values = [
            member(torch.cat([avg_l1_norm(first(x)), states, pairs], dim=-1))
            for first, member in zip(self.firsts, self.members, strict=True)
        ]
        return torch.stack(values)[..., 0]
