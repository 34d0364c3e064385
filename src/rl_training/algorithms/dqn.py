"""DQN (Mnih et al., 2015).

n-step DQN is the same learner: each transition brings its own summed reward and discount.
"""

from typing import ClassVar

from torch import Tensor, nn

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.value import ValueLearner
from rl_training.config.discrete import DQNSettings
from rl_training.spaces.layout import ObsLayout

__all__ = ["DQNLearner", "dqn_loss"]


def dqn_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """The squared TD error of each sample. All shapes are (B,).

    `q` is the value of the action taken, and `next_q` the target network's value of the best next
    action. It is the default because, where rewards are random, only its minimum is the mean.
    """
    return (q - (rewards + discounts * next_q)) ** 2


def huber_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Half the squared TD error up to 1, and linear from there."""
    targets = (rewards + discounts * next_q).expand_as(q)
    return nn.functional.smooth_l1_loss(q, targets, reduction="none")


class DQNLearner(ValueLearner[DQNSettings]):
    default_loss = dqn_loss
    huber_losses: ClassVar = {dqn_loss: huber_loss}

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_q(obs, action_size)

    def expected(self, outputs: Tensor) -> Tensor:
        return outputs

    def learn(self, batch: Batch) -> Tensor:
        q, rewards, next_q, penalties = self.terms(batch)
        return self.descend(self.loss_fn(q, rewards, batch.discounts, next_q), batch, q, penalties)
