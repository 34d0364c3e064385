"""What every algorithm's learner has: networks, and one step of learning from a batch."""

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_training.algorithms import units
from rl_training.algorithms.trainable import Snapshot, Trainable
from rl_training.config.settings import Atoms, Settings
from rl_training.networks.encoders import Inputs
from rl_training.replay.sampler import fill_layer_noise
from rl_training.spaces.layout import ObsLayout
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

    def unrolled(self, network: Callable[[Inputs, Tensor | None], tuple[Tensor, Any]]) -> Tensor:
        """What `network(obs, memory)` gives at every step, (T * sequences, features)."""
        memory = self.memory
        if self.burn_in is not None:
            with torch.no_grad():  # refreshes the stored memory, which an older network made
                refreshed = network(self.burn_in, self.burn_in_memory)[1]
                memory = torch.where(self.burned[:, None], refreshed, memory)
        return network(self.obs, memory)[0].flatten(0, 1)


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
    # Losses that `loss: huber` can take the place of, each with its Huber form.
    huber_losses: ClassVar[dict[Callable[..., Tensor], Callable[..., Tensor]]] = {}

    noise_size = 0  # normal draws that an update needs for each sample
    layer_noise_size = 0  # numbers that its noisy layers need for one pass
    memory_size = 0  # of its recurrent state
    window_length = 0  # if above 0, `batch.window` has so many consecutive steps from each sample
    support: Tensor | None = None  # the atoms of a categorical value distribution
    distributional = False  # whether it has a `distribution`
    reward_scale: Tensor | None = None  # its rewards and values are this times the environment's
    replay_rows: Tensor | None = None  # if it makes this variable, it holds replay's length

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
        self.loss_fn = self._chosen_form(loss_fn or self.own_loss())
        self.obs = obs if isinstance(obs, ObsLayout) else ObsLayout(obs)
        self.updates = 0
        # Steps between the agent's calls of `sync_targets`, or 0 for never.
        self.target_interval: int = getattr(settings, "target_update_interval", 0)
        self.trainables: dict[str, Trainable] = {}
        self.variables: dict[str, Tensor] = {}
        self._moving_atoms: Atoms | None = None
        with seeded(seed, self.device), torch.inference_mode(False):
            self.stats = torch.zeros(len(self.stat_names), dtype=torch.float32, device=self.device)
            if settings.normalize_reward:
                self.reward_scale = self.variable("reward_scale", torch.ones(1))
            self.build(self.obs, action_size)
            if settings.normalize_reward == "auto" and self.support is not None:
                self.variables.setdefault("support", self.support)  # it moves with the scale

    def own_loss(self) -> Callable[..., Tensor]:
        return type(self).default_loss

    def _chosen_form(self, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        settings, huber = self.settings, self.huber_losses.get(loss)
        if huber is None and settings.loss != type(settings).model_fields["loss"].default:
            raise settings.error("loss", "would be ignored, because this algorithm has its own.")
        return huber if huber and settings.loss == "huber" else loss

    def use_atoms(self, atoms: Atoms) -> None:
        """Make `support`."""
        self.distributional = True
        if atoms.follows_returns():
            self.support = self.variable("support", units.support(atoms, torch.zeros(2)))
            self._moving_atoms = atoms
        else:
            ends = float(atoms.v_min), float(atoms.v_max)
            support = np.linspace(*ends, atoms.n_atom, dtype=np.float32)
            self.support = torch.from_numpy(support).to(self.device)

    def trainable(
        self, name: str, network: nn.Module, learning_rate: float | None = None
    ) -> Trainable:
        """Give a network a target copy and an optimizer, and have all three saved."""
        settings = self.settings
        rate = learning_rate or settings.learning_rate
        adam = rate, settings.max_grad_norm, settings.weight_decay, settings.adam_eps
        part = Trainable(network.float(), self.device, *adam, settings.weight_averaging)
        self.trainables[name] = part
        return part

    @contextlib.contextmanager
    def greedy_weights(self) -> Iterator[None]:
        """Meanwhile the networks have their averaged weights, if there are any yet."""
        with contextlib.ExitStack() as stack:
            for part in self.trainables.values() if self.updates else ():
                stack.enter_context(part.averaged())
            yield

    def variable(self, name: str, initial: Tensor) -> Tensor:
        """A float32 tensor on the learner's device that is saved. Change it in place."""
        self.variables[name] = initial.to(self.device, torch.float32)
        return self.variables[name]

    def snapshot(self, name: str, part: Trainable) -> Snapshot:
        """A further copy of a network, which is saved."""
        snapshot = Snapshot(part)
        self.variable(name, snapshot.params)
        return snapshot

    def prepared(self, batch: Batch, return_range: Tensor | None) -> Batch:
        """A batch from replay as `learn` takes it. The scale and the support follow the range."""
        if return_range is not None:
            if self.reward_scale is not None and self.settings.normalize_reward is True:
                self.reward_scale.copy_(units.reward_scale(return_range))
            if self._moving_atoms is not None and self.support is not None:
                self.support.copy_(self.scaled(units.support(self._moving_atoms, return_range)))
        return batch._replace(rewards=self.scaled(batch.rewards))

    def scale_rewards(self, scale: float) -> None:
        """Set `reward_scale`. The support stays where it is in the environment's units."""
        assert self.reward_scale is not None
        if self.support is not None:
            self.support.mul_(scale / self.reward_scale.item())
        self.reward_scale.fill_(scale)

    def scaled(self, values: Tensor) -> Tensor:
        """Rewards or returns in the learner's units."""
        return values if self.reward_scale is None else values * self.reward_scale

    def unscaled(self, values: Tensor) -> Tensor:
        """In the environment's units."""
        return values if self.reward_scale is None else values / self.reward_scale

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

    def begin_on_logs(self) -> None:
        """Take note that replay has logged steps, and none of the agent's own."""
        return

    def begin_first_episode(self) -> None:
        """Take note that it acts from now on. Any updates so far were made on logs."""
        return

    def end_episode(self, total_reward: float) -> None:
        """Take note of a training episode's return."""
        return

    @property
    def needs_episode_returns(self) -> bool:
        """Whether the agent has to call `end_episode`. By default, if a subclass overrides it."""
        return type(self).end_episode is not Learner.end_episode

    @property
    def assesses_episodes(self) -> bool:
        return self.needs_episode_returns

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
            "variables": {name: tensor.cpu().numpy() for name, tensor in self.variables.items()},
        }

    def restore(self, state: Tree) -> None:
        self.updates = count(state["updates"])
        self.stats.copy_(torch.from_numpy(read(state["stats"], (len(self.stats),))))
        for name, part in self.trainables.items():
            part.restore(state["networks"][name])
        for name, tensor in self.variables.items():
            tensor.copy_(torch.from_numpy(read(state["variables"][name], tuple(tensor.shape))))
