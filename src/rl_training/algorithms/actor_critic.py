"""What actor-critics share: critics, scalar or categorical, and how they are fitted."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from rl_training.algorithms.c51 import c51_loss
from rl_training.algorithms.dqn import dqn_loss, huber_loss
from rl_training.algorithms.embeddings import Embeddings
from rl_training.algorithms.learner import Batch, Learner
from rl_training.algorithms.trainable import Trainable, gradients
from rl_training.config.continuous import ActorCriticSettings
from rl_training.networks.actor_critic import Critics
from rl_training.networks.embeddings import PairEmbedding, StateEmbedding
from rl_training.networks.encoders import Inputs
from rl_training.networks.recurrent import History
from rl_training.spaces.layout import ObsLayout

AnySettings = TypeVar("AnySettings", bound=ActorCriticSettings)


def critic_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's squared TD error against the lowest target critic, summed over the critics.

    Shapes: (critics, B), (B,), (B,) and (critics, B) to (B,).
    """
    return dqn_loss(q, rewards, discounts, next_q.amin(0)).sum(0)


def huber_critic_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    return huber_loss(q, rewards, discounts, next_q.amin(0)).sum(0)


def categorical_critic_loss(
    logits: Tensor, rewards: Tensor, discounts: Tensor, next_probs: Tensor, support: Tensor
) -> Tensor:
    """C51's loss against the target critic with the lowest mean, summed over the critics.

    Shapes: (critics, B, N), (B,), (B,), (critics, B, N) and (N,) to (B,).
    """
    lowest = next_probs.take_along_dim((next_probs @ support).argmin(0)[None, :, None], dim=0)[0]
    return torch.stack([c51_loss(one, rewards, discounts, lowest, support) for one in logits]).sum(
        0
    )


class ActorCriticLearner(Learner[AnySettings]):
    stat_names: ClassVar[tuple[str, ...]] = ("critic_loss", "q_mean", "actor_loss")
    huber_losses: ClassVar = {critic_loss: huber_critic_loss}
    embeddings: Embeddings | None = None
    history: Trainable | None = None  # it learns from the critics' loss, and the actor shares it

    def own_loss(self) -> Callable[..., Tensor]:
        return categorical_critic_loss if self.settings.critic == "categorical" else critic_loss

    def build_history(self, obs: ObsLayout) -> ObsLayout:
        """Make the recurrent core, if there is one. It returns what the other networks see."""
        if not self.settings.recurrent:
            return obs
        network = History(self.settings, obs)
        self.history = self.trainable("history", network, self.settings.critic_lr)
        self.memory_size = network.core.memory_size
        return ObsLayout(network.size)

    def recalled(self, obs: Inputs, memory: Tensor | None) -> tuple[Inputs, Tensor | None]:
        """What the actor and the critics see, and the memory afterwards."""
        return (obs, None) if self.history is None else self.history.online(obs, memory)

    def prepared(self, batch: Batch, return_range: Tensor | None) -> Batch:
        if self.history is not None and (sequences := batch.sequences) is not None:
            seen = sequences.unrolled(self.history.online)
            following = seen.detach()[sequences.next_positions]
            batch = batch._replace(obs=seen[sequences.positions], next_obs=following)
        return super().prepared(batch, return_range)

    def build_with(self, actor: nn.Module, obs: ObsLayout, action_size: int) -> None:
        settings = self.settings
        self.actor = self.trainable("actor", actor, settings.actor_lr)
        critics = Critics(settings, obs, action_size)
        self.critics = self.trainable("critics", critics, settings.critic_lr)
        if settings.critic == "categorical":
            self.use_atoms(settings)
        if size := settings.embedding_size:
            state = StateEmbedding(settings, obs, size)
            self.embeddings = Embeddings(
                self.trainable("state_embedding", state, settings.critic_lr),
                self.trainable(
                    "pair_embedding", PairEmbedding(settings, action_size, size), settings.critic_lr
                ),
            )

    def critic_inputs(self, obs: Inputs, actions: Tensor) -> tuple[Inputs, ...]:
        return obs, actions, *(self.embeddings.of(obs, actions) if self.embeddings else ())

    def expected(self, outputs: Tensor) -> Tensor:
        """The critics' outputs as expected returns."""
        return outputs if self.support is None else outputs.softmax(-1) @ self.support

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """That of the greedy action, averaged over the critics."""
        assert self.support is not None
        actions = self.outputs(obs, None, memory)[0]
        logits = self.critics.online(*self.critic_inputs(self.recalled(obs, memory)[0], actions))
        return self.support, logits.softmax(-1).mean(0)

    def fit_critics(self, batch: Batch, rewards: Tensor, next_actions: Tensor) -> Tensor:
        """One step towards `rewards` plus the targets' value of `next_actions`."""
        with torch.no_grad():
            following = self.critics.target(*self.critic_inputs(batch.next_obs, next_actions))
        return self.fit_critics_to(batch, rewards, following)

    def fit_critics_to(self, batch: Batch, rewards: Tensor, following: Tensor) -> Tensor:
        """The same, given the next state's outputs (critics, B, ...)."""
        target = (following,) if self.support is None else (following.softmax(-1), self.support)
        outputs = self.critics.online(*self.critic_inputs(batch.obs, batch.actions))
        losses = self.loss_fn(outputs, rewards, batch.discounts, *target)
        loss = (batch.weights * losses).mean()
        parts = [self.critics] if self.history is None else [self.critics, self.history]
        for part, grads in zip(parts, gradients(loss, *parts), strict=True):
            part.step(grads, self.updates)
        if self.embeddings:
            self.embeddings.fit(batch, self.updates, self.settings)
        self.stats[:2] = torch.stack([loss.detach(), self.expected(outputs.detach()).mean()])
        return losses
