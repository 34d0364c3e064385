"""IQN (Dabney et al., 2018): quantiles of the return at levels that are drawn for each sample."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.qr_dqn import QRDQNLearner, QRDQNSettings, quantile_huber
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.fields import IsWhole
from rl_training.config.groups import QHead
from rl_training.networks.q import QNetwork
from rl_training.spaces.layout import ObsLayout

_COSINES = 64


class IQNSettings(QRDQNSettings):
    """Settings of `iqn`."""

    title = "IQN"

    n_quantiles: Annotated[int, Field(ge=1, le=1024), IsWhole] = 16
    """The number of quantile levels for each sample, for its target, and for acting."""

    def _check(self) -> None:
        super()._check()
        if not self.hidden_sizes:
            raise self.error("hidden_sizes", "is empty, but the levels join its first layer.")


class ImplicitQNetwork(QNetwork):
    """To quantiles (B, actions, N) at `levels` (B, N), by default evenly spaced ones."""

    def _before_head(self, settings: QHead, sizes: list[int]) -> list[int]:
        assert isinstance(settings, IQNSettings)
        self._count, width = settings.n_quantiles, sizes[1]
        self.state = nn.Sequential(nn.Linear(sizes[0], width))
        self.state.extend([nn.LayerNorm(width)] * settings.layer_norm)
        self.level = nn.Linear(_COSINES, width)
        return [width] * settings.residual + sizes[1:]

    def values(self, features: Tensor, noise: Tensor | None = None, *given: Tensor) -> Tensor:
        device = features.device
        middles = (torch.arange(self._count, device=device)[:, None] + 0.5) / self._count
        levels = given[0].T if given else middles
        cosines = (levels[..., None] * (torch.arange(_COSINES, device=device) * math.pi)).cos()
        joined = self.state(features).relu() * self.level(cosines).relu()
        return super().values(joined, noise).movedim(0, -1)


def iqn_loss(
    quantiles: Tensor,
    levels: Tensor,
    rewards: Tensor,
    discounts: Tensor,
    next_quantiles: Tensor,
    kappa: float,
) -> Tensor:
    """Each sample's quantile Huber loss (Dabney et al., 2018), summed over its levels: (B,).

    `quantiles` (B, N) are those of the action taken at `levels` (B, N), and `next_quantiles`
    (B, N) the target network's for the best next action, at other levels.
    """
    targets = rewards[:, None] + discounts[:, None] * next_quantiles
    errors = targets[:, None, :] - quantiles[:, :, None]  # (B, quantile, target)
    return quantile_huber(errors, levels[..., None], kappa).mean(2).sum(1)


def _levels(noise: Tensor) -> Tensor:
    """From standard normal (B, N), a uniform draw in each Nth of [0, 1].

    Their quantiles have a far steadier mean than those of independent draws. The next action is
    the best by that mean, so its noise would raise the targets.
    """
    count = noise.shape[1]
    uniform = 0.5 + 0.5 * (noise * math.sqrt(0.5)).erf()
    return (torch.arange(count, device=noise.device) + uniform) / count


class IQNLearner(QRDQNLearner):
    """QR-DQN's update, with new levels for the network and for its target in each sample."""

    default_loss = iqn_loss  # type: ignore[assignment]

    def q_network(self, obs: ObsLayout, action_size: int) -> QNetwork:
        return ImplicitQNetwork(self.settings, obs, action_size)

    def build(self, obs: ObsLayout, action_size: int) -> None:
        super().build(obs, action_size)
        self.noise_size = 2 * self.settings.n_quantiles

    def learn(self, batch: Batch) -> Tensor:
        levels, next_levels = map(_levels, batch.noise.chunk(2, 1))
        online, target = self.networks_on(batch, levels, next_levels)
        z, penalties = self.taken_and_penalties(batch, online)
        rewards, next_z = self.rewards_and_best_next(batch, online, target)
        losses = self.loss_fn(z, levels, rewards, batch.discounts, next_z, self.settings.kappa)
        self.minimize(losses, penalties, batch, z)
        return losses


SPECS = [AlgorithmSpec("iqn", IQNSettings, IQNLearner, "Implicit quantile networks")]
