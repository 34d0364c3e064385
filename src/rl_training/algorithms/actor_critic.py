"""What TD3, DDPG, SAC and IQL share: an actor, and critics that are scalar or categorical."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.c51 import c51_loss
from rl_training.algorithms.dqn import huber_loss
from rl_training.algorithms.embeddings import PairEmbedding, StateEmbedding, next_embedding_errors
from rl_training.algorithms.learner import Outputs
from rl_training.algorithms.support import CategoricalLearner
from rl_training.algorithms.trainable import Trainable, descend_together
from rl_training.config.fields import Count, IsName
from rl_training.config.groups import ActorCriticNetworks, SoftTargets, TDLoss
from rl_training.config.settings import SHAPING, Atoms, Memory
from rl_training.networks.actor_critic import Critics
from rl_training.networks.encoders import Inputs
from rl_training.networks.recurrent import History
from rl_training.spaces.layout import ObsLayout

AnySettings = TypeVar("AnySettings", bound="ActorCriticSettings")


class ActorCriticSettings(ActorCriticNetworks, Atoms, Memory, SoftTargets, TDLoss):
    """The groups that TD3, DDPG, SAC and IQL read."""

    embedding_size: Annotated[Count, SHAPING] = 0
    """The width of the learned embeddings that the critics see. 0 turns them off."""
    critic: Annotated[Literal["scalar", "categorical"], IsName, SHAPING] = "scalar"
    """`scalar`, or `categorical` for critics that learn a return distribution."""

    def _unused(self) -> dict[str, str]:
        if self.critic == "categorical":
            return super()._unused() | {"loss": "a categorical critic's is a cross-entropy"}
        return super()._unused() | dict.fromkeys(("n_atom", "v_min", "v_max"), "critic is scalar")

    def _check(self) -> None:
        super()._check()
        if self.recurrent and self.embedding_size:
            raise self.error("embedding_size", "cannot be used with recurrent. Set it to 0.")

    def scheduled_for(self: AnySettings, total_timesteps: int | None) -> AnySettings:
        settings = super().scheduled_for(total_timesteps)
        if self.recurrent and "batch_size" not in self.model_fields_set:
            return settings.replace(batch_size=max(1, self.batch_size // self.sequence_length))
        return settings


def toward_mean(estimates: Tensor, pessimism: float) -> Tensor:
    """The critics' values or probabilities, with this share of their distances from their mean.

    Their minimum is then the mean at 0, and the lowest critic at 1 (Moskovitz et al., 2021).
    """
    if pessimism == 1:
        return estimates
    mean = estimates.mean(0, keepdim=True)
    return mean + pessimism * (estimates - mean) if pessimism else mean.expand_as(estimates)


def huber_critic_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    return huber_loss(q, rewards, discounts, next_q.amin(0)).sum(0)


def categorical_critic_loss(
    logits: Tensor, rewards: Tensor, discounts: Tensor, next_probs: Tensor, support: Tensor
) -> Tensor:
    """C51's loss against the target critic with the lowest mean, summed over the critics.

    Shapes: (critics, B, N), (B,), (B,), (critics, B, N) and (N,) to (B,).
    """
    lowest = next_probs.take_along_dim((next_probs @ support).argmin(0)[None, :, None], dim=0)[0]
    losses = [c51_loss(one, rewards, discounts, lowest, support) for one in logits]
    return torch.stack(losses).sum(0)


class ActorCriticLearner(CategoricalLearner[AnySettings]):
    stat_names: ClassVar[tuple[str, ...]] = ("critic_loss", "q_mean", "actor_loss")
    embeddings: tuple[Trainable, Trainable] | None = None  # of the state, and of the pair
    history: Trainable | None = None  # it learns from the critics' loss, and the actor shares it

    def own_loss(self) -> Callable[..., Tensor]:
        is_categorical = self.settings.critic == "categorical"
        return categorical_critic_loss if is_categorical else super().own_loss()

    def build_actor_and_critics(
        self, actor: type[nn.Module], obs: ObsLayout, action_size: int
    ) -> ObsLayout:
        """It returns the layout of what they see, which is a recurrent layer's output if any."""
        settings, rate, size = self.settings, self.settings.critic_lr, self.settings.embedding_size
        if settings.recurrent:
            history = History(settings.recurrent, settings, obs)
            self.history = self.trainable("history", history, rate)
            self.memory_size, obs = history.core.memory_size, ObsLayout(history.size)
        self.actor = self.trainable("actor", actor(settings, obs, action_size), settings.actor_lr)
        atoms = settings.n_atom if settings.critic == "categorical" else 0
        critics = Critics(settings, obs, action_size, 2 * size, atoms)
        self.critics = self.trainable("critics", critics, rate)
        if atoms:
            self.use_atoms(settings)
        if size:
            self.embeddings = (
                self.trainable("state_embedding", StateEmbedding(settings, obs, size), rate),
                self.trainable("pair_embedding", PairEmbedding(settings, action_size, size), rate),
            )
        return obs

    def encode_history(self, obs: Inputs, memory: Tensor | None) -> tuple[Inputs, Tensor | None]:
        """What the actor and the critics see, and the memory afterwards."""
        return (obs, None) if self.history is None else self.history.online(obs, memory)

    def outputs(self, obs: Inputs, noise: Tensor | None, memory: Tensor | None) -> Outputs:
        obs, memory = self.encode_history(obs, memory)
        return self.actor.online(obs), memory

    def prepared(self, batch: Batch, return_range: Tensor | None) -> Batch:
        if self.history is not None and (sequences := batch.sequences) is not None:
            seen = sequences.unrolled(self.history.online)
            next_obs = seen.detach()[sequences.next_positions]
            batch = batch._replace(obs=seen[sequences.positions], next_obs=next_obs)
        return super().prepared(batch, return_range)

    def _embedded(self, obs: Inputs, actions: Tensor) -> tuple[Tensor, ...]:
        """They come from the targets, which change slowly enough for a critic to follow."""
        if self.embeddings is None:
            return ()
        states = self.embeddings[0].target(obs)
        return states, self.embeddings[1].target(states, actions)

    def online_q(self, obs: Inputs, actions: Tensor, first_only: bool = False) -> Tensor:
        """The critics' values (critics, B), or their logits (critics, B, N) if categorical."""
        embedded = self._embedded(obs, actions)
        return self.critics.online(obs, actions, *embedded, first_only=first_only)

    def target_q(self, obs: Inputs, actions: Tensor) -> Tensor:
        """The same from the target critics."""
        return self.critics.target(obs, actions, *self._embedded(obs, actions))

    def expected(self, outputs: Tensor) -> Tensor:
        """The critics' outputs as expected returns."""
        return outputs if self.support is None else outputs.softmax(-1) @ self.support

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """That of the greedy action, averaged over the critics."""
        assert self.support is not None
        actions = self.outputs(obs, None, memory)[0]
        logits = self.online_q(self.encode_history(obs, memory)[0], actions)
        return self.support, logits.softmax(-1).mean(0)

    def fit_critics(
        self, batch: Batch, rewards: Tensor, next_q: Tensor, pessimism: float = 1.0
    ) -> Tensor:
        """One Adam step on the losses `loss_fn(Q(obs, actions), rewards, discounts, next_q)`."""
        next_q = toward_mean(next_q if self.support is None else next_q.softmax(-1), pessimism)
        target = (next_q,) if self.support is None else (next_q, self.support)
        q = self.online_q(batch.obs, batch.actions)
        losses = self.loss_fn(q, rewards, batch.discounts, *target)
        loss = (batch.weights * losses).mean()
        descend_together(loss, self.updates, *filter(None, (self.critics, self.history)))
        if self.embeddings:
            state, pair = self.embeddings
            errors = next_embedding_errors(state.online, pair.online, batch, self.settings)
            descend_together((batch.weights * errors).mean(), self.updates, state, pair)
            state.move_target(self.settings.tau)
            pair.move_target(self.settings.tau)
        self.stats[:2] = torch.stack([loss.detach(), self.expected(q.detach()).mean()])
        return losses
