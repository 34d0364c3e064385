"""SAC with a learned temperature (Haarnoja et al., 2018). Actions are in units of [-1, 1]."""

import math
from typing import Annotated, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_training.algorithms import actor_critic
from rl_training.algorithms.batch import Batch
from rl_training.algorithms.learner import Outputs
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.fields import Fraction, Positive, PositiveCount, Real
from rl_training.config.groups import ContinuousActions
from rl_training.config.settings import SHAPING
from rl_training.networks.actor_critic import GaussianActor
from rl_training.networks.encoders import Inputs
from rl_training.spaces.layout import ObsLayout


class Entropy(ContinuousActions):
    """A stochastic policy over continuous actions, and the temperature of its entropy bonus."""

    initial_temperature: Positive = 1.0
    """The initial temperature, which is the weight of the entropy term."""
    learn_temperature: bool = True
    """Adjusts the temperature so that the policy's entropy reaches `target_entropy`."""
    target_entropy: Real | None = None
    """The entropy to aim for. By default, minus the number of action dimensions."""

    def _unused(self) -> dict[str, str]:
        fixed = {} if self.learn_temperature else {"target_entropy": "learn_temperature is false"}
        return super()._unused() | fixed


class SACSettings(actor_critic.ActorCriticSettings, Entropy):
    """Settings of `sac`."""

    title = "SAC"

    policy_delay: PositiveCount = 1
    """The actor, temperature and targets are updated once in this many critic updates."""
    pessimism: Fraction = 1.0
    """How the two critics are combined: 1 takes their minimum, and 0 their mean."""
    max_std: Annotated[Positive | None, SHAPING] = None
    """A soft upper bound on the policy's standard deviation, before its tanh."""


def sac_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """Each sample's soft Bellman error (Haarnoja et al., 2018), summed over the critics.

    `rewards` include the entropy term. Shapes: (critics, B), (B,), (B,) and (critics, B) to (B,).
    """
    return ((q - (rewards + discounts * next_q.amin(0))) ** 2).sum(0)


def sample(policy: tuple[Tensor, Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions (B, A) from standard normal `noise`, and their log densities (B,)."""
    mean, log_std = policy
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # of tanh, at `raw`
    log_probs = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi) - log_slope
    return raw.tanh(), log_probs.sum(1)


class SACLearner(actor_critic.ActorCriticLearner[SACSettings]):
    """Each update moves the critics, the actor, the temperature and the target critics in turn."""

    stat_names = (*actor_critic.ActorCriticLearner.stat_names, "entropy", "temperature")
    default_loss = sac_loss
    huber_losses: ClassVar = {sac_loss: actor_critic.huber_critic_loss}

    def build(self, obs: ObsLayout, action_size: int) -> None:
        settings = self.settings
        self.build_actor_and_critics(GaussianActor, obs, action_size)
        logarithm = nn.ParameterDict({"log": torch.tensor([settings.initial_temperature]).log()})
        self.temperature = self.trainable("temperature", logarithm, settings.actor_lr, decay=False)
        given = settings.target_entropy
        self.target_entropy = float(-action_size if given is None else given)
        self._action_size, self.noise_size = action_size, 2 * action_size

    def acting_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return rng.standard_normal((rows, self._action_size), np.float32)

    def _gaussian(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation."""
        mean, log_std = self.actor.online(obs)
        if (most := self.settings.max_std) is not None:
            log_std = math.log(most) - nn.functional.softplus(-log_std)
        return mean, log_std

    def outputs(self, obs: Inputs, noise: Tensor | None, memory: Tensor | None) -> Outputs:
        obs, memory = self.encode_history(obs, memory)
        policy = self._gaussian(obs)
        return policy[0].tanh() if noise is None else sample(policy, noise)[0], memory

    def learn(self, batch: Batch) -> Tensor:
        settings, log_temperature = self.settings, self.temperature.online["log"][0]
        next_noise, noise = batch.noise.chunk(2, dim=1)
        with torch.no_grad():
            temperature = log_temperature.exp()
            next_actions, next_log_probs = sample(self._gaussian(batch.next_obs), next_noise)
            soft_rewards = batch.rewards - batch.discounts * temperature * next_log_probs
            next_q = self.target_q(batch.next_obs, next_actions)
        losses = self.fit_critics(batch, soft_rewards, next_q, settings.pessimism)  # on `sac_loss`

        if self.updates % settings.policy_delay == 0:
            step = self.updates // settings.policy_delay
            actions, log_probs = sample(self._gaussian(batch.obs), noise)
            q = self.expected(self.online_q(batch.obs, actions))
            q = actor_critic.toward_mean(q, settings.pessimism).min(0).values
            actor_loss, entropy = (temperature * log_probs - q).mean(), -log_probs.detach().mean()
            self.actor.descend(actor_loss, step)
            if settings.learn_temperature:
                self.temperature.descend(log_temperature * (entropy - self.target_entropy), step)
            self.critics.move_target(settings.tau)
            self.stats[2:] = torch.stack([actor_loss.detach(), entropy, temperature])
        return losses


SPECS = [AlgorithmSpec("sac", SACSettings, SACLearner, "Soft actor-critic")]
