"""What the discrete algorithms share: one action-value network, on transitions or on sequences."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from rl_training.algorithms.evidence import DiscreteEvidence
from rl_training.algorithms.learner import Batch, Learner
from rl_training.config.discrete import DQNSettings
from rl_training.networks.encoders import Inputs
from rl_training.networks.q import QNetwork
from rl_training.spaces.layout import ObsLayout

ValueSettings = TypeVar("ValueSettings", bound=DQNSettings)


def _pick(outputs: Tensor, actions: Tensor) -> Tensor:
    """Each sample's entry for its action: (B, A, ...) and (B,) to (B, ...)."""
    return outputs[torch.arange(len(outputs), device=outputs.device), actions]


class _Outputs(NamedTuple):
    now: Tensor  # the network's, at `obs`
    following: Tensor  # the target's, at `next_obs`
    ranking: Tensor  # those that choose the next action
    earlier: Tensor | None  # the target's, at `obs`
    features: tuple[Tensor, Tensor] | None = None  # a recurrent network's, now and next


class Terms(NamedTuple):
    """What a loss is made of."""

    taken: Tensor  # the network's output for the action taken
    rewards: Tensor
    following: Tensor  # the target's output for the next action
    penalties: Tensor | None  # CQL's (Kumar et al., 2020)


class ValueLearner(Learner[ValueSettings]):
    stat_names = ("loss", "q_mean")
    network_class: ClassVar[type[QNetwork]] = QNetwork
    evidence: DiscreteEvidence | None = None

    def build_q(self, obs: ObsLayout, actions: int, atoms: int = 0) -> None:
        network = self.network_class(self.settings, obs, actions, atoms)
        self._atoms = atoms
        self.q = self.trainable("q", network)
        self.layer_noise_size = network.head.noise_size
        self.memory_size = 0 if network.core is None else network.core.memory_size
        if self.settings.follow_evidence:
            size = self.settings.hidden_sizes[-1] if self.memory_size else network.encoder.size
            self.evidence = DiscreteEvidence(self, size, actions)

    @abstractmethod
    def expected(self, outputs: Tensor) -> Tensor:
        """The network's outputs as expected returns."""

    def raw_outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        features, memory = self.q.online.features(obs, memory)
        return self.q.online.values(features, noise), memory

    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        outputs, memory = self.raw_outputs(obs, noise, memory)
        return self.expected(outputs), memory

    def head_inputs(self, batch: Batch) -> list[tuple[Tensor | None, ...]]:
        """What the network, and then its target, take beside the features."""
        return [(noise,) for noise in batch.layer_noise]

    def mixed(self, outputs: Tensor, policy: Tensor) -> Tensor:
        """The outputs (B, A, ...) of all actions as those of a policy (B, A)."""
        return (outputs * policy.view(*policy.shape, *[1] * (outputs.ndim - 2))).sum(1)

    def _outputs(self, batch: Batch) -> _Outputs:
        online, target, settings = self.q.online, self.q.target, self.settings
        own, targets = self.head_inputs(batch)
        if batch.sequences is None:
            now = online(batch.obs, *own)
            with torch.no_grad():
                following = target(batch.next_obs, *targets)
                ranking = online(batch.next_obs, *own) if settings.double else following
                earlier = target(batch.obs, *targets) if settings.munchausen else None
            return _Outputs(now, following, ranking, earlier)
        unrolled, here = batch.sequences.unrolled, batch.sequences.positions
        features, there = unrolled(online.features), batch.sequences.next_positions
        now = online.values(features[here], *own)
        with torch.no_grad():
            remembered = unrolled(target.features)
            following = target.values(remembered[there], *targets)
            ranking = online.values(features[there], *own) if settings.double else following
            earlier = target.values(remembered[here], *targets) if settings.munchausen else None
            seen = (features[here], features[there]) if self.evidence else None
        return _Outputs(now, following, ranking, earlier, seen)

    def _penalties(self, batch: Batch, outputs: _Outputs) -> Tensor:
        values = self.expected(outputs.now)
        if self.evidence is None:
            return values.logsumexp(1) - _pick(values, batch.actions)
        with torch.no_grad():
            obs, next_obs = outputs.features or map(
                self.q.online.encoder, (batch.obs, batch.next_obs)
            )
        self.evidence.fit(batch, obs, next_obs)
        return self.evidence.penalties(batch, obs, values)

    def _softened(self, batch: Batch, values: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """Munchausen's rewards, with the entropy in them, and the next state's policy."""
        settings, temperature = self.settings, self.settings.munchausen_temperature
        if batch.next_allowed is not None:
            raise settings.error("munchausen", "cannot be used with action masks.")
        log_policy = _pick((self.expected(earlier) / temperature).log_softmax(1), batch.actions)
        bonus = settings.munchausen_scale * (temperature * log_policy).clamp(min=-1)
        next_log_policy = (values / temperature).log_softmax(1)
        policy = next_log_policy.exp()
        entropy = -(policy * next_log_policy).sum(1)
        return batch.rewards + bonus + batch.discounts * temperature * entropy, policy

    def terms(self, batch: Batch) -> Terms:
        """A subclass may give its own two, through `taken_and_best_next`."""
        if type(self).taken_and_best_next is ValueLearner.taken_and_best_next:
            return self._terms(batch)
        taken, following = self.taken_and_best_next(batch)
        return Terms(taken, batch.rewards, following, None)

    def _terms(self, batch: Batch) -> Terms:
        """With `double`, the network chooses the next action (van Hasselt et al., 2016).

        That is always one that the next state's mask allows.
        """
        now, following, ranking, earlier, _ = outputs = self._outputs(batch)
        values, penalties = self.expected(ranking), None
        if self.settings.conservative:
            penalties = self.settings.conservative * self._penalties(batch, outputs)
        if earlier is not None:
            rewards, policy = self._softened(batch, values, earlier)
            following = self.mixed(following, policy)
        else:
            if batch.next_allowed is not None:
                values = values.masked_fill(~batch.next_allowed, -torch.inf)
            rewards, following = batch.rewards, _pick(following, values.argmax(1))
        return Terms(_pick(now, batch.actions), rewards, following, penalties)

    def taken_and_best_next(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Two of the `terms`, for a learner that has no use for the others."""
        for key in ("munchausen", "conservative"):
            if getattr(self.settings, key):
                raise self.settings.error(key, "would be ignored by this learner.")
        terms = self._terms(batch)
        return terms.taken, terms.following

    def descend(
        self, losses: Tensor, batch: Batch, taken: Tensor, penalties: Tensor | None = None
    ) -> Tensor:
        loss = (batch.weights * (losses if penalties is None else losses + penalties)).mean()
        self.q.descend(loss, self.updates)
        self.stats.copy_(torch.stack([loss.detach(), self.expected(taken.detach()).mean()]))
        return losses
