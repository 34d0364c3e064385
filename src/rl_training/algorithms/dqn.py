"""DQN (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016) as a switch.

n-step DQN is the same learner: each transition brings its own summed reward and discount.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch, Learner
from rl_training.config.settings import DQNSettings
from rl_training.data.replay import Draw
from rl_training.networks.mlp import Mlp

__all__ = ["DQNLearner", "dqn_loss"]


def dqn_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """The squared TD error of each sample. All shapes are (B,).

    `q` is the value of the action taken, and `next_q` the target network's value of the best next
    action. The Huber loss would not do: where rewards are random, its minimum is not the mean.
    """
    return (q - (rewards + discounts * next_q)) ** 2


def pick(values: Tensor, actions: Tensor) -> Tensor:
    """Each sample's entry for its action: (B, A, ...) and (B,) to (B, ...)."""
    return values[torch.arange(len(values), device=values.device), actions]


class DQNLearner(Learner[DQNSettings]):
    stat_names = ("loss", "q_mean")
    default_loss = dqn_loss

    def build(self, obs_size: int, action_size: int) -> None:
        self.q = self.trainable(
            "q", Mlp([obs_size, *self.settings.hidden_sizes, action_size]), None
        )

    def outputs(self, obs: Tensor) -> Tensor:
        return self.q.online(obs)

    def learn(self, batch: Batch) -> None:
        with torch.no_grad():
            next_values = self.q.target(batch.next_obs)
            ranking = self.q.online(batch.next_obs) if self.settings.double else next_values
            next_q = pick(next_values, ranking.argmax(1))
        q = pick(self.q.online(batch.obs), batch.actions)
        loss = self.loss_fn(q, batch.rewards, batch.discounts, next_q).mean()
        self.q.descend(loss, self.updates)
        self.stats.copy_(torch.stack([loss, q.mean()]).detach())

    def fused_outputs(self) -> Callable[[np.ndarray], np.ndarray]:
        from rl_training.fused.acting import VALUES, make_actor

        return make_actor(self.q.weights(), VALUES)

    def fused_update(self, draw: Draw, shards: int) -> Callable[[int], None]:
        from rl_training.fused.dqn import make_update

        return make_update(self.settings, self.q.weights(), draw, self.stats.numpy(), shards)
