"""C51 (Bellemare, Dabney and Munos, 2017): DQN over a categorical distribution of returns."""

import torch
from torch import Tensor

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.dqn import DQNLearner, QLearningSettings
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.algorithms.support import CategoricalLearner
from rl_training.config.fields import Fraction
from rl_training.config.settings import Atoms
from rl_training.errors import InputError
from rl_training.networks.encoders import Inputs
from rl_training.networks.q import QNetwork
from rl_training.spaces.layout import ObsLayout


class C51Settings(QLearningSettings, Atoms):
    """Settings of `c51`. It has the paper's 51 atoms, and their range follows the returns."""

    title = "C51"

    priority_alpha: Fraction = 0.5
    """The priority is the loss to this power."""


def project_distribution(
    next_probs: Tensor, rewards: Tensor, discounts: Tensor, support: Tensor
) -> Tensor:
    """C51's projection of `reward + discount * Z` onto the evenly spaced `support`.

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
    """Each sample's cross-entropy from the projected target (Bellemare et al., 2017): (B,).

    `logits` (B, N) are those of the action taken, and `next_probs` (B, N) the target network's
    probabilities for the best next action.
    """
    target = project_distribution(next_probs, rewards, discounts, support)
    return -(target * logits.log_softmax(1)).sum(1)


class C51Learner(DQNLearner, CategoricalLearner[QLearningSettings]):
    """Moves Z(s, a) towards r + discount * Z_target(s', a*), where a* has the highest mean."""

    settings: C51Settings
    support: Tensor  # (N,): `n_atom` evenly spaced returns from `v_min` to `v_max`
    default_loss = c51_loss  # type: ignore[assignment]

    def q_network(self, obs: ObsLayout, action_size: int) -> QNetwork:
        return QNetwork(self.settings, obs, action_size, self.settings.n_atom)  # logits (B, A, N)

    def build(self, obs: ObsLayout, action_size: int) -> None:
        super().build(obs, action_size)
        self.use_atoms(self.settings)

    def expected(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.support

    def learn(self, batch: Batch) -> Tensor:
        online, target = self.networks_on(batch)
        logits, penalties = self.taken_and_penalties(batch, online)
        rewards, next_logits = self.rewards_and_best_next(batch, online, target)
        next_probs = next_logits.softmax(-1)
        losses = self.loss_fn(logits, rewards, batch.discounts, next_probs, self.support)
        self.minimize(losses, penalties, batch, logits)
        return losses

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.support, self.raw_outputs(obs, None, memory)[0].softmax(-1)

    def mixed(self, outputs: Tensor, policy: Tensor) -> Tensor:
        return super().mixed(outputs.softmax(-1), policy).clamp(min=1e-30).log()


SPECS = [AlgorithmSpec("c51", C51Settings, C51Learner, "Categorical (distributional) DQN")]
