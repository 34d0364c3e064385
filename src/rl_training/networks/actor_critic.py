"""The networks for continuous actions. The actor and the critics each have their own encoder."""

import itertools

import torch
from torch import Tensor, nn

from rl_training.config.continuous import LOG_STD_RANGE, ActorCriticSettings
from rl_training.networks.action_range import Narrowing, Widening
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import mlp_for
from rl_training.spaces.layout import ObsLayout


def _encoder(settings: ActorCriticSettings, obs: ObsLayout) -> Encoder:
    """A recurrent agent's networks are given features that its `History` has encoded."""
    return Encoder(obs, "auto" if settings.recurrent else settings.encoder, settings.encoder_width)


class _Policy(nn.Module):
    def __init__(
        self, settings: ActorCriticSettings, obs: ObsLayout, action_size: int, outputs: int = 1
    ) -> None:
        """It has so many `outputs` for each action."""
        super().__init__()
        self.encoder = _encoder(settings, obs)
        self.head = mlp_for(
            settings, [self.encoder.size, *settings.hidden_sizes, outputs * action_size]
        )
        self.widening = Widening.of(settings, action_size)


class Actor(_Policy):
    """Observations to actions (B, action size) in [-1, 1]."""

    def forward(self, obs: Inputs) -> Tensor:
        return self.widening(self.head(self.encoder(obs))).tanh()


class GaussianActor(_Policy):
    """Observations to the mean and the log standard deviation of actions, before their tanh."""

    def __init__(self, settings: ActorCriticSettings, obs: ObsLayout, action_size: int) -> None:
        super().__init__(settings, obs, action_size, 2)

    def forward(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        mean, log_std = self.head(self.encoder(obs)).unflatten(-1, (2, -1)).unbind(-2)
        return self.widening(mean), log_std.clamp(*LOG_STD_RANGE)


class StateValue(nn.Module):
    """Observations to values (B,)."""

    def __init__(self, settings: ActorCriticSettings, obs: ObsLayout) -> None:
        super().__init__()
        self.encoder = _encoder(settings, obs)
        sizes = [self.encoder.size, *settings.critic_sizes(), 1]
        self.head = mlp_for(settings, sizes, elu=settings.critic_activation == "elu")

    def forward(self, obs: Inputs) -> Tensor:
        return self.head(self.encoder(obs))[..., 0]


class Critics(nn.Module):
    """Observations and actions to values (members, B), or to logits (members, B, n_atom)."""

    def __init__(self, settings: ActorCriticSettings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        self.encoder = _encoder(settings, obs)
        sizes = [
            self.encoder.size + action_size + 2 * settings.embedding_size,
            *settings.critic_sizes(),
            settings.n_atom if settings.critic == "categorical" else 1,
        ]
        elu = settings.critic_activation == "elu"
        self.members = nn.ModuleList(
            mlp_for(settings, sizes, elu=elu) for _ in range(settings.n_critics)
        )
        self.narrowing = Narrowing.of(settings, action_size)

    def forward(
        self, obs: Inputs, actions: Tensor, *embedded: Tensor, first_only: bool = False
    ) -> Tensor:
        x = torch.cat([self.encoder(obs), self.narrowing(actions), *embedded], dim=-1)
        members = itertools.islice(self.members, 1 if first_only else None)
        outputs = torch.stack([member(x) for member in members])
        return outputs[..., 0] if outputs.shape[-1] == 1 else outputs
