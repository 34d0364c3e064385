"""What DQN and its descendants share: one Q-network, run on transitions or on sequences."""

import torch
from torch import Tensor

from rl_training.algorithms.batch import Batch
from rl_training.algorithms.learner import AnySettings, Learner, Outputs
from rl_training.networks.encoders import Inputs
from rl_training.networks.q import QNetwork


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Each sample's entry for its action: (B, A, ...) and (B,) to (B, ...)."""
    return outputs[torch.arange(len(outputs), device=outputs.device), actions]


class NetworkOnBatch:
    """A network's outputs (B, A, ...) on one batch. A recurrent network is unrolled only once."""

    def __init__(self, network: QNetwork, batch: Batch, *head_inputs: Tensor | None) -> None:
        self._network, self._batch, self._head_inputs = network, batch, head_inputs
        if batch.sequences is not None:
            self._unrolled = batch.sequences.unrolled(network.features)

    def features(self, at_next: bool = False) -> Tensor:
        """What the network's head sees, at `obs` or at `next_obs`."""
        batch, sequences = self._batch, self._batch.sequences
        if sequences is None:
            return self._network.encoder(batch.next_obs if at_next else batch.obs)
        return self._unrolled[sequences.next_positions if at_next else sequences.positions]

    def outputs(self, at_next: bool = False) -> Tensor:
        batch = self._batch
        if batch.sequences is None:
            return self._network(batch.next_obs if at_next else batch.obs, *self._head_inputs)
        return self._network.values(self.features(at_next), *self._head_inputs)


class ValueLearner(Learner[AnySettings]):
    stat_names = ("loss", "q_mean")

    def build_q(self, network: QNetwork) -> None:
        self.q = self.trainable("q", network)
        self.layer_noise_size = network.head.noise_size
        self.memory_size = 0 if network.core is None else network.core.memory_size

    def expected(self, outputs: Tensor) -> Tensor:
        """The network's outputs as expected returns."""
        return outputs

    def raw_outputs(self, obs: Inputs, noise: Tensor | None, memory: Tensor | None) -> Outputs:
        features, memory = self.q.online.features(obs, memory)
        return self.q.online.values(features, noise), memory

    def outputs(self, obs: Inputs, noise: Tensor | None, memory: Tensor | None) -> Outputs:
        outputs, memory = self.raw_outputs(obs, noise, memory)
        return self.expected(outputs), memory

    def networks_on(self, batch: Batch, *head_inputs: Tensor) -> list[NetworkOnBatch]:
        """The online and the target network. `head_inputs` is empty, or has a tensor for each."""
        online = NetworkOnBatch(self.q.online, batch, batch.layer_noise[0], *head_inputs[:1])
        with torch.no_grad():
            target = NetworkOnBatch(self.q.target, batch, batch.layer_noise[1], *head_inputs[1:])
        return [online, target]

    def minimize(
        self, losses: Tensor, penalties: Tensor | None, batch: Batch, taken: Tensor
    ) -> None:
        """One Adam step on the weighted mean loss. `taken` are the taken actions' outputs."""
        loss = (batch.weights * (losses if penalties is None else losses + penalties)).mean()
        self.q.descend(loss, self.updates)
        self.stats.copy_(torch.stack([loss.detach(), self.expected(taken.detach()).mean()]))
