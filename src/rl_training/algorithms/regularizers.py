"""Two switches of every DQN variant: Munchausen's soft target, and CQL's penalty."""

import torch
from torch import Tensor

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.evidence import DiscreteEvidence
from rl_training.algorithms.value import NetworkOnBatch, of_actions
from rl_training.config.fields import Fraction, NonNegative, Positive
from rl_training.config.settings import Settings


class Munchausen(Settings):
    """Munchausen RL (Vieillard, Pietquin and Geist, 2020)."""

    munchausen: bool = False
    """Munchausen RL: soft targets, with the action's log-probability added to the reward."""
    munchausen_temperature: Positive = 0.03
    """The temperature of Munchausen's softmax policy, in units of scaled reward."""
    munchausen_scale: Fraction = 0.9
    """The weight of Munchausen's log-probability term."""

    def _unused(self) -> dict[str, str]:
        keys = () if self.munchausen else ("munchausen_temperature", "munchausen_scale")
        return super()._unused() | dict.fromkeys(keys, "munchausen is false")


def munchausen_target(
    settings: Munchausen, batch: Batch, q: Tensor, next_q: Tensor
) -> tuple[Tensor, Tensor]:
    """From values (B, A), rewards (B,) with the log-policy and the entropy, and the next policy."""
    if batch.next_allowed is not None:
        raise settings.error("munchausen", "cannot be used with action masks.")
    temperature = settings.munchausen_temperature
    log_policy = of_actions((q / temperature).log_softmax(1), batch.actions)
    bonus = settings.munchausen_scale * (temperature * log_policy).clamp(min=-1)
    next_log_policy = (next_q / temperature).log_softmax(1)
    policy = next_log_policy.exp()
    entropy = -(policy * next_log_policy).sum(1)
    return batch.rewards + bonus + batch.discounts * temperature * entropy, policy


class Conservative(Settings):
    """Conservative Q-learning (Kumar et al., 2020), for learning from logs."""

    conservative: NonNegative = 0.0
    """The weight of the CQL penalty, which lowers the values of actions that the logs lack."""
    follow_evidence: bool = False
    """Exempts a rare action from the CQL penalty where the logs prove that it is better."""

    def _unused(self) -> dict[str, str]:
        keys = () if self.conservative else ("follow_evidence",)
        return super()._unused() | dict.fromkeys(keys, "conservative is 0")


def cql_penalties(
    q: Tensor, batch: Batch, online: NetworkOnBatch, evidence: DiscreteEvidence | None
) -> Tensor:
    """From values (B, A), logsumexp Q(s, .) - Q(s, a): (B,). `evidence` exempts proven actions."""
    if evidence is None:
        return q.logsumexp(1) - of_actions(q, batch.actions)
    with torch.no_grad():
        obs, next_obs = online.features(), online.features(at_next=True)
    evidence.fit(batch, obs, next_obs)
    return evidence.penalties(batch, obs, q)
