"""C51 (Bellemare, Dabney and Munos, 2017): DQN over a categorical distribution of returns."""

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.value import ValueLearner
from rl_training.config.discrete import C51Settings
from rl_training.errors import InputError
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout

__all__ = ["C51Learner", "c51_loss", "project_distribution"]


def project_distribution(
    next_probs: Tensor, rewards: Tensor, discounts: Tensor, support: Tensor
) -> Tensor:
    """The paper's projection of `reward + discount * Z` onto the evenly spaced `support`.

    Shapes: (B, N), (B,), (B,) and (N,) to (B, N). Each moved atom is clipped to the support and
    splits its mass between its two neighbours, the nearer one getting more.
    """
    last = len(support) - 1
    shapes = [tuple(tensor.shape) for tensor in (next_probs, rewards, discounts, support)]
    rows = len(next_probs)
    if last < 1 or shapes != [(rows, last + 1), (rows,), (rows,), (last + 1,)]:
        raise InputError(f"Expected shapes (B, N), (B,), (B,) and (N,) with N >= 2, not {shapes}.")
    moved = rewards[:, None] + discounts[:, None] * support
    position = ((moved - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    lower = position.long().clamp(0, last - 1)
    upper_mass = next_probs * (position - lower)
    projected = torch.zeros_like(upper_mass).scatter_add(1, lower, next_probs - upper_mass)
    return projected.scatter_add(1, lower + 1, upper_mass)


def c51_loss(
    logits: Tensor, rewards: Tensor, discounts: Tensor, next_probs: Tensor, support: Tensor
) -> Tensor:
    """Each sample's cross-entropy from the projected target: (B,).

    `logits` (B, N) are those of the action taken, and `next_probs` (B, N) the target network's
    probabilities for the best next action.
    """
    target = project_distribution(next_probs, rewards, discounts, support)
    return -(target * logits.log_softmax(1)).sum(1)


class C51Learner(ValueLearner[C51Settings]):
    default_loss = c51_loss
    support: Tensor

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_q(obs, action_size, self.settings.n_atom)
        self.use_atoms(self.settings)

    def expected(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.support

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.support, self.raw_outputs(obs, None, memory)[0].softmax(-1)

    def mixed(self, outputs: Tensor, policy: Tensor) -> Tensor:
        return super().mixed(outputs.softmax(-1), policy).clamp(min=1e-30).log()

    def learn(self, batch: Batch) -> Tensor:
        logits, rewards, next_logits, penalties = self.terms(batch)
        next_probs = next_logits.softmax(-1)
        losses = self.loss_fn(logits, rewards, batch.discounts, next_probs, self.support)
        return self.descend(losses, batch, logits, penalties)
