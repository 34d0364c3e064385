"""The networks for continuous actions. The actor and the critics each have their own encoder."""

import itertools

import torch
from torch import Tensor, nn

from rl_training.config.groups import ActorCriticNetworks
from rl_training.config.settings import Memory
from rl_training.networks.action_range import Narrowing, Widening
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import mlp_for
from rl_training.spaces.layout import ObsLayout

_LOG_STD_RANGE = (-20.0, 2.0)


def _encoder(settings: ActorCriticNetworks, obs: ObsLayout) -> Encoder:
    """A recurrent agent's networks are given features that its `History` has encoded."""
    encoded = isinstance(settings, Memory) and settings.recurrent
    return Encoder(obs, "auto" if encoded else settings.encoder, settings.encoder_width)


class _Policy(nn.Module):
    def __init__(
        self, settings: ActorCriticNetworks, obs: ObsLayout, action_size: int, outputs: int = 1
    ) -> None:
        """It has so many `outputs` for each action."""
        super().__init__()
        self.encoder = _encoder(settings, obs)
        sizes = [self.encoder.size, *settings.hidden_sizes, outputs * action_size]
        self.head = mlp_for(settings, sizes)
        self.widening = Widening.of(settings, action_size)


class Actor(_Policy):
    """Observations to actions (B, action size) in [-1, 1]."""

    def forward(self, obs: Inputs) -> Tensor:
        return self.widening(self.head(self.encoder(obs))).tanh()


class GaussianActor(_Policy):
    """Observations to the mean and the log standard deviation of actions, before their tanh."""

    def __init__(self, settings: ActorCriticNetworks, obs: ObsLayout, action_size: int) -> None:
        super().__init__(settings, obs, action_size, 2)

    def forward(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        mean, log_std = self.head(self.encoder(obs)).unflatten(-1, (2, -1)).unbind(-2)
        return self.widening(mean), log_std.clamp(*_LOG_STD_RANGE)


class StateValue(nn.Module):
    """Observations to values (B,)."""

    def __init__(self, settings: ActorCriticNetworks, obs: ObsLayout) -> None:
        super().__init__()
        self.encoder = _encoder(settings, obs)
        sizes = [self.encoder.size, *settings.critic_sizes(), 1]
        self.head = mlp_for(settings, sizes, elu=settings.critic_activation == "elu")

    def forward(self, obs: Inputs) -> Tensor:
        return self.head(self.encoder(obs))[..., 0]


class Critics(nn.Module):
    """Observations, actions and `embedded` more inputs to (members, B) or (members, B, atoms)."""

    def __init__(
        self, settings: ActorCriticNetworks, obs: ObsLayout, actions: int, embedded: int, atoms: int
    ) -> None:
        super().__init__()
        self.encoder = _encoder(settings, obs)
        sizes = [self.encoder.size + actions + embedded, *settings.critic_sizes(), atoms or 1]
        elu = settings.critic_activation == "elu"
        critics = range(settings.n_critics)
        self.members = nn.ModuleList(mlp_for(settings, sizes, elu=elu) for _ in critics)
        self.narrowing = Narrowing.of(settings, actions)

    def forward(
        self, obs: Inputs, actions: Tensor, *embedded: Tensor, first_only: bool = False
    ) -> Tensor:
        x = torch.cat([self.encoder(obs), self.narrowing(actions), *embedded], dim=-1)
        members = itertools.islice(self.members, 1 if first_only else None)
        outputs = torch.stack([member(x) for member in members])
        return outputs[..., 0] if outputs.shape[-1] == 1 else outputs
