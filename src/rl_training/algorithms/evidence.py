"""Finding where logs prove that an action is better than the usual one (`follow_evidence`).

Staying near logged actions favours the common ones, however often a rare one has paid more. The
small models here judge actions by the return of the policy that made the logs, so they never
bootstrap from an action that was not taken. docs/algorithms/offline.md gives the rule.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.learner import Learner
from rl_training.algorithms.trainable import Trainable
from rl_training.networks.mlp import Mlp

_STANDARD_ERRORS = 4.0
_FEWEST_ROWS = 20
_SMALLEST_SHARE = 1e-3  # a model of shares does not tell less than this from none
_SMALLEST_GAIN = 0.01  # of the mean size of a reward. The value model's own errors can be as large
_NEAR = 0.15  # continuous actions this close count as one, in units of half their range
_HINGE = 0.1  # beside a weight of 1 for CQL's penalty

_WIDTH, _LEARNING_RATE, _AVERAGING = 64, 1e-3, 0.01
# Weight decay keeps a model from memorising rows. One of shares must still draw sharp borders.
_VALUE_DECAY, _SHARE_DECAY, _PROPOSAL_DECAY, _ADVANTAGE_DECAY = 0.1, 0.7, 0.3, 3.0


class _Means(NamedTuple):
    """Running means over batches, each a view of one saved tensor."""

    squared_error: Tensor  # of the value model, in the learner's units
    reward_size: Tensor
    unexplained: Tensor  # the share of `squared_error` that the action does not account for


class _Evidence:
    """Advantages are in units of the typical TD error, so horizons and units do not blur them.

    `obs` and `next_obs` are feature vectors (B, features) that carry no gradient.
    """

    def __init__(self, learner: Learner[Any], features: int, inputs: int, outputs: int) -> None:
        self._learner = learner
        self._saved_means = learner.variable("evidence_means", torch.zeros(len(_Means._fields)))
        self._value = self._model("value", features, 1, _VALUE_DECAY)
        self._spread = self._model("spread", features, 2, _ADVANTAGE_DECAY)
        self._advantage = self._model("advantage", inputs, outputs, _ADVANTAGE_DECAY, norm=False)

    def _model(
        self, name: str, inputs: int, outputs: int, decay: float, norm: bool = True
    ) -> Trainable:
        """It is saved among the variables: no policy needs it, so `init_from` may lack it."""
        network = Mlp([inputs, _WIDTH, _WIDTH, outputs], layer_norm=norm)
        for parameter in network.layers[-1].parameters():
            nn.init.zeros_(parameter)
        model = Trainable(network, self._learner.device, _LEARNING_RATE, None, decay)
        for role in ("online", "first_moment", "second_moment"):
            self._learner.variable(f"evidence_{name}_{role}", model.buffers()[role])
        return model

    def _descend(self, model: Trainable, losses: Tensor, batch: Batch) -> None:
        model.descend((batch.weights * losses).mean(), self._learner.updates)

    def _means(self) -> _Means:
        return _Means(*self._saved_means.unbind())

    def _follow(self, mean: Tensor, values: Tensor) -> None:
        rate = _AVERAGING / (1 - (1 - _AVERAGING) ** self._learner.updates)
        mean.add_(rate * (values.mean() - mean))

    def _unit(self) -> Tensor:
        """An advantage of 1, in the learner's units."""
        means = self._means()
        smallest = _SMALLEST_GAIN * means.reward_size
        return (means.squared_error + smallest.square()).sqrt().clamp(min=1e-20)

    def _log_variances(self, obs: Tensor) -> Tensor:
        """Of the TD error in each state, given the action and regardless of it: (B, 2)."""
        return self._spread.online(obs).clamp(-3, 8)

    def _fit_returns(self, batch: Batch, obs: Tensor, next_obs: Tensor, advantages: Tensor) -> None:
        """`advantages` (B,) are the model's for the logged actions."""
        with torch.no_grad():
            targets = batch.rewards + batch.discounts * self._value.online(next_obs)[:, 0]
        errors, means = targets - self._value.online(obs)[:, 0], self._means()
        self._descend(self._value, errors.square(), batch)
        self._follow(means.squared_error, errors.detach().square())
        self._follow(means.reward_size, batch.rewards.abs())

        errors = errors.detach() / self._unit()
        unexplained = (errors - advantages).square()
        self._descend(self._advantage, unexplained, batch)
        self._follow(means.unexplained, unexplained.detach())

        squares = torch.stack([unexplained.detach(), errors.square()], 1).clamp(min=0.1)
        logs = self._log_variances(obs)
        self._descend(self._spread, (logs + squares * (-logs).exp()).sum(1), batch)

    def _proven(self, batch: Batch, obs: Tensor, gains: Tensor, shares: Tensor) -> Tensor:
        """Lower bounds on the `gains` of actions with these `shares` of the logs, or else 0.

        Shapes: (B, features), and then (B, N). States whose errors have k times the mean variance
        can be no more than a kth of the logs, so their rows count for that much less.
        """
        assert batch.replay_size is not None
        means, rows = self._means(), shares * batch.replay_size
        given_action, in_all = self._log_variances(obs).exp().split(1, dim=1)
        variances = given_action.maximum(means.unexplained) * in_all.clamp(min=1)
        doubt = _STANDARD_ERRORS * (variances / rows.clamp(min=1)).sqrt()
        bounds = gains - doubt - _SMALLEST_GAIN * means.reward_size / self._unit()
        return bounds.relu() * ((rows > _FEWEST_ROWS) & (shares > _SMALLEST_SHARE))


