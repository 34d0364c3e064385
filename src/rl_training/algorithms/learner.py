"""What every algorithm's learner has: networks, and one step of learning from a batch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_training.algorithms.trainable import Trainable
from rl_training.config.settings import Settings
from rl_training.data.replay import Draw
from rl_training.storage.tree import Tree, count, read

AnySettings = TypeVar("AnySettings", bound=Settings)

_SEEDING = threading.Lock()


class Batch(NamedTuple):
    obs: Tensor  # (B, features)
    actions: Tensor  # (B,) from 0 to A - 1, or (B, action size) in [-1, 1]
    rewards: Tensor  # (B,)
    next_obs: Tensor
    discounts: Tensor  # (B,), 0 where the episode terminated
    noise: Tensor  # (B, `noise_size`), standard normal


class Learner(ABC, Generic[AnySettings]):
    """The reference implementation of an algorithm, on any torch device.

    `action_size` is the number of discrete actions, or the length of a continuous one.
    `loss_fn` replaces the algorithm's per-sample loss.
    """

    stat_names: ClassVar[tuple[str, ...]]  # what `stats` holds, the main loss first
    default_loss: ClassVar[Callable[..., Tensor]]

    noise_size = 0  # normal draws that an update needs for each sample
    support: Tensor | None = None  # the atoms of a categorical value distribution

    def __init__(
        self,
        settings: AnySettings,
        obs_size: int,
        action_size: int,
        *,
        device: str | torch.device = "cpu",
        seed: int = 0,
        loss_fn: Callable[..., Tensor] | None = None,
    ) -> None:
        self.settings, self.device = settings, torch.device(device)
        self.loss_fn = loss_fn or type(self).default_loss
        self.updates = 0
        self.stats = torch.zeros(len(self.stat_names), dtype=torch.float32, device=self.device)
        self.trainables: dict[str, Trainable] = {}
        # Torch's layers initialise from its global generator, which is put back as it was found.
        with _SEEDING, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            self.build(obs_size, action_size)

    def trainable(self, name: str, network: nn.Module, learning_rate: float | None) -> Trainable:
        rate = learning_rate or self.settings.learning_rate
        trainable = Trainable(network.float(), self.device, rate, self.settings.max_grad_norm)
        self.trainables[name] = trainable
        return trainable

    @abstractmethod
    def build(self, obs_size: int, action_size: int) -> None:
        """Make the networks, each through `trainable`."""

    @abstractmethod
    def outputs(self, obs: Tensor) -> Tensor:
        """Each action's value, or the policy's action in [-1, 1]: (B, action_size)."""

    @abstractmethod
    def learn(self, batch: Batch) -> None:
        """Make update number `self.updates` and fill `stats`, without waiting for the device."""

    @abstractmethod
    def fused_outputs(self) -> Callable[[np.ndarray], np.ndarray]:
        """The fused twin of `outputs`."""

    @abstractmethod
    def fused_update(self, draw: Draw, shards: int) -> Callable[[int], None]:
        """The fused twin of `learn`. It reads `draw` and is passed the update's number."""

    def fused_obstacle(self) -> str | None:
        """Why the fused twins would not do what this learner does, if they would not."""
        if self.device.type != "cpu":
            return f"the device is {self.device}, not a CPU"
        if self.loss_fn is not type(self).default_loss:
            return "the loss is a custom one"
        if "fused_update" not in vars(type(self)):  # an inherited twin knows nothing of changes
            return f"{type(self).__name__} has no fused update"
        return None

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
