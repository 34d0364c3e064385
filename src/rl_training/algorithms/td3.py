"""TD3 (Fujimoto, van Hoof and Meger, 2018). Actions and noise are in units of [-1, 1]."""

from typing import ClassVar

import torch
from torch import Tensor

from rl_training.algorithms import actor_critic
from rl_training.algorithms.batch import Batch
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.fields import NonNegative, PositiveCount
from rl_training.config.groups import ActionNoise
from rl_training.networks.actor_critic import Actor
from rl_training.spaces.layout import ObsLayout


class DelayAndSmoothing(ActionNoise):
    """TD3's delayed policy updates and target policy smoothing."""

    policy_delay: PositiveCount = 2
    """The actor and the target networks are updated once in this many critic updates."""
    target_noise_std: NonNegative = 0.2
    """The standard deviation of the noise added to the target action (policy smoothing)."""
    target_noise_clip: NonNegative = 0.5
    """The noise on the target action is clipped to this size."""


class TD3Settings(actor_critic.ActorCriticSettings, DelayAndSmoothing):
    """Settings of `td3`. The noise, the delay and `tau` (0.005) default to the paper's."""

    title = "TD3"


def td3_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's squared TD error against the lower target critic (Fujimoto et al., 2018).

    It is summed over the critics. Shapes: (critics, B), (B,), (B,) and (critics, B) to (B,).
    """
    return ((q - (rewards + discounts * next_q.amin(0))) ** 2).sum(0)


def smoothed(actions: Tensor, noise: Tensor, settings: DelayAndSmoothing) -> Tensor:
    """The target's actions with clipped noise."""
    std, limit = settings.target_noise_std, settings.target_noise_clip
    return (actions + (noise * std).clamp(-limit, limit)).clamp(-1, 1) if std else actions


class TD3Learner(actor_critic.ActorCriticLearner[TD3Settings]):
    """Two critics learn in each update. The actor and the targets follow every `policy_delay`."""

    default_loss = td3_loss
    huber_losses: ClassVar = {td3_loss: actor_critic.huber_critic_loss}

    def build(self, obs: ObsLayout, action_size: int) -> None:
        self.build_actor_and_critics(Actor, obs, action_size)
        self.noise_size = action_size if self.settings.target_noise_std else 0

    def actor_loss(self, batch: Batch, actions: Tensor, q: Tensor) -> Tensor:
        """From the actor's actions, and the first critic's values of them."""
        return -q.mean()

    def learn(self, batch: Batch) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            next_actions = smoothed(self.actor.target(batch.next_obs), batch.noise, settings)
            next_q = self.target_q(batch.next_obs, next_actions)
        losses = self.fit_critics(batch, batch.rewards, next_q)  # a step on `td3_loss`

        if self.updates % settings.policy_delay == 0:
            actions = self.actor.online(batch.obs)
            q = self.expected(self.online_q(batch.obs, actions, first_only=True))
            actor_loss = self.actor_loss(batch, actions, q)
            self.actor.descend(actor_loss, self.updates // settings.policy_delay)
            self.actor.move_target(settings.tau)
            self.critics.move_target(settings.tau)
            self.stats[2] = actor_loss.detach()
        return losses


SPECS = [AlgorithmSpec("td3", TD3Settings, TD3Learner, "Twin delayed DDPG")]
