"""TD7 (Fujimoto et al., 2023): TD3 with learned embeddings, priorities and policy checkpoints."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rl_training.algorithms.actor_critic import critic_loss, huber_critic_loss
from rl_training.algorithms.assessment import Assessment
from rl_training.algorithms.embeddings import whole_windows
from rl_training.algorithms.learner import Batch, Learner
from rl_training.algorithms.td3 import smoothed
from rl_training.algorithms.trainable import Snapshot
from rl_training.config.continuous import TD7Settings
from rl_training.networks.encoders import Inputs
from rl_training.networks.td7 import EmbeddedActor, EmbeddedCritics, Embedder
from rl_training.spaces.layout import ObsLayout
from rl_training.storage.tree import Tree

__all__ = ["TD7Learner"]

_UNSEEN = 1e30


def _actions(policy: list[Snapshot], obs: Inputs) -> Tensor:
    actor, embedder = policy
    return actor.network(obs, embedder.network.state(obs))


class TD7Learner(Learner[TD7Settings]):
    """The actor and the critics see `embedder.target`, and their targets the copy before that."""

    stat_names = ("critic_loss", "q_mean", "embedding_loss", "actor_loss")
    default_loss = critic_loss
    huber_losses: ClassVar = {critic_loss: huber_critic_loss}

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
        if self.settings.policy_checkpoints:
            self.playing, self.checkpoint = (
                [
                    self.snapshot(f"{role}_actor", self.actor),
                    self.snapshot(f"{role}_embedder", self.embedder),
                ]
                for role in ("playing", "checkpoint")
            )
            self.has_checkpoint = self.variable("has_checkpoint", torch.zeros(1))
            self.assessment = Assessment()

    def acting_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray | None:
        """It only tells `outputs` that the agent is exploring, with noise of its own."""
        return np.zeros((rows, 1), np.float32) if self.settings.policy_checkpoints else None

    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, None]:
        if noise is not None:
            return _actions(self.playing, obs), None
        actions = self.actor.online(obs, self.embedder.target.state(obs))
        if self.settings.policy_checkpoints:
            actions = torch.where(self.has_checkpoint > 0, _actions(self.checkpoint, obs), actions)
        return actions, None

    def _fit_embedder(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            following = self.embedder.online.state(batch.next_obs)
        errors = self.embedder.online(batch.obs, batch.actions)[1] - following
        loss = (whole_windows(batch, self.settings) * errors.square().mean(-1)).mean()
        self.embedder.descend(loss, self.updates)
        return loss

    def _next_values(self, batch: Batch) -> Tensor:
        """The target critics', (critics, B), clipped to the range of earlier targets."""
        embedder = self.older_embedder.network
        states = embedder.state(batch.next_obs)
        actions = smoothed(self.actor.target(batch.next_obs, states), batch.noise, self.settings)
        pairs = embedder.pair(states, actions)
        low, high = self.scaled(self.value_limits).unbind()
        return self.critics.target(batch.next_obs, actions, states, pairs).clamp(low, high)

    def learn(self, batch: Batch) -> Tensor:
        """It returns each sample's larger TD error, or 1 if that is more."""
        obs, fixed, delay = batch.obs, self.embedder.target, self.settings.policy_delay
        embedding_loss = self._fit_embedder(batch)
        with torch.no_grad():
            next_q = self._next_values(batch)
            targets = batch.rewards + batch.discounts * next_q.amin(0)
            seen, (low, high) = self.unscaled(targets), self.targets_seen.unbind()
            self.targets_seen.copy_(
                torch.stack([low.minimum(seen.min()), high.maximum(seen.max())])
            )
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
