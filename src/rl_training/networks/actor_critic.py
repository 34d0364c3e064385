"""The networks for continuous actions. The actor and the critics each have their own encoder."""

import itertools

import torch
from torch import Tensor, nn

from rl_training.config.continuous import LOG_STD_RANGE, ActorCriticSettings
from rl_training.envs.layout import ObsLayout
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import Mlp


class _Policy(nn.Module):
    def __init__(self, settings: ActorCriticSettings, obs: ObsLayout, outputs: int) -> None:
        super().__init__()
        self.encoder = Encoder(obs, settings.encoder)
        sizes = [self.encoder.size, *settings.hidden_sizes, outputs]
        self.head = Mlp(sizes, layer_norm=settings.layer_norm)


class Actor(_Policy):
    """Observations to actions (B, action size) in [-1, 1]."""

    def forward(self, obs: Inputs) -> Tensor:
        return self.head(self.encoder(obs)).tanh()


class GaussianActor(_Policy):
    """Observations to the mean and the log standard deviation of actions, before their tanh."""

    def __init__(self, settings: ActorCriticSettings, obs: ObsLayout, action_size: int) -> None:
        super().__init__(settings, obs, 2 * action_size)

    def forward(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        mean, log_std = self.head(self.encoder(obs)).unflatten(-1, (2, -1)).unbind(-2)
        return mean, log_std.clamp(*LOG_STD_RANGE)


class Critics(nn.Module):
    """Observations and actions to values (members, B), or to logits (members, B, n_atom)."""

    def __init__(self, settings: ActorCriticSettings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        self.encoder = Encoder(obs, settings.encoder)
        hidden = settings.critic_hidden_sizes
        sizes = [
            self.encoder.size + action_size + 2 * settings.embedding_size,
            *(settings.hidden_sizes if hidden is None else hidden),
            settings.n_atom if settings.critic == "categorical" else 1,
        ]
        elu = settings.critic_activation == "elu"
        self.members = nn.ModuleList(
            Mlp(sizes, layer_norm=settings.layer_norm, elu=elu) for _ in range(settings.n_critics)
        )

    def forward(
        self, obs: Inputs, actions: Tensor, *embedded: Tensor, first_only: bool = False
    ) -> Tensor:
        x = torch.cat([self.encoder(obs), actions, *embedded], dim=-1)
        members = itertools.islice(self.members, 1 if first_only else None)
        outputs = torch.stack([member(x) for member in members])
        return outputs[..., 0] if outputs.shape[-1] == 1 else outputs
