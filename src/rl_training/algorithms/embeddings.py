"""Inputs for the critics that are learned by predicting the next state (Fujimoto et al., 2023)."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch
from rl_training.algorithms.trainable import Trainable, gradients
from rl_training.networks.encoders import Inputs


class Embeddings(NamedTuple):
    state: Trainable
    pair: Trainable

    def of(self, obs: Inputs, actions: Tensor) -> tuple[Tensor, Tensor]:
        """They come from the targets, which change slowly enough for a critic to follow."""
        states = self.state.target(obs)
        return states, self.pair.target(states, actions)

    def fit(self, batch: Batch, step: int, tau: float) -> None:
        """One step of the pair's embedding towards the next state's.

        Terminal transitions are left out: `Agent.end` is given no state to follow them.
        """
        with torch.no_grad():
            following = self.state.online(batch.next_obs)
        errors = self.pair.online(self.state.online(batch.obs), batch.actions) - following
        loss = (batch.weights * (batch.discounts > 0) * errors.square().mean(-1)).mean()
        for part, grads in zip(self, gradients(loss, *self), strict=True):
            part.step(grads, step)
            part.move_target(tau)
