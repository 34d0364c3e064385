"""DQN (Mnih et al., 2015), and n-step DQN, for which replay sums the rewards of n steps.

The agent copies the network into its target every `target_update_interval` steps.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.evidence import DiscreteEvidence
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.algorithms.regularizers import (
    Conservative,
    Munchausen,
    cql_penalties,
    munchausen_target,
)
from rl_training.algorithms.value import NetworkOnBatch, ValueLearner, of_actions
from rl_training.config.fields import Positive
from rl_training.config.groups import DiscreteExploration, HardTargets, QHead, TDLoss
from rl_training.config.settings import Memory, Steps
from rl_training.networks.q import QNetwork
from rl_training.spaces.layout import ObsLayout


class QLearningSettings(Conservative, Munchausen, DiscreteExploration, HardTargets, Memory, QHead):
    """The groups that every DQN variant reads."""

    max_grad_norm: Positive | None = 10.0
    double: bool = False
    """Double Q-learning: the online network chooses the next action."""


class DQNSettings(QLearningSettings, TDLoss):
    """Settings of `dqn`. The defaults suit small tasks. `loss: huber` is the paper's clipping."""

    title = "DQN"


class NStepDQNSettings(DQNSettings):
    """Settings of `n_step_dqn`."""

    n_step: Steps = 3


def dqn_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's squared TD error (Mnih et al., 2015). All shapes are `(B,)`.

    `q` is the value of the action taken, and `next_q` the target network's value of the best next
    action. It is the default because, where rewards are random, only its minimum is the mean.
    """
    return (q - (rewards + discounts * next_q)) ** 2


def huber_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Half the squared TD error up to 1, and linear from there."""
    targets = (rewards + discounts * next_q).expand_as(q)
    return nn.functional.smooth_l1_loss(q, targets, reduction="none")


class DQNLearner(ValueLearner[QLearningSettings]):
    """Moves Q(s, a) towards r + discount * max Q_target(s', .)."""

    default_loss = dqn_loss
    huber_losses: ClassVar = {dqn_loss: huber_loss}
    evidence: DiscreteEvidence | None = None

    def q_network(self, obs: ObsLayout, action_size: int) -> QNetwork:
        return QNetwork(self.settings, obs, action_size)

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_q(network := self.q_network(obs, action_size))
        if self.settings.follow_evidence:
            size = self.settings.hidden_sizes[-1] if self.memory_size else network.encoder.size
            self.evidence = DiscreteEvidence(self, size, action_size)

    def learn(self, batch: Batch) -> Tensor:
        online, target = self.networks_on(batch)
        q, penalties = self.taken_and_penalties(batch, online)
        rewards, next_q = self.rewards_and_best_next(batch, online, target)
        losses = self.loss_fn(q, rewards, batch.discounts, next_q)
        self.minimize(losses, penalties, batch, q)
        return losses

    def taken_and_penalties(
        self, batch: Batch, online: NetworkOnBatch
    ) -> tuple[Tensor, Tensor | None]:
        """The online network's outputs for the actions taken, and CQL's penalties if any."""
        outputs, penalties = online.outputs(), None
        if weight := self.settings.conservative:
            penalties = weight * cql_penalties(self.expected(outputs), batch, online, self.evidence)
        return of_actions(outputs, batch.actions), penalties

    def rewards_and_best_next(
        self, batch: Batch, online: NetworkOnBatch, target: NetworkOnBatch
    ) -> tuple[Tensor, Tensor]:
        """The rewards, and the target network's outputs for the best allowed action at `next_obs`.

        With `double`, the online network chooses that action (van Hasselt et al., 2016).
        """
        with torch.no_grad():
            next_outputs = target.outputs(at_next=True)
            chooser = online.outputs(at_next=True) if self.settings.double else next_outputs
            next_q = self.expected(chooser)
        if self.settings.munchausen:
            q = self.expected(target.outputs())
            rewards, policy = munchausen_target(self.settings, batch, q, next_q)
            return rewards, self.mixed(next_outputs, policy)
        if batch.next_allowed is not None:
            next_q = next_q.masked_fill(~batch.next_allowed, -torch.inf)
        return batch.rewards, of_actions(next_outputs, next_q.argmax(1))

    def mixed(self, outputs: Tensor, policy: Tensor) -> Tensor:
        """The outputs (B, A, ...) of all actions as those of a policy (B, A)."""
        return (outputs * policy.view(*policy.shape, *[1] * (outputs.ndim - 2))).sum(1)


SPECS = [
    AlgorithmSpec("dqn", DQNSettings, DQNLearner, "Deep Q-learning"),
    AlgorithmSpec("n_step_dqn", NStepDQNSettings, DQNLearner, "DQN with multi-step returns"),
]
