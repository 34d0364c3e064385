"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the logged actions."""

from torch import Tensor

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.td3 import TD3Learner
from rl_training.config.continuous import TD3BCSettings

__all__ = ["TD3BCLearner"]


class TD3BCLearner(TD3Learner):
    settings: TD3BCSettings

    def actor_loss(self, batch: Batch, actions: Tensor, values: Tensor) -> Tensor:
        weight = self.settings.alpha / values.detach().abs().mean().clamp(min=1e-20)
        return (actions - batch.actions).square().mean() - weight * values.mean()
