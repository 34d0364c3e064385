"""QR-DQN (Dabney et al., 2018): DQN over evenly spaced quantiles of the return."""

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.value import ValueLearner
from rl_training.config.discrete import QRDQNSettings
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout

__all__ = ["QRDQNLearner", "qr_dqn_loss"]


def quantile_loss(
    quantiles: Tensor,
    levels: Tensor,
    rewards: Tensor,
    discounts: Tensor,
    next_quantiles: Tensor,
    kappa: float,
) -> Tensor:
    """`qr_dqn_loss` for quantiles at any `levels`, (B, N) or (N,)."""
    targets, levels = rewards[:, None] + discounts[:, None] * next_quantiles, levels[..., None]
    errors = targets[:, None, :] - quantiles[:, :, None]  # (B, quantile, target)
    huber = torch.nn.functional.smooth_l1_loss(
        errors, torch.zeros_like(errors), reduction="none", beta=kappa
    )
    return (torch.where(errors < 0, 1 - levels, levels) * huber).mean(2).sum(1)


def qr_dqn_loss(
    quantiles: Tensor, rewards: Tensor, discounts: Tensor, next_quantiles: Tensor, kappa: float
) -> Tensor:
    """Each sample's quantile Huber loss, summed over its quantiles: (B,).

    `quantiles` (B, N) are those of the action taken, and `next_quantiles` (B, N) the target
    network's for the best next action. The Huber loss is divided by `kappa`, so that it becomes
    the absolute error at 0.
    """
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5) / count
    return quantile_loss(quantiles, levels, rewards, discounts, next_quantiles, kappa)


class QRDQNLearner(ValueLearner[QRDQNSettings]):
    default_loss = qr_dqn_loss
    distributional = True

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_q(obs, action_size, self.settings.n_quantiles)

    def expected(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        quantiles = self.raw_outputs(obs, None, memory)[0].sort(-1).values
        return quantiles, torch.full_like(quantiles, 1 / self.settings.n_quantiles)

    def learn(self, batch: Batch) -> Tensor:
        quantiles, rewards, following, penalties = self.terms(batch)
        losses = self.loss_fn(quantiles, rewards, batch.discounts, following, self.settings.kappa)
        return self.descend(losses, batch, quantiles, penalties)
