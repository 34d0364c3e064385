"""An agent's replay: the plain rows, joined by frames, priorities and sequences as needed."""

from typing import Any, NamedTuple

import numpy as np

from rl_training.config.discrete import DQNSettings
from rl_training.config.settings import Settings
from rl_training.data.frames import FrameStore
from rl_training.data.n_step import Transition
from rl_training.data.normalizer import Normalizer
from rl_training.data.replay import ReplayBuffer, RowLayout
from rl_training.data.sequences import Sequences
from rl_training.envs.layout import ObsLayout
from rl_training.machine import require_memory
from rl_training.storage.tree import Tree, count, read_into

# A row ends with the actions forbidden at its `next_obs`, as the bits of whole numbers.
MASK_BITS = 24  # all that a float32 holds exactly
_BIT_VALUES = 2.0 ** np.arange(MASK_BITS)


class Draw(NamedTuple):
    """All that one update reads and writes. Each array is refilled in place."""

    rows: np.ndarray
    layout: RowLayout
    indices: np.ndarray  # (batch,)
    weights: np.ndarray  # (batch,): importance weights
    noise: np.ndarray  # (numbers per sample, batch), standard normal
    layer_noise: np.ndarray  # (2, numbers): for the noisy layers of a network, and of its target
    images: tuple[np.ndarray, ...]  # each (2, batch, *shape): filled by `draw_images`
    losses: np.ndarray  # (batch,): written by the update
    normalizer: Normalizer | None  # for the features, which `rows` holds raw


def fill_layer_noise(rng: np.random.Generator, out: np.ndarray) -> np.ndarray:
    """sign(x) * sqrt(|x|) of standard normal x, as in Fortunato et al. (2018)."""
    rng.standard_normal(dtype=np.float32, out=out)
    return np.copysign(np.sqrt(np.abs(out)), out, out=out)


class AgentReplay(ReplayBuffer):
    """It trusts what `store` is given, and learners read its rows in place."""

    def __init__(
        self,
        settings: Settings,
        obs: ObsLayout,
        action_size: int,
        memory_size: int = 0,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        capacity, self._obs_layout, self.action_size = settings.buffer_capacity, obs, action_size
        self._mask_words = 0 if settings.continuous else -(-action_size // MASK_BITS)
        action_shape = (action_size,) if settings.continuous else ()
        floats = 2 * obs.features + (action_size if settings.continuous else 1) + 3
        floats += self._mask_words + (memory_size and memory_size + 6) + 16 * settings.prioritized
        size = 4 * floats * capacity + sum(FrameStore.bytes_for(capacity, i) for i in obs.images)
        require_memory(size, f"A replay of {capacity:,} transitions", "Lower buffer_capacity.")
        super().__init__(capacity, obs.features, action_shape, seed=seed)
        self._masks = self._rows[:, self._layout.mask :]
        self._random_bits = self._rng.bit_generator.random_raw
        self._filled = np.zeros((), np.uint64)  # NumPy takes an array sooner than a number
        self.masked = False  # whether any row has ever had a mask
        self._stores = [FrameStore(capacity, image) for image in obs.images]
        self.sequences = self._priorities = None
        if isinstance(settings, DQNSettings) and settings.recurrent:
            window = (settings.sequence_length, settings.burn_in, settings.n_step)
            self.sequences = Sequences(capacity, memory_size, *window)
        if settings.prioritized:
            from rl_training.data.priorities import Priorities  # loads LLVM

            self._priorities = Priorities(capacity, settings.priority_alpha)

    def store(self, transition: Transition, allowed: np.ndarray | None = None) -> int:
        """Add a transition with the actions allowed at its `next_obs`, and return its number."""
        number, row = self.added, self.added % self.capacity
        if self._stores:
            features, *images = self._obs_layout.split(transition["obs"])
            next_features, *next_images = self._obs_layout.split(transition["next_obs"])
            for store, image, next_image in zip(self._stores, images, next_images, strict=True):
                store.put(row, image, next_image)
            transition = {**transition, "obs": features, "next_obs": next_features}
        self._store(transition)
        if allowed is not None:
            forbidden = np.zeros(self._mask_words * MASK_BITS)
            forbidden[: len(allowed)] = ~allowed
            self._masks[row], self.masked = forbidden.reshape(-1, MASK_BITS) @ _BIT_VALUES, True
        elif self.masked:
            self._masks[row] = 0
        if self._priorities is not None:
            self._priorities.add(row)
        return number

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("An agent's replay is filled through the agent. Use add_transitions.")

    def observations(self, rows: np.ndarray, following: bool) -> list[np.ndarray]:
        """The features and each image of the rows' `obs`, or of their `next_obs`."""
        features = (self._next_obs if following else self._obs)[rows]
        return [features, *(store.get(rows, following) for store in self._stores)]

    def _transitions(self, indices: np.ndarray) -> dict[str, Any]:
        batch = super()._transitions(indices)
        for name in ("obs", "next_obs") if self._stores else ():
            parts = [part for part in self.observations(indices, name == "next_obs") if part.size]
            batch[name] = parts[0] if len(parts) == 1 else tuple(parts)
        return batch

    def make_draw(
        self,
        batch_size: int,
        noise_size: int = 0,
        layer_noise_size: int = 0,
        normalizer: Normalizer | None = None,
    ) -> Draw:
        return Draw(
            rows=self._rows,
            layout=self._layout,
            indices=np.zeros(batch_size, np.intp),
            weights=np.ones(batch_size, np.float32),
            noise=np.zeros((noise_size, batch_size), np.float32),
            layer_noise=np.zeros((2, layer_noise_size), np.float32),
            images=tuple(
                np.zeros((2, batch_size, *i.shape), np.uint8) for i in self._obs_layout.images
            ),
            losses=np.zeros(batch_size, np.float32),
            normalizer=normalizer,
        )

    def redraw(self, draw: Draw, beta: float = 1.0) -> None:
        if self._priorities is None:
            # Several times quicker than `Generator.integers`, with a bias below 1e-9.
            self._filled[()] = self.added if self.added < self.capacity else self.capacity
            bits = self._random_bits(len(draw.indices))
            np.remainder(bits, self._filled, draw.indices.view(np.uint64))
        else:
            self._priorities.draw(self._rng, beta, draw.indices, draw.weights)
        if draw.noise.size:
            self._rng.standard_normal(dtype=np.float32, out=draw.noise)
        if draw.layer_noise.size:
            fill_layer_noise(self._rng, draw.layer_noise)

    def draw_images(self, draw: Draw) -> None:
        for store, images in zip(self._stores, draw.images, strict=True):
            store.get_both(draw.indices, images)

    def reprioritize(self, draw: Draw) -> None:
        if self._priorities is not None:
            self._priorities.update(draw.indices, draw.losses)

    def state(self) -> Tree:
        return {
            "added": self.added,
            "masked": self.masked,
            "rows": self._rows[: len(self)],
            "images": [store.state() for store in self._stores],
            "priorities": self._priorities and self._priorities.state(len(self)),
            "sequences": self.sequences and self.sequences.state(len(self)),
        }

    def restore(self, state: Tree) -> None:
        self.added, self.masked = count(state["added"]), bool(state["masked"])
        read_into(self._rows[: len(self)], state["rows"])
        for store, saved in zip(self._stores, state["images"], strict=True):
            store.restore(saved, len(self))
        if self._priorities is not None:
            self._priorities.restore(state["priorities"], len(self))
        if self.sequences is not None:
            self.sequences.restore(state["sequences"], self.added)
