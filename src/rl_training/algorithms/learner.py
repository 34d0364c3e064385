"""What every algorithm's learner has: networks, and one step of learning from a batch."""

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_training.algorithms.trainable import Trainable
from rl_training.config.settings import Atoms, Settings
from rl_training.data.sampler import fill_layer_noise
from rl_training.envs.layout import ObsLayout
from rl_training.networks.encoders import Inputs
from rl_training.storage.tree import Tree, count, read

AnySettings = TypeVar("AnySettings", bound=Settings)

_SEEDING = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, if there is a seed, and puts them back as they were."""
    if seed is None:
        yield
        return
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        number = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[number])
    with _SEEDING:
        found = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, found, strict=True):
                generator.set_state(state)


class SequenceBatch(NamedTuple):
    obs: Inputs  # (T, sequences, ...), with the observation after the last step
    memory: Tensor  # (sequences, memory size): as it was stored, before the first observation
    burn_in: Inputs | None  # (burn-in, sequences, ...): the steps before those
    burned: Tensor  # (sequences,): which sequences have such steps
    burn_in_memory: Tensor | None
    positions: Tensor  # (B,): where each sample's observation is among the T * sequences
    next_positions: Tensor


class Batch(NamedTuple):
    obs: Inputs  # (B, ...); empty if there are `sequences`
    actions: Tensor  # (B,) from 0 to A - 1, or (B, action size) in [-1, 1]
    rewards: Tensor  # (B,)
    next_obs: Inputs
    next_allowed: Tensor | None  # (B, A), if there are action masks
    discounts: Tensor  # (B,), 0 where the episode terminated
    weights: Tensor  # (B,): the loss is the mean of these times the samples' losses
    noise: Tensor  # (B, `noise_size`), standard normal
    layer_noise: tuple[Tensor | None, ...]  # for the noisy layers of a network, and of its target
    sequences: SequenceBatch | None = None


class Learner(ABC, Generic[AnySettings]):
    """An algorithm in plain PyTorch, on any device. On a CPU it is compiled.

    A subclass sets `stat_names` and `default_loss`, and writes `build`, `outputs` and `learn`.

    `obs` may be a number of features. `action_size` is the number of discrete actions, or
    the length of a continuous one. `loss_fn` replaces the algorithm's per-sample loss.
    """

    stat_names: ClassVar[tuple[str, ...]]  # what `stats` holds, the main loss first
    default_loss: ClassVar[Callable[..., Tensor]]

    noise_size = 0  # normal draws that an update needs for each sample
    layer_noise_size = 0  # numbers that its noisy layers need for one pass
    memory_size = 0  # of its recurrent state
    support: Tensor | None = None  # the atoms of a categorical value distribution
    distributional = False  # whether it has a `distribution`

    def __init__(
        self,
        settings: AnySettings,
        obs: ObsLayout | int,
        action_size: int,
        *,
        device: str | torch.device = "cpu",
        seed: int = 0,
        loss_fn: Callable[..., Tensor] | None = None,
    ) -> None:
        self.settings, self.device = settings, torch.device(device)
        self.loss_fn = loss_fn or self.own_loss()
        self.obs = obs if isinstance(obs, ObsLayout) else ObsLayout(obs)
        self.updates = 0
        self.stats = torch.zeros(len(self.stat_names), dtype=torch.float32, device=self.device)
        self.trainables: dict[str, Trainable] = {}
        with seeded(seed, self.device), torch.inference_mode(False):
            self.build(self.obs, action_size)

    def own_loss(self) -> Callable[..., Tensor]:
        return type(self).default_loss

    def use_atoms(self, atoms: Atoms) -> None:
        """Make `support`."""
        support = np.linspace(atoms.v_min, atoms.v_max, atoms.n_atom, dtype=np.float32)
        self.support, self.distributional = torch.from_numpy(support).to(self.device), True

    def trainable(
        self, name: str, network: nn.Module, learning_rate: float | None = None
    ) -> Trainable:
        """Give a network a target copy and an optimizer, and have all three saved."""
        rate = learning_rate or self.settings.learning_rate
        trainable = Trainable(network.float(), self.device, rate, self.settings.max_grad_norm)
        self.trainables[name] = trainable
        return trainable

    @abstractmethod
    def build(self, obs: ObsLayout, action_size: int) -> None:
        """Make the networks, each through `trainable`."""

    @abstractmethod
    def outputs(
        self, obs: Inputs, noise: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Each action's value or the action in [-1, 1], (B, action_size), and the new memory.

        `noise` comes from `acting_noise`, and is None for greedy actions.
        """

    def acting_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray | None:
        """The random numbers that `outputs` explores with, if it takes any."""
        if not self.layer_noise_size:
            return None
        return fill_layer_noise(rng, np.empty((rows, self.layer_noise_size), np.float32))

    def distribution(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Possible returns and their probabilities. The returns have a batch axis if they vary."""
        raise NotImplementedError

    @abstractmethod
    def learn(self, batch: Batch) -> Tensor:
        """Make update number `self.updates`, fill `stats`, and return each sample's loss.

        Nothing here may wait for the device.
        """

    def multiply_adds(self) -> int:
        """Roughly, the work of passing one sample through every network."""
        dense = sum(len(part.params) for part in self.trainables.values())
        return dense + 100 * sum(math.prod(image.shape) for image in self.obs.images)

    def sync_targets(self) -> None:
        for trainable in self.trainables.values():
            trainable.copy_to_target()

    def state(self) -> Tree:
        return {
            "updates": self.updates,
            "stats": self.stats.cpu().numpy(),
            "networks": {name: part.state() for name, part in self.trainables.items()},
        }

    def restore(self, state: Tree) -> None:
        self.updates = count(state["updates"])
        self.stats.copy_(torch.from_numpy(read(state["stats"], (len(self.stats),))))
        for name, part in self.trainables.items():
            part.restore(state["networks"][name])
