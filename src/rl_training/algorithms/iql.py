"""IQL (Kostrikov, Nair and Levine, 2022), which never asks for the value of an unlogged action."""

import math

import torch
from torch import Tensor

from rl_training.algorithms.actor_critic import ActorCriticLearner
from rl_training.algorithms.learner import Batch
from rl_training.config.continuous import IQLSettings
from rl_training.networks.actor_critic import Actor, StateValue
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout

__all__ = ["IQLLearner"]

_LARGEST_WEIGHT = 100


class IQLLearner(ActorCriticLearner[IQLSettings]):
    stat_names = (*ActorCriticLearner.stat_names, "value_loss")

    def build(self, obs: ObsLayout, action_size: int) -> None:
        settings, obs = self.settings, self.build_history(obs)
        self.build_with(Actor(settings, obs, action_size), obs, action_size)
        self.value = self.trainable("value", StateValue(settings, obs), settings.critic_lr)

    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        obs, memory = self.recalled(obs, memory)
        return self.actor.online(obs), memory

    def learn(self, batch: Batch) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            q = self.critics.target(*self.critic_inputs(batch.obs, batch.actions)).amin(0)
            next_values = self.value.online(batch.next_obs)
        advantages = q - self.value.online(batch.obs)
        sides = torch.where(advantages < 0, 1 - settings.expectile, settings.expectile)
        value_loss = (batch.weights * sides * advantages.square()).mean()
        self.value.descend(value_loss, self.updates)

        losses = self.fit_critics_to(batch, batch.rewards, next_values[None])
        self.critics.move_target(settings.tau)

        weights = (settings.beta * advantages.detach()).clamp(max=math.log(_LARGEST_WEIGHT)).exp()
        errors = (self.actor.online(batch.obs) - batch.actions).square().sum(1)
        actor_loss = (batch.weights * weights * errors).mean()
        self.actor.descend(actor_loss, self.updates)
        self.stats[2:] = torch.stack([actor_loss, value_loss]).detach()
        return losses
