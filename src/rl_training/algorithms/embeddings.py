"""Inputs for the critics that are learned by predicting the next state (Fujimoto et al., 2023)."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.trainable import Trainable, gradients
from rl_training.config.continuous import ActorCriticSettings
from rl_training.config.settings import Settings
from rl_training.networks.encoders import Inputs

_SLACK = 1 + 1e-6  # for a discount's rounding to float32


def whole_windows(batch: Batch, settings: Settings) -> Tensor:
    """Which samples' `next_obs` an embedding can be asked to predict.

    `Agent.end` is given no state to follow it, and a window that a time limit has cut leads to a
    nearer state, so one pair would have several targets.
    """
    return (batch.discounts > 0) & (batch.discounts < settings.gamma**settings.n_step * _SLACK)


class Embeddings(NamedTuple):
    state: Trainable
    pair: Trainable

    def of(self, obs: Inputs, actions: Tensor) -> tuple[Tensor, Tensor]:
        """They come from the targets, which change slowly enough for a critic to follow."""
        states = self.state.target(obs)
        return states, self.pair.target(states, actions)

    def fit(self, batch: Batch, step: int, settings: ActorCriticSettings) -> None:
        """One step of the pair's embedding towards the next state's."""
        whole = whole_windows(batch, settings)
        with torch.no_grad():
            following = self.state.online(batch.next_obs)
        errors = self.pair.online(self.state.online(batch.obs), batch.actions) - following
        loss = (batch.weights * whole * errors.square().mean(-1)).mean()
        for part, grads in zip(self, gradients(loss, *self), strict=True):
            part.step(grads, step)
            part.move_target(settings.tau)