class DiscreteEvidence(_Evidence):
    def __init__(self, learner: Learner[Any], features: int, actions: int) -> None:
        super().__init__(learner, features, features, actions)
        self._shares = self._model("shares", features, actions, _SHARE_DECAY)

    def fit(self, batch: Batch, obs: Tensor, next_obs: Tensor) -> None:
        taken = batch.actions[:, None]
        self._fit_returns(batch, obs, next_obs, self._advantage.online(obs).gather(1, taken)[:, 0])
        log_shares = self._shares.online(obs).log_softmax(1)
        self._descend(self._shares, -log_shares.gather(1, taken)[:, 0], batch)

    def penalties(self, batch: Batch, obs: Tensor, values: Tensor) -> Tensor:
        """CQL's for `values` (B, A), leaving out a state's best action where it is proven: (B,).

        The best action is the usual one, unless another is proven to beat that. Where it is rare,
        a few rows on which the proof narrowly fails would still hold it down, so a hinge helps.
        """
        taken = batch.actions[:, None]
        with torch.no_grad():
            advantages, shares = self._advantage.online(obs), self._shares.online(obs).softmax(1)
            usual = advantages.gather(1, shares.argmax(1, keepdim=True))
            over_usual = self._proven(batch, obs, advantages - usual, shares)
            ranks = torch.where(over_usual > 0, 1 + over_usual, shares)
            over_taken = self._proven(batch, obs, advantages - advantages.gather(1, taken), shares)
            spared = (ranks == ranks.amax(1, keepdim=True)) & (over_taken > 0)
            hinge_weights = _HINGE * spared * (1 - shares / shares.amax(1, keepdim=True))
        own = values.gather(1, taken)
        hinges = hinge_weights * (own + self._unit() * over_taken - values).relu()
        return values.masked_fill(spared, -torch.inf).logsumexp(1) - own[:, 0] + hinges.sum(1)


class ContinuousEvidence(_Evidence):
    """It proposes one action for each state, and learns how often the logs come near that one."""

    def __init__(self, learner: Learner[Any], features: int, action_size: int) -> None:
        super().__init__(learner, features, features + action_size, 1)
        self._proposal = self._model("proposal", features, action_size, _PROPOSAL_DECAY)
        self._shares = self._model("shares", features, 1, _PROPOSAL_DECAY)

    def _advantages(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self._advantage.online(torch.cat([obs, actions], 1))

    def fit(self, batch: Batch, obs: Tensor, next_obs: Tensor) -> None:
        """The proposal's loss flattens with distance, so it picks one good action, not a mean."""
        advantages = self._advantages(obs, batch.actions)[:, 0]
        self._fit_returns(batch, obs, next_obs, advantages)
        distances = ((self._proposal.online(obs).tanh() - batch.actions) / _NEAR).square().mean(1)
        merits = advantages.detach().relu().square()
        self._descend(self._proposal, merits * distances.log1p(), batch)
        logits, near = self._shares.online(obs)[:, 0], distances.detach() < 1
        self._descend(self._shares, nn.functional.softplus(logits) - near * logits, batch)

    def to_imitate(self, batch: Batch, obs: Tensor) -> Tensor:
        """The logged actions, or proposals that are proven to beat both them and the average."""
        with torch.no_grad():
            proposals = self._proposal.online(obs).tanh()
            gains = self._advantages(obs, proposals) - self._advantages(obs, batch.actions).relu()
            proven = self._proven(batch, obs, gains, self._shares.online(obs).sigmoid()) > 0
            return torch.where(proven, proposals, batch.actions)
