"""IQN (Dabney et al., 2018): quantiles of the return at levels that are drawn for each sample."""

import math

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.qr_dqn import QRDQNLearner, quantile_loss
from rl_training.networks.q import ImplicitQNetwork
from rl_training.spaces.layout import ObsLayout

__all__ = ["IQNLearner", "iqn_loss"]

iqn_loss = quantile_loss


def _levels(noise: Tensor) -> Tensor:
    """From standard normal (B, N), a uniform draw in each Nth of [0, 1].

    Their quantiles have a far steadier mean than those of independent draws. The next action is
    the best by that mean, so its noise would raise the targets.
    """
    count = noise.shape[1]
    uniform = 0.5 + 0.5 * (noise * math.sqrt(0.5)).erf()
    return (torch.arange(count, device=noise.device) + uniform) / count


class IQNLearner(QRDQNLearner):
    default_loss = iqn_loss  # type: ignore[assignment]
    network_class = ImplicitQNetwork

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_q(obs, action_size)
        self.noise_size = 2 * self.settings.n_quantiles

    def head_inputs(self, batch: Batch) -> list[tuple[Tensor | None, ...]]:
        return list(zip(batch.layer_noise, map(_levels, batch.noise.chunk(2, 1)), strict=True))

    def learn(self, batch: Batch) -> Tensor:
        quantiles, rewards, following, penalties = self.terms(batch)
        levels, kappa = _levels(batch.noise.chunk(2, 1)[0]), self.settings.kappa
        losses = self.loss_fn(quantiles, levels, rewards, batch.discounts, following, kappa)
        return self.descend(losses, batch, quantiles, penalties)
