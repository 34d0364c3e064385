"""TD7 (Fujimoto et al., 2023): TD3 with learned embeddings, priorities and policy checkpoints."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from rl_training.algorithms import embeddings
from rl_training.algorithms.batch import Batch
from rl_training.algorithms.learner import Learner, Outputs
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.algorithms.td3 import DelayAndSmoothing, smoothed, td3_loss
from rl_training.algorithms.trainable import Snapshot
from rl_training.config import fields
from rl_training.config.groups import ActorCriticNetworks, HardTargets, TDLoss
from rl_training.config.settings import SHAPING
from rl_training.networks.action_range import Narrowing, Widening
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import mlp_for
from rl_training.spaces.layout import ObsLayout
from rl_training.storage.tree import Tree, read

_UNSEEN = 1e30
_RELIEF = 0.1  # the share that the record loses when one episode gives way to the worst of many
_RECENT = 10  # episodes


class TD7Settings(ActorCriticNetworks, DelayAndSmoothing, HardTargets, TDLoss):
    """Settings of `td7`. The defaults are the paper's."""

    title = "TD7"

    learning_rate: fields.Positive = 3e-4
    loss: Annotated[Literal["squared", "huber"], fields.IsName] = "huber"
    learning_starts: fields.Count = 25_000
    critic_activation: Annotated[Literal["relu", "elu"], fields.IsName, SHAPING] = "elu"
    prioritized: bool = True
    priority_alpha: fields.Fraction = 0.4
    """The priority is the larger TD error of the two critics, at least 1, to this power."""
    embedding_size: Annotated[fields.PositiveCount, SHAPING] = 256
    """The width of the learned embeddings."""
    policy_checkpoints: Annotated[bool, SHAPING] = True
    """Greedy actions come from the policy whose worst training episode was best."""
    assessment_episodes: fields.PositiveCount = 20
    """Episodes that each policy is assessed on after `long_assessment_from`. Before it, one."""
    long_assessment_from: fields.Count = 750_000
    """The number of updates after which assessments take `assessment_episodes` episodes."""
    cloning: fields.NonNegative = 0.1
    """The weight of behaviour cloning on logs. It applies until the first episode begins."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused() | {"priority_beta": "TD7 has no importance weights"}
        if self.lr_schedule == "constant":
            unused["schedule_steps"] = "lr_schedule is constant"
        if self.policy_checkpoints:
            unused["weight_averaging"] = "policy_checkpoints is true"
        else:
            keys = ("assessment_episodes", "long_assessment_from")
            unused |= dict.fromkeys(keys, "policy_checkpoints is false")
        return unused

    def _check(self) -> None:
        super()._check()
        if not (self.hidden_sizes and self.critic_sizes()):
            name = "critic_hidden_sizes" if self.hidden_sizes else "hidden_sizes"
            raise self.error(name, "is empty, but its first entry sizes TD7's input layer.")

    def beta_at(self, step: int) -> float:
        return 0.0


class Embedder(nn.Module):
    """Observations and actions to the embeddings of the state, and of the pair."""

    def __init__(self, settings: TD7Settings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        self.state = embeddings.StateEmbedding(settings, obs, settings.embedding_size)
        self.pair = embeddings.PairEmbedding(settings, action_size, settings.embedding_size)

    def forward(self, obs: Inputs, actions: Tensor) -> tuple[Tensor, Tensor]:
        states = self.state(obs)
        return states, self.pair(states, actions)


class EmbeddedActor(nn.Module):
    def __init__(self, settings: TD7Settings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        hidden = settings.hidden_sizes
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        self.first = nn.Linear(self.encoder.size, hidden[0])
        self.head = mlp_for(settings, [hidden[0] + settings.embedding_size, *hidden, action_size])
        self.widening = Widening.of(settings, action_size)

    def forward(self, obs: Inputs, states: Tensor) -> Tensor:
        x = embeddings.avg_l1_norm(self.first(self.encoder(obs)))
        return self.widening(self.head(torch.cat([x, states], dim=-1))).tanh()


class EmbeddedCritics(nn.Module):
    """To values (critics, B)."""

    def __init__(self, settings: TD7Settings, obs: ObsLayout, action_size: int) -> None:
        super().__init__()
        hidden, members = settings.critic_sizes(), range(settings.n_critics)
        sizes = [hidden[0] + 2 * settings.embedding_size, *hidden, 1]
        elu = settings.critic_activation == "elu"
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        inputs = self.encoder.size + action_size
        self.firsts = nn.ModuleList(nn.Linear(inputs, hidden[0]) for _ in members)
        self.members = nn.ModuleList(mlp_for(settings, sizes, elu=elu) for _ in members)
        self.narrowing = Narrowing.of(settings, action_size)

    def forward(self, obs: Inputs, actions: Tensor, states: Tensor, pairs: Tensor) -> Tensor:
        x = torch.cat([self.encoder(obs), self.narrowing(actions)], dim=-1)
        values = [
            member(torch.cat([embeddings.avg_l1_norm(first(x)), states, pairs], dim=-1))
            for first, member in zip(self.firsts, self.members, strict=True)
        ]
        return torch.stack(values)[..., 0]


def td7_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's Huber loss against the lower target critic (Fujimoto et al., 2023).

    It is summed over the critics. Shapes: (critics, B), (B,), (B,) and (critics, B) to (B,).
    """
    targets = (rewards + discounts * next_q.amin(0)).expand_as(q)
    return nn.functional.smooth_l1_loss(q, targets, reduction="none").sum(0)


