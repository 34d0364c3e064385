"""TD3 (Fujimoto, van Hoof and Meger, 2018). Actions and noise are in units of [-1, 1]."""

from collections.abc import Callable

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch, Learner, Outputs
from rl_training.config.settings import TD3Settings
from rl_training.data.agent_replay import Draw
from rl_training.envs.layout import ObsLayout
from rl_training.errors import ConfigError
from rl_training.networks.encoders import Inputs
from rl_training.networks.mlp import Actor, Critics

__all__ = ["TD3Learner", "td3_loss"]


def td3_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's squared TD error against the lower target critic, summed over the critics.

    Shapes: (2, B), (B,), (B,) and (2, B) to (B,).
    """
    return ((q - (rewards + discounts * next_q.amin(0))) ** 2).sum(0)


class TD3Learner(Learner[TD3Settings]):
    stat_names = ("critic_loss", "q_mean", "actor_loss")
    default_loss = td3_loss

    def build(self, obs: ObsLayout, action_size: int) -> None:
        if obs.images:
            raise ConfigError("Image observations are not supported with td3. Use vectors.")
        settings, obs_size, sizes = self.settings, obs.features, self.settings.critic_hidden_sizes
        actor = Actor([obs_size, *settings.hidden_sizes, action_size])
        critics = Critics(
            obs_size + action_size, settings.hidden_sizes if sizes is None else sizes, 2
        )
        self.actor = self.trainable("actor", actor, settings.actor_lr)
        self.critics = self.trainable("critics", critics, settings.critic_lr)
        self.noise_size = action_size

    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, None]:
        return self.actor.online(obs), None

    def learn(self, batch: Batch) -> Tensor:
        settings, limit = self.settings, self.settings.target_noise_clip
        with torch.no_grad():
            noise = (batch.noise * settings.target_noise_std).clamp(-limit, limit)
            next_actions = (self.actor.target(batch.next_obs) + noise).clamp(-1, 1)
            next_q = self.critics.target(batch.next_obs, next_actions)
        q = self.critics.online(batch.obs, batch.actions)
        losses = self.loss_fn(q, batch.rewards, batch.discounts, next_q)
        critic_loss = (batch.weights * losses).mean()
        self.critics.descend(critic_loss, self.updates)
        self.stats[:2] = torch.stack([critic_loss, q.mean()]).detach()

        if self.updates % settings.policy_delay == 0:
            actions = self.actor.online(batch.obs)
            actor_loss = -self.critics.online(batch.obs, actions, first_only=True).mean()
            self.actor.descend(actor_loss, self.updates // settings.policy_delay)
            self.actor.move_target(settings.tau)
            self.critics.move_target(settings.tau)
            self.stats[2] = actor_loss.detach()
        return losses

    def fused_outputs(self) -> Outputs:
        from rl_training.fused.acting import SQUASHED, make_actor

        return make_actor(self.actor.weights(), SQUASHED)

    def fused_update(self, draw: Draw, shards: int) -> Callable[[int], None]:
        from rl_training.fused.td3 import make_update

        actor, critics = self.actor.weights(), self.critics.weights()
        return make_update(self.settings, actor, critics, draw, self.stats.numpy(), shards)
