"""IQL (Kostrikov, Nair and Levine, 2022), which never asks for the value of an unlogged action."""

import math
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from rl_training.algorithms import actor_critic
from rl_training.algorithms.batch import Batch
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.fields import FlagOrAuto, IsReal, NonNegative, Positive
from rl_training.config.groups import ActionNoise
from rl_training.config.settings import SHAPING
from rl_training.networks.actor_critic import Actor, StateValue
from rl_training.spaces.layout import ObsLayout

_LARGEST_WEIGHT = 100


class IQLSettings(actor_critic.ActorCriticSettings, ActionNoise):
    """Settings of `iql`. The defaults are the paper's for locomotion."""

    title, for_logs = "IQL", True

    learning_rate: Positive = 3e-4
    normalize_obs: Annotated[FlagOrAuto, SHAPING] = True
    expectile: Annotated[float, Field(gt=0, lt=1), IsReal] = 0.7
    """The expectile of the logged actions' Q-values that V learns. 0.5 is their mean."""
    beta: NonNegative = 3.0
    """The inverse temperature: an action's weight is exp(beta * advantage), at most 100."""

    def _check(self) -> None:
        super()._check()
        if self.critic == "categorical":
            raise self.error("critic", "must be scalar, because IQL's target is one number.")


def iql_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's squared TD error against V (Kostrikov et al., 2022), summed over the critics.

    `next_q` is V(s'). Shapes: (critics, B), (B,), (B,) and (1, B) to (B,).
    """
    return ((q - (rewards + discounts * next_q.amin(0))) ** 2).sum(0)


class IQLLearner(actor_critic.ActorCriticLearner[IQLSettings]):
    """Each update moves V, the critics and their targets, and then a deterministic actor."""

    stat_names = (*actor_critic.ActorCriticLearner.stat_names, "value_loss")
    default_loss = iql_loss
    huber_losses: ClassVar = {iql_loss: actor_critic.huber_critic_loss}

    def build(self, obs: ObsLayout, action_size: int) -> None:
        obs = self.build_actor_and_critics(Actor, obs, action_size)
        network = StateValue(self.settings, obs)
        self.value = self.trainable("value", network, self.settings.critic_lr)

    def learn(self, batch: Batch) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            q = self.target_q(batch.obs, batch.actions).amin(0)
            next_values = self.value.online(batch.next_obs)
        advantages = q - self.value.online(batch.obs)
        sides = torch.where(advantages < 0, 1 - settings.expectile, settings.expectile)
        value_loss = (batch.weights * sides * advantages.square()).mean()  # expectile regression
        self.value.descend(value_loss, self.updates)

        losses = self.fit_critics(batch, batch.rewards, next_values[None])  # a step on `iql_loss`
        self.critics.move_target(settings.tau)

        weights = (settings.beta * advantages.detach()).clamp(max=math.log(_LARGEST_WEIGHT)).exp()
        errors = (self.actor.online(batch.obs) - batch.actions).square().sum(1)
        actor_loss = (batch.weights * weights * errors).mean()  # advantage-weighted regression
        self.actor.descend(actor_loss, self.updates)
        self.stats[2:] = torch.stack([actor_loss, value_loss]).detach()
        return losses


SPECS = [AlgorithmSpec("iql", IQLSettings, IQLLearner, "Implicit Q-learning, for logs")]