def _actions(policy: list[Snapshot], obs: Inputs) -> Tensor:
    actor, embedder = policy
    return actor.network(obs, embedder.network.state(obs))


class TD7Learner(Learner[TD7Settings]):
    """Each update moves the embedder, the critics and, every `policy_delay`, the actor.

    The actor and the critics see `embedder.target`, and their targets the copy before that.
    """

    stat_names = ("critic_loss", "q_mean", "embedding_loss", "actor_loss")
    default_loss = td3_loss  # for `loss: squared`
    huber_losses: ClassVar = {td3_loss: td7_loss}

    def build(self, obs: ObsLayout, action_size: int) -> None:
        settings = self.settings
        sizes = settings, obs, action_size
        self.actor = self.trainable("actor", EmbeddedActor(*sizes), settings.actor_lr)
        self.critics = self.trainable("critics", EmbeddedCritics(*sizes), settings.critic_lr)
        self.embedder = self.trainable("embedder", Embedder(*sizes), settings.critic_lr)
        self.older_embedder = self.snapshot("older_embedder", self.embedder)
        # In the environment's units: the range of all targets, and that range at the last copy.
        self.targets_seen = self.variable("targets_seen", torch.tensor([_UNSEEN, -_UNSEEN]))
        self.value_limits = self.variable("value_limits", torch.zeros(2))
        self.noise_size = action_size if settings.target_noise_std else 0
        if settings.cloning:
            self.cloning = self.variable("cloning", torch.zeros(()))  # its weight now
        if settings.policy_checkpoints:
            self.playing, self.checkpoint = (
                [self.snapshot(f"{role}_{x}", self.trainables[x]) for x in ("actor", "embedder")]
                for role in ("playing", "checkpoint")
            )
            self.has_checkpoint = self.variable("has_checkpoint", torch.zeros(1))
            self.assessment = Assessment()

    def acting_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray | None:
        """It only tells `outputs` that the agent is exploring, with noise of its own."""
        return np.zeros((rows, 1), np.float32) if self.settings.policy_checkpoints else None

    def outputs(self, obs: Inputs, noise: Tensor | None, memory: Tensor | None) -> Outputs:
        if noise is not None:
            return _actions(self.playing, obs), None
        actions = self.actor.online(obs, self.embedder.target.state(obs))
        if self.settings.policy_checkpoints:
            actions = torch.where(self.has_checkpoint > 0, _actions(self.checkpoint, obs), actions)
        return actions, None

    def _next_values(self, batch: Batch) -> Tensor:
        """The target critics', (critics, B), clipped to the range of earlier targets."""
        embedder = self.older_embedder.network
        states = embedder.state(batch.next_obs)
        actions = smoothed(self.actor.target(batch.next_obs, states), batch.noise, self.settings)
        pairs = embedder.pair(states, actions)
        low, high = self.scaled(self.value_limits).unbind()
        return self.critics.target(batch.next_obs, actions, states, pairs).clamp(low, high)

    def learn(self, batch: Batch) -> Tensor:
        """It returns the priorities (LAP): each sample's larger TD error, and at least 1."""
        obs, fixed, delay = batch.obs, self.embedder.target, self.settings.policy_delay
        live = self.embedder.online  # it learns to predict the next state's embedding
        errors = embeddings.next_embedding_errors(live.state, live.pair, batch, self.settings)
        embedding_loss = errors.mean()
        self.embedder.descend(embedding_loss, self.updates)

        with torch.no_grad():
            next_q = self._next_values(batch)
            targets = batch.rewards + batch.discounts * next_q.amin(0)
            seen, (low, high) = self.unscaled(targets), self.targets_seen.unbind()
            low, high = low.minimum(seen.min()), high.maximum(seen.max())
            self.targets_seen.copy_(torch.stack([low, high]))
            states, pairs = fixed(obs, batch.actions)
        q = self.critics.online(obs, batch.actions, states, pairs)
        loss = self.loss_fn(q, batch.rewards, batch.discounts, next_q).mean()
        self.critics.descend(loss, self.updates)
        self.stats[:3] = torch.stack([loss, q.mean(), embedding_loss]).detach()

        if self.updates % delay == 0:
            actions = self.actor.online(obs, states)
            values = self.critics.online(obs, actions, states, fixed.pair(states, actions))
            actor_loss = -values.mean()
            if self.settings.cloning:
                distance = (actions - batch.actions).square().mean()
                actor_loss = actor_loss + self.cloning * values.detach().abs().mean() * distance
            self.actor.descend(actor_loss, self.updates // delay)
            self.stats[3] = actor_loss.detach()
        return (q.detach() - targets).abs().amax(0).clamp(min=1)

    def sync_targets(self) -> None:
        self.older_embedder.params.copy_(self.embedder.target_params)
        super().sync_targets()
        if self.updates:
            self.value_limits.copy_(self.targets_seen)

    def begin_on_logs(self) -> None:
        if self.settings.cloning:
            self.cloning.fill_(self.settings.cloning)

    def begin_first_episode(self) -> None:
        """The policy that is greedy now plays first, whether logs or an earlier agent made it."""
        if self.settings.cloning:
            self.cloning.zero_()
        if self.settings.policy_checkpoints:
            if self.has_checkpoint.item() and not self.updates:
                self._copy(self.checkpoint, self.playing)
            else:
                self.has_checkpoint.zero_()
                self._play_the_newest()

    def _play_the_newest(self) -> None:
        self.playing[0].params.copy_(self.actor.params)
        self.playing[1].params.copy_(self.embedder.target_params)

    @staticmethod
    def _copy(source: list[Snapshot], destination: list[Snapshot]) -> None:
        for original, copy in zip(source, destination, strict=True):
            copy.params.copy_(original.params)

    @property
    def needs_episode_returns(self) -> bool:
        return self.settings.policy_checkpoints

    def end_episode(self, total_reward: float) -> None:
        """Episodes of the warm-up are not the policy's."""
        if self.updates:
            verdict = self.assessment.verdict(total_reward, self.updates, self.settings)
            if verdict == "undecided":
                return
            if verdict == "better":
                self.has_checkpoint.fill_(1)
                self._copy(self.playing, self.checkpoint)
        self._play_the_newest()

    def state(self) -> Tree:
        if not self.settings.policy_checkpoints:
            return super().state()
        return super().state() | {"assessment": self.assessment.state()}

    def restore(self, state: Tree) -> None:
        super().restore(state)
        if self.settings.policy_checkpoints:
            self.assessment = Assessment.restored(state["assessment"])


@dataclass
class Assessment:
    """Chooses the checkpoint as the paper does: the policy whose worst episode was best.

    A poor policy can set a record by luck, which no later one beats. So here a record also lapses
    once every recent episode is better than the mean of those that were recent when it was set.
    """

    record: float = -math.inf  # the checkpoint's worst return
    worst: float = math.inf  # that of the policy which is playing
    episodes: int = 0  # that it has played
    is_long: bool = False
    mean_at_record: float = math.inf
    recent: list[float] = field(default_factory=list)

    def verdict(
        self, total_reward: float, updates: int, settings: TD7Settings
    ) -> Literal["undecided", "worse", "better"]:
        """Count an episode. A policy is dropped at its first one under the record."""
        self.recent = [*self.recent, total_reward][-_RECENT:]
        if len(self.recent) == _RECENT and min(self.recent) > self.mean_at_record:
            self.record, self.mean_at_record = -math.inf, math.inf
        self.episodes, self.worst = self.episodes + 1, min(self.worst, total_reward)
        better = self.worst >= self.record
        if better and self.is_long and self.episodes < settings.assessment_episodes:
            return "undecided"
        if better:
            self.record, self.mean_at_record = self.worst, statistics.fmean(self.recent)
        self.worst, self.episodes = math.inf, 0
        if not self.is_long and updates >= settings.long_assessment_from:
            self.record, self.is_long = self.record - _RELIEF * abs(self.record), True
        return "better" if better else "worse"

    def state(self) -> np.ndarray:
        fixed = self.record, self.worst, self.episodes, self.is_long, self.mean_at_record
        return np.array([*fixed, *self.recent], np.float64)

    @classmethod
    def restored(cls, state: np.ndarray) -> "Assessment":
        values = read(state, state.shape, np.float64).tolist()
        record, worst, episodes, is_long, mean, *recent = values
        return cls(record, worst, int(episodes), bool(is_long), mean, recent)


SPECS = [AlgorithmSpec("td7", TD7Settings, TD7Learner, "TD3 with embeddings and priorities")]
