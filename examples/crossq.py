"""CrossQ (Bhatt et al., 2024), for feature vectors.

It is SAC with batch norm and no target networks. The critics see (obs, action) and (next_obs,
next_action) in one batch, so that both are normalised by the same statistics.

It departs from the paper in three ways: plain batch norm stands for batch renormalisation, Adam's
first beta is 0.9 and not 0.5, and the critics are 2048 wide only if `critic_hidden_sizes` says so.
Run this file, or in this folder:

    rl-training train crossq Pendulum-v1 --import crossq
"""

import argparse
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from rl_training import ManagedAlgorithm
from rl_training.algorithms import ActorAndCritics, Batch, Entropy, Learner, sac_loss
from rl_training.experiment.registry import AlgorithmSpec, register_algorithm


class CrossQSettings(ActorAndCritics, Entropy):
    policy_delay: PositiveInt = 3


def mlp(size: int, hidden_sizes: tuple[int, ...], outputs: int) -> nn.Module:
    """With batch norm before each linear layer. Torch's momentum of 0.01 is the paper's 0.99."""
    layers = [nn.BatchNorm1d(size, momentum=0.01)]
    for width in hidden_sizes:
        layers += [nn.Linear(size, width), nn.ReLU(), nn.BatchNorm1d(width, momentum=0.01)]
        size = width
    return nn.Sequential(*layers, nn.Linear(size, outputs))


class Critics(nn.ModuleList):
    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:  # (critics, B)
        inputs = torch.cat([obs, actions], dim=1)
        return torch.stack([critic(inputs)[:, 0] for critic in self])


class CrossQLearner(Learner[CrossQSettings]):
    """A network is in training mode only for the pass that it learns from."""

    stat_names = ("critic_loss", "actor_loss", "entropy", "temperature")
    default_loss = sac_loss

    def build(self, obs: Any, action_size: int) -> None:
        settings, self.action_size = self.settings, action_size
        actor = mlp(obs.features, settings.hidden_sizes, 2 * action_size)
        self.actor = self.trainable("actor", actor.eval(), settings.actor_lr)
        hidden = settings.critic_sizes()
        critics = Critics(mlp(obs.features + action_size, hidden, 1) for _ in range(2))
        self.critics = self.trainable("critics", critics.eval(), settings.critic_lr)
        logarithm = nn.ParameterDict({"log": torch.tensor([settings.initial_temperature]).log()})
        self.temperature = self.trainable("temperature", logarithm, settings.actor_lr, decay=False)
        given = settings.target_entropy
        self.target_entropy = -action_size if given is None else given

    def gaussian(self, obs: Tensor) -> Normal:
        mean, log_std = self.actor.online(obs).chunk(2, dim=1)
        # Validation reads values back, so it would wait for the device.
        return Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        tanh = TanhTransform(cache_size=1)  # so that log_prob need not invert a saturated tanh
        policy = TransformedDistribution(self.gaussian(obs), tanh, validate_args=False)
        actions = policy.rsample()
        return actions, policy.log_prob(actions).sum(1)

    def acting_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return rng.standard_normal((rows, self.action_size), np.float32)

    def outputs(self, obs: Tensor, noise: Tensor | None, memory: None) -> tuple[Tensor, None]:
        normal = self.gaussian(obs)
        return (normal.loc if noise is None else normal.loc + normal.scale * noise).tanh(), None

    def learn(self, batch: Batch) -> Tensor:
        actor, critics, delay = self.actor.online, self.critics.online, self.settings.policy_delay
        log_temperature = self.temperature.online["log"][0]
        with torch.no_grad():
            temperature = log_temperature.exp()
            next_actions, next_log_probs = self.sample(batch.next_obs)
        critics.train()
        both = critics(
            torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.actions, next_actions])
        )
        critics.eval()
        q, next_q = both.chunk(2, dim=1)
        next_value = next_q.detach() - temperature * next_log_probs
        losses = self.loss_fn(q, batch.rewards, batch.discounts, next_value)
        critic_loss = (batch.weights * losses).mean()
        self.critics.descend(critic_loss, self.updates)
        self.stats[0] = critic_loss.detach()

        if self.updates % delay == 0:
            step = self.updates // delay
            actor.train()
            actions, log_probs = self.sample(batch.obs)
            actor.eval()
            actor_loss = (temperature * log_probs - critics(batch.obs, actions).amin(0)).mean()
            self.actor.descend(actor_loss, step)
            entropy = -log_probs.mean().detach()
            if self.settings.learn_temperature:
                self.temperature.descend(log_temperature * (entropy - self.target_entropy), step)
            self.stats[1:] = torch.stack([actor_loss.detach(), entropy, temperature])
        return losses


register_algorithm(AlgorithmSpec("crossq", CrossQSettings, CrossQLearner, "CrossQ"))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train CrossQ on Pendulum.")
    parser.add_argument("--total-timesteps", type=int, default=10_000)
    settings = {"hidden_sizes": [64, 64], "batch_size": 64, "gamma": 0.98}
    options = vars(parser.parse_args()) | {"algo_kwargs": settings}
    print(ManagedAlgorithm(algo="crossq", env_id="Pendulum-v1", **options).learn().metrics)
