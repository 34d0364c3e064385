"""An agent's replay: the plain rows, joined by frames, priorities and sequences as needed."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_training.config.settings import Memory, Settings
from rl_training.data.replay import ReplayBuffer
from rl_training.errors import warn
from rl_training.machine import memory_limit, require_memory
from rl_training.replay.frames import FrameStore
from rl_training.replay.origins import Origins
from rl_training.replay.priorities import Priorities
from rl_training.replay.sequences import Sequences
from rl_training.spaces.layout import ObsLayout
from rl_training.storage.tree import Tree, checkpoint_errors, count, read_into

# A row ends with the actions forbidden at its `next_obs`, as the bits of whole numbers.
MASK_BITS = 24  # all that a float32 holds exactly


def rows_that_fit(obs: ObsLayout) -> int:
    """About how many transitions half of this machine's memory holds."""
    frames = sum(FrameStore.bytes_for(100_000, image) for image in obs.images) / 100_000
    return int(min(memory_limit(), 2.0**62) / 2 / (8 * obs.features + frames + 128))


class AgentReplay(ReplayBuffer):
    """It trusts what `put` is given, and learners read its rows in place.

    It takes no memory, and reads no checkpoint, until `open`: acting alone needs neither.
    """

    def __init__(
        self,
        settings: Settings,
        obs: ObsLayout,
        action_size: int,
        memory_size: int = 0,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        self._settings, self.obs_layout = settings, obs
        self.action_size, self._memory_size = action_size, memory_size
        self._mask_words = 0 if settings.continuous else -(-action_size // MASK_BITS)
        self._features_end = 4 * obs.features if obs.images else obs.features
        self.masked = False  # whether any row has ever had a mask
        # The lowest and the highest discounted return so far. Kernels read it in place.
        self.return_range = np.zeros(2, np.float32) if settings.follows_returns() else None
        self._is_open = False
        self.moves = 0  # times that its arrays have moved, after which compiled code is outdated
        self._saved: tuple[Tree | None, Path, str] | None = None
        action_shape = (action_size,) if settings.continuous else ()
        super().__init__(settings.buffer_capacity, obs.features, action_shape, seed=seed)

    def _allocate(self) -> None:
        """`open` does."""

    def open(self) -> None:
        if self._is_open:
            return
        settings, capacity, obs = self._settings, self.capacity, self.obs_layout
        floats = self.layout.mask + self._mask_words + 16 * settings.prioritized
        floats += self._memory_size and self._memory_size + 10
        size = 4 * floats * capacity + sum(FrameStore.bytes_for(capacity, i) for i in obs.images)
        what, remedy = f"A replay of {capacity:,} transitions", "Lower buffer_capacity."
        require_memory(size, what, remedy)
        require_memory(size + capacity * Origins.ROW_BYTES, f"{what}, with their origins,", remedy)
        super()._allocate()
        self._stores = [
            FrameStore(capacity, *pair) for pair in zip(obs.images, obs.starts, strict=True)
        ]
        self.origins = Origins(capacity)
        self.sequences = self.priorities = None
        if isinstance(settings, Memory) and settings.recurrent:
            window = (settings.sequence_length, settings.burn_in, settings.n_step)
            self.sequences = Sequences(capacity, self._memory_size, *window)
        if settings.prioritized:
            self.priorities = Priorities(capacity, settings.priority_alpha)
        if self._saved is not None:
            self._read(*self._saved)
        self._saved, self._is_open = None, True

    def reserve(self, observations: int) -> None:
        """Make room for the images of this many new observations."""
        self.moves += sum(store.reserve(observations) for store in self._stores)

    def put(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        reward: float,
        next_obs: np.ndarray,
        allowed: np.ndarray,
        terminated: bool,
        discount: float,
    ) -> int:
        """Add a transition with the actions allowed at its `next_obs`, and return its number.

        It is written to be compiled.
        """
        number, at = self._added[0], self.layout
        index = number % self.capacity
        row = self.rows[index]
        row[: at.action] = obs[: self._features_end].view(np.float32)
        row[at.action : at.next_obs] = action
        row[at.next_obs : at.reward] = next_obs[: self._features_end].view(np.float32)
        row[at.reward], row[at.discount], row[at.done] = reward, discount, terminated
        row[at.mask :] = 0
        for choice in range(len(allowed)):
            if not allowed[choice]:
                row[at.mask + choice // MASK_BITS] += 1 << choice % MASK_BITS
        for store in self._stores:
            store.put(index, 0, obs, number >= self.capacity)
            store.put(index, 1, next_obs, number >= self.capacity)
        if self.priorities is not None:
            self.priorities.add(index)
        self._added[0] += 1
        return number

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("An agent's replay is filled through the agent. Use add_transitions.")

    def observations(self, rows: np.ndarray, following: bool) -> list[np.ndarray]:
        """The features and each image of the rows' `obs`, or of their `next_obs`."""
        features = (self._next_obs if following else self._obs)[rows]
        return [features, *(store.get(rows, following) for store in self._stores)]

    def encoded(self, rows: np.ndarray, following: bool) -> np.ndarray:
        """The same, as the agent was given them."""
        features, *images = self.observations(rows, following)
        return self.obs_layout.join(features, images)

    def gather_images(self, rows: np.ndarray, out: list[np.ndarray]) -> None:
        for store, images in zip(self._stores, out, strict=True):
            store.get_both(rows, images)

    def _transitions(self, indices: np.ndarray) -> dict[str, Any]:
        self.open()
        batch = super()._transitions(indices)
        for name in ("obs", "next_obs") if self._stores else ():
            parts = [part for part in self.observations(indices, name == "next_obs") if part.size]
            batch[name] = parts[0] if len(parts) == 1 else tuple(parts)
        return batch

    def state(self) -> Tree:
        self.open()
        filled = len(self)
        return {
            "added": self.added,
            "masked": self.masked,
            "rows": self.rows[:filled],
            "origins": self.origins.state(filled),
            "images": [store.state(filled) for store in self._stores],
            "priorities": self.priorities and self.priorities.state(filled),
            "sequences": self.sequences and self.sequences.state(filled),
        }

    def restore_on_open(self, state: Tree | None, path: Path, changes: str) -> None:
        """Take the counts now. `changes` says why training will not go on bit for bit."""
        if state is not None:
            self.added, self.masked = count(state["added"]), bool(state["masked"])
        self._saved = state, path, changes

    def _read(self, state: Tree | None, path: Path, changes: str) -> None:
        if state is None:
            warn(f"{path} holds no replay, so training goes on from an empty one.")
            return
        with checkpoint_errors(path):
            self._restore(state)
        if changes:
            warn(f"Training goes on from {path} whole, but not bit for bit: {changes}.")

    def _restore(self, state: Tree) -> None:
        filled = len(self)
        read_into(self.rows[:filled], state["rows"])
        if "origins" in state:
            self.origins.restore(state["origins"], filled)
        for store, saved in zip(self._stores, state["images"], strict=True):
            store.restore(saved, filled)
        if self.priorities is not None:
            self.priorities.restore(state["priorities"], filled)
        if self.sequences is not None:
            self.sequences.restore(state["sequences"], self.added)
