"""What DQN, C51 and QR-DQN share: one action-value network, on transitions or on sequences."""

from abc import abstractmethod
from typing import TypeVar

import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch, Learner
from rl_training.config.discrete import DQNSettings
from rl_training.envs.layout import ObsLayout
from rl_training.networks.encoders import Inputs
from rl_training.networks.q import QNetwork

ValueSettings = TypeVar("ValueSettings", bound=DQNSettings)


def _pick(outputs: Tensor, actions: Tensor) -> Tensor:
    """Each sample's entry for its action: (B, A, ...) and (B,) to (B, ...)."""
    return outputs[torch.arange(len(outputs), device=outputs.device), actions]


class ValueLearner(Learner[ValueSettings]):
    stat_names = ("loss", "q_mean")

    def build_q(self, obs: ObsLayout, actions: int, atoms: int = 0) -> None:
        network = QNetwork(self.settings, obs, actions, atoms)
        self._atoms = atoms
        self.q = self.trainable("q", network)
        self.layer_noise_size = network.head.noise_size
        self.memory_size = 0 if network.core is None else network.core.memory_size

    @abstractmethod
    def expected(self, outputs: Tensor) -> Tensor:
        """The network's outputs as expected returns."""

    def raw_outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        features, memory = self.q.online.features(obs, memory)
        return self.q.online.values(features, noise), memory

    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        outputs, memory = self.raw_outputs(obs, noise, memory)
        return self.expected(outputs), memory

    def taken_and_best_next(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The network's output for the action taken, and the target's for the best next action.

        With `double`, the network chooses that action (van Hasselt et al., 2016). It is always
        one that the next state's mask allows.
        """
        online, target, double = self.q.online, self.q.target, self.settings.double
        noise, target_noise = batch.layer_noise
        if batch.sequences is None:
            outputs = online(batch.obs, noise)
            with torch.no_grad():
                next_outputs = target(batch.next_obs, target_noise)
                ranking = online(batch.next_obs, noise) if double else next_outputs
        else:
            unrolled, following = batch.sequences.unrolled, batch.sequences.next_positions
            features = unrolled(online.features)
            outputs = online.values(features[batch.sequences.positions], noise)
            with torch.no_grad():
                next_outputs = target.values(unrolled(target.features)[following], target_noise)
                ranking = online.values(features[following], noise) if double else next_outputs
        values = self.expected(ranking)
        if batch.next_allowed is not None:
            values = values.masked_fill(~batch.next_allowed, -torch.inf)
        return _pick(outputs, batch.actions), _pick(next_outputs, values.argmax(1))

    def descend(self, losses: Tensor, batch: Batch, taken: Tensor) -> Tensor:
        loss = (batch.weights * losses).mean()
        self.q.descend(loss, self.updates)
        self.stats.copy_(torch.stack([loss.detach(), self.expected(taken.detach()).mean()]))
        return losses
