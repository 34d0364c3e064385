"""DDPG (Lillicrap et al., 2016). It explores with Gaussian noise, as in the TD3 paper."""

from typing import ClassVar

import torch
from torch import Tensor

from rl_training.algorithms import actor_critic
from rl_training.algorithms.batch import Batch
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.groups import ActionNoise
from rl_training.networks.actor_critic import Actor
from rl_training.spaces.layout import ObsLayout


class DDPGSettings(actor_critic.ActorCriticSettings, ActionNoise):
    """Settings of `ddpg`."""

    title = "DDPG"
    n_critics = 1


def ddpg_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's squared TD error against the target critic (Lillicrap et al., 2016).

    Shapes: (1, B), (B,), (B,) and (1, B) to (B,). The first axis is that of the one critic.
    """
    return ((q - (rewards + discounts * next_q.amin(0))) ** 2).sum(0)


class DDPGLearner(actor_critic.ActorCriticLearner[DDPGSettings]):
    """Each update moves the critic, then the actor, then both targets."""

    default_loss = ddpg_loss
    huber_losses: ClassVar = {ddpg_loss: actor_critic.huber_critic_loss}

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_actor_and_critics(Actor, obs, action_size)

    def learn(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_q = self.target_q(batch.next_obs, self.actor.target(batch.next_obs))
        losses = self.fit_critics(batch, batch.rewards, next_q)  # a step on `ddpg_loss`

        actor_loss = -self.expected(self.online_q(batch.obs, self.actor.online(batch.obs))).mean()
        self.actor.descend(actor_loss, self.updates)
        self.actor.move_target(self.settings.tau)
        self.critics.move_target(self.settings.tau)
        self.stats[2] = actor_loss.detach()
        return losses


SPECS = [AlgorithmSpec("ddpg", DDPGSettings, DDPGLearner, "Deep deterministic policy gradient")]
