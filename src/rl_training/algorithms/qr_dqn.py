"""QR-DQN (Dabney et al., 2018): DQN over evenly spaced quantiles of the return."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.dqn import DQNLearner, QLearningSettings
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.fields import Fraction, IsWhole, NonNegative
from rl_training.config.settings import SHAPING
from rl_training.networks.encoders import Inputs
from rl_training.networks.q import QNetwork
from rl_training.spaces.layout import ObsLayout


class QRDQNSettings(QLearningSettings):
    """Settings of `qr_dqn`. The paper has 200 quantiles for Atari."""

    title = "QR-DQN"

    priority_alpha: Fraction = 0.5
    """The priority is the loss to this power."""
    n_quantiles: Annotated[int, Field(ge=1, le=1024), IsWhole, SHAPING] = 32
    """The number of quantiles for each action."""
    kappa: NonNegative = 1.0
    """The Huber threshold. With 0, the loss is plain quantile regression."""


def quantile_huber(errors: Tensor, levels: Tensor, kappa: float) -> Tensor:
    """|level - (error < 0)| * huber(error) / kappa, which at a `kappa` of 0 has |error|."""
    zeros = torch.zeros_like(errors)
    huber = nn.functional.smooth_l1_loss(errors, zeros, reduction="none", beta=kappa)
    return torch.where(errors < 0, 1 - levels, levels) * huber


def qr_dqn_loss(
    quantiles: Tensor, rewards: Tensor, discounts: Tensor, next_quantiles: Tensor, kappa: float
) -> Tensor:
    """Each sample's quantile Huber loss (Dabney et al., 2018), summed over its quantiles: (B,).

    `quantiles` (B, N) are those of the action taken, and `next_quantiles` (B, N) the target
    network's for the best next action. `kappa` is the Huber threshold.
    """
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5) / count
    targets = rewards[:, None] + discounts[:, None] * next_quantiles
    errors = targets[:, None, :] - quantiles[:, :, None]  # (B, quantile, target)
    return quantile_huber(errors, levels[:, None], kappa).mean(2).sum(1)


class QRDQNLearner(DQNLearner):
    """Regresses quantiles of Z(s, a) on r + discount * Z_target(s', a*). a* has the best mean."""

    settings: QRDQNSettings
    default_loss = qr_dqn_loss  # type: ignore[assignment]
    distributional = True

    def q_network(self, obs: ObsLayout, action_size: int) -> QNetwork:
        return QNetwork(self.settings, obs, action_size, self.settings.n_quantiles)  # (B, A, N)

    def expected(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def learn(self, batch: Batch) -> Tensor:
        online, target = self.networks_on(batch)
        z, penalties = self.taken_and_penalties(batch, online)
        rewards, next_z = self.rewards_and_best_next(batch, online, target)
        losses = self.loss_fn(z, rewards, batch.discounts, next_z, self.settings.kappa)
        self.minimize(losses, penalties, batch, z)
        return losses

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        quantiles = self.raw_outputs(obs, None, memory)[0].sort(-1).values
        return quantiles, torch.full_like(quantiles, 1 / self.settings.n_quantiles)


SPECS = [AlgorithmSpec("qr_dqn", QRDQNSettings, QRDQNLearner, "Quantile regression DQN")]
