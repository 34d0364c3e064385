"""TD3+BC (Fujimoto and Gu, 2021): TD3 with standardised features and another actor loss."""

from typing import Annotated

import torch
from torch import Tensor

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.evidence import ContinuousEvidence
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.algorithms.td3 import TD3Learner, TD3Settings
from rl_training.config.fields import FlagOrAuto, NonNegative, Positive
from rl_training.config.settings import SHAPING
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout


class TD3BCSettings(TD3Settings):
    """Settings of `td3_bc`. The defaults are the paper's."""

    title, for_logs = "TD3+BC", True

    learning_rate: Positive = 3e-4
    normalize_obs: Annotated[FlagOrAuto, SHAPING] = True
    alpha: NonNegative = 2.5
    """The weight of the Q-value against behaviour cloning. With 0, the actor only imitates."""
    follow_evidence: bool = False
    """Imitates a rarer action where the logs prove that it is better than the usual one."""


def td3_bc_actor_loss(q: Tensor, actions: Tensor, logged: Tensor, alpha: float) -> Tensor:
    """The policy loss of Fujimoto and Gu (2021). Shapes: (1, B), (B, A) and (B, A) to ()."""
    weight = alpha / q.detach().abs().mean().clamp(min=1e-20)
    return (actions - logged).square().mean() - weight * q.mean()


class TD3BCLearner(TD3Learner):
    """TD3's critics, targets and update order, with `td3_bc_actor_loss` for the actor."""

    settings: TD3BCSettings
    evidence: ContinuousEvidence | None = None

    def build(self, obs: ObsLayout, action_size: int) -> None:
        super().build(obs, action_size)
        if self.settings.follow_evidence:
            self.evidence = ContinuousEvidence(self, self.critics.online.encoder.size, action_size)

    def _features(self, obs: Inputs) -> Tensor:
        with torch.no_grad():
            return self.critics.online.encoder(obs).detach()

    def learn(self, batch: Batch) -> Tensor:
        if self.evidence:
            self.evidence.fit(batch, self._features(batch.obs), self._features(batch.next_obs))
        return super().learn(batch)

    def actor_loss(self, batch: Batch, actions: Tensor, q: Tensor) -> Tensor:
        imitated = batch.actions
        if self.evidence:
            imitated = self.evidence.to_imitate(batch, self._features(batch.obs))
        return td3_bc_actor_loss(q, actions, imitated, self.settings.alpha)


SPECS = [AlgorithmSpec("td3_bc", TD3BCSettings, TD3BCLearner, "TD3 with cloning, for logs")]
