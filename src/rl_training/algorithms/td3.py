"""TD3 (Fujimoto, van Hoof and Meger, 2018). Actions and noise are in units of [-1, 1].

DDPG (Lillicrap et al., 2016) is the same learner with one critic, no delay and no target noise.
"""

import torch
from torch import Tensor

from rl_training.algorithms.actor_critic import ActorCriticLearner, critic_loss
from rl_training.algorithms.learner import Batch
from rl_training.config.continuous import DDPGSettings, TD3Settings, TD7Settings
from rl_training.networks.actor_critic import Actor
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout

__all__ = ["TD3Learner"]

td3_loss = ddpg_loss = critic_loss


def smoothed(
    actions: Tensor, noise: Tensor, settings: TD3Settings | DDPGSettings | TD7Settings
) -> Tensor:
    """The target's actions with clipped noise."""
    std, limit = settings.target_noise_std, settings.target_noise_clip
    return (actions + (noise * std).clamp(-limit, limit)).clamp(-1, 1) if std else actions


class TD3Learner(ActorCriticLearner[TD3Settings | DDPGSettings]):
    def build(self, obs: ObsLayout, action_size: int) -> None:
        obs = self.build_history(obs)
        self.build_with(Actor(self.settings, obs, action_size), obs, action_size)
        self.noise_size = action_size if self.settings.target_noise_std else 0

    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        obs, memory = self.recalled(obs, memory)
        return self.actor.online(obs), memory

    def actor_loss(self, batch: Batch, actions: Tensor, values: Tensor) -> Tensor:
        """From the actor's actions, and the first critic's values of them."""
        return -values.mean()

    def learn(self, batch: Batch) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            next_actions = smoothed(self.actor.target(batch.next_obs), batch.noise, settings)
        losses = self.fit_critics(batch, batch.rewards, next_actions)

        if self.updates % settings.policy_delay == 0:
            actions = self.actor.online(batch.obs)
            values = self.critics.online(*self.critic_inputs(batch.obs, actions), first_only=True)
            actor_loss = self.actor_loss(batch, actions, self.expected(values))
            self.actor.descend(actor_loss, self.updates // settings.policy_delay)
            self.actor.move_target(settings.tau)
            self.critics.move_target(settings.tau)
            self.stats[2] = actor_loss.detach()
        return losses


DDPGLearner = TD3Learner
