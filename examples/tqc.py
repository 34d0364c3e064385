"""Truncated quantile critics (Kuznetsov et al., 2020), for feature vectors.

It is SAC with an ensemble of quantile critics. Their quantiles are pooled, and the target leaves
out the highest. The sizes and the rate are SAC's defaults here; the paper's critics are
512x512x512, and its rate is 3e-4. Run this file, or in this folder:

    rl-training train tqc Pendulum-v1 --import tqc
"""

import argparse
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from rl_training import ManagedAlgorithm
from rl_training.algorithms import ActorAndCritics, Batch, Entropy, Learner, SoftTargets
from rl_training.experiment.registry import AlgorithmSpec, register_algorithm


class TQCSettings(ActorAndCritics, Entropy, SoftTargets):
    ensemble_size: PositiveInt = 5  # the paper's N
    n_quantiles: PositiveInt = 25  # M, for each critic
    dropped_quantiles: NonNegativeInt = 2  # d, for each critic


def quantile_loss(quantiles: Tensor, rewards: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """The quantile Huber loss. Shapes: (B, N, M), (B,), (B,) and (B, kept atoms) to (B,)."""
    targets = rewards[:, None] + discounts[:, None] * atoms
    errors = targets[:, None, None, :] - quantiles[..., None]
    huber = torch.where(errors.abs() <= 1, 0.5 * errors**2, errors.abs() - 0.5)
    count = quantiles.shape[2]
    fractions = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    return ((fractions - (errors < 0).float()).abs() * huber).mean((1, 2, 3))


def mlp(size: int, hidden_sizes: tuple[int, ...], outputs: int) -> nn.Module:
    layers = []
    for width in hidden_sizes:
        layers, size = [*layers, nn.Linear(size, width), nn.ReLU()], width
    return nn.Sequential(*layers, nn.Linear(size, outputs))


class Critics(nn.ModuleList):
    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:  # (B, N, M)
        inputs = torch.cat([obs, actions], dim=1)
        return torch.stack([critic(inputs) for critic in self], dim=1)


class TQCLearner(Learner[TQCSettings]):
    stat_names = ("critic_loss", "actor_loss", "entropy", "temperature")
    default_loss = quantile_loss

    def build(self, obs: Any, action_size: int) -> None:
        settings, self.action_size = self.settings, action_size
        self.kept = settings.ensemble_size * (settings.n_quantiles - settings.dropped_quantiles)
        if self.kept <= 0:
            raise settings.error("dropped_quantiles", "must be below n_quantiles.")
        actor = mlp(obs.features, settings.hidden_sizes, 2 * action_size)
        self.actor = self.trainable("actor", actor, settings.actor_lr)
        hidden = settings.critic_sizes()
        critics = Critics(
            mlp(obs.features + action_size, hidden, settings.n_quantiles)
            for _ in range(settings.ensemble_size)
        )
        self.critics = self.trainable("critics", critics, settings.critic_lr)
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
        step, log_temperature = self.updates, self.temperature.online["log"][0]
        with torch.no_grad():
            temperature = log_temperature.exp()
            next_actions, next_log_probs = self.sample(batch.next_obs)
            pooled = self.critics.target(batch.next_obs, next_actions).flatten(1)
            atoms = pooled.sort(1).values[:, : self.kept] - temperature * next_log_probs[:, None]
        quantiles = self.critics.online(batch.obs, batch.actions)
        losses = self.loss_fn(quantiles, batch.rewards, batch.discounts, atoms)
        critic_loss = (batch.weights * losses).mean()
        self.critics.descend(critic_loss, step)
        self.critics.move_target(self.settings.tau)

        actions, log_probs = self.sample(batch.obs)
        q = self.critics.online(batch.obs, actions).mean((1, 2))  # none are dropped here
        actor_loss, entropy = (temperature * log_probs - q).mean(), -log_probs.mean().detach()
        self.actor.descend(actor_loss, step)
        if self.settings.learn_temperature:
            self.temperature.descend(log_temperature * (entropy - self.target_entropy), step)
        self.stats[:] = torch.stack([critic_loss, actor_loss, entropy, temperature]).detach()
        return losses


register_algorithm(AlgorithmSpec("tqc", TQCSettings, TQCLearner, "Truncated quantile critics"))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train TQC on Pendulum.")
    parser.add_argument("--total-timesteps", type=int, default=10_000)
    settings = {"hidden_sizes": [64, 64], "batch_size": 64, "gamma": 0.98}
    options = vars(parser.parse_args()) | {"algo_kwargs": settings}
    print(ManagedAlgorithm(algo="tqc", env_id="Pendulum-v1", **options).learn().metrics)
