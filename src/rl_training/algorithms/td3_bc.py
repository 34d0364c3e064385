"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the logged actions."""

import torch
from torch import Tensor

from rl_training.algorithms.evidence import ContinuousEvidence
from rl_training.algorithms.learner import Batch
from rl_training.algorithms.td3 import TD3Learner
from rl_training.config.continuous import TD3BCSettings
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout

__all__ = ["TD3BCLearner"]


class TD3BCLearner(TD3Learner):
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

    def actor_loss(self, batch: Batch, actions: Tensor, values: Tensor) -> Tensor:
        imitated = batch.actions
        if self.evidence:
            imitated = self.evidence.to_imitate(batch, self._features(batch.obs))
        weight = self.settings.alpha / values.detach().abs().mean().clamp(min=1e-20)
        return (actions - imitated).square().mean() - weight * values.mean()
