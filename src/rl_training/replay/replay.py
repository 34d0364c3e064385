"""An agent's replay: a ring of rows, with their frames, priorities and links as needed."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.config.settings import Settings
from rl_training.errors import warn
from rl_training.machine import memory_limit, require_memory
from rl_training.replay.frames import FrameStore
from rl_training.replay.links import Links
from rl_training.replay.origins import Origins
from rl_training.replay.priorities import Priorities
from rl_training.replay.schema import Schema
from rl_training.spaces.layout import ObsLayout
from rl_training.storage.tree import Tree, checkpoint_errors, count, read_into

MASK_BITS = 24  # all that a float32 holds exactly
COSTS = ""  # the last field of `info`, under a key that no user's field can have


def rows_that_fit(obs: ObsLayout) -> int:
    """About how many transitions half of this machine's memory holds."""
    frames = sum(FrameStore.bytes_for(100_000, image) for image in obs.images) / 100_000
    return int(min(memory_limit(), 2.0**62) / 2 / (8 * obs.features + frames + 128))


def transition_schema(features: int, actions: int, choices: int, info: int) -> Schema:
    """Checkpoints hold whole rows, so a new field goes last, and is empty by default."""
    return Schema(
        {
            "obs": (features,),
            "actions": (actions,),
            "next_obs": (features,),
            "rewards": (),
            "discounts": (),
            "terminated": (),
            "forbidden": (-(-choices // MASK_BITS),),  # a bit for each action, at `next_obs`
            "info": (info,),
        }
    )


class AgentReplay:
    """It trusts what `put` is given, and learners read its rows in place.

    It takes no memory, and reads no checkpoint, until `open`: acting alone needs neither. A row is
    an n-step transition, unless a learner needs `consecutive` steps or has a memory. Then it is a
    single step, and n-step transitions are formed as they are drawn.
    """

    def __init__(
        self,
        settings: Settings,
        obs: ObsLayout,
        action_size: int,
        memory_size: int = 0,
        seed: int | np.random.Generator | None = None,
        consecutive: bool = False,
        costs: int = 0,
    ) -> None:
        self.settings, self.obs_layout, self.capacity = settings, obs, settings.buffer_capacity
        self.action_width = action_size if settings.continuous else 1
        self.choices = 0 if settings.continuous else action_size
        self.is_linked, self._memory_size = consecutive or memory_size > 0, memory_size
        self.info = Schema(settings.info_shapes() | ({COSTS: (costs,)} if costs else {}))
        self.prices = np.zeros(costs, np.float32)  # of the costs. Kernels read them in place
        widths = obs.features, self.action_width, self.choices, self.info.width
        self.schema = transition_schema(*widths)
        self._features_end = 4 * obs.features if obs.images else obs.features
        self._added, self.rng = counters(1), np.random.default_rng(seed)
        self.masked = False  # whether any row has ever had a mask
        # The lowest and the highest discounted return so far. Kernels read it in place.
        self.return_range = np.zeros(2, np.float32) if settings.follows_returns() else None
        self._is_open = False
        self.moves = 0  # times that its arrays have moved, after which compiled code is outdated
        self._saved: tuple[Tree | None, Path, str] | None = None

    @property
    def added(self) -> int:
        """Transitions in all, counting those that have been overwritten."""
        return self._added[0]

    def __len__(self) -> int:
        return min(self._added[0], self.capacity)

    def open(self) -> None:
        if self._is_open:
            return
        settings, capacity, obs = self.settings, self.capacity, self.obs_layout
        floats = self.schema.width + 16 * settings.prioritized
        floats += self.is_linked * (self._memory_size + 10)
        size = 4 * floats * capacity + sum(FrameStore.bytes_for(capacity, i) for i in obs.images)
        what, remedy = f"A replay of {capacity:,} transitions", "Lower buffer_capacity."
        require_memory(size, what, remedy)
        require_memory(size + capacity * Origins.ROW_BYTES, f"{what}, with their origins,", remedy)
        self.rows = np.zeros((capacity, self.schema.width), np.float32)
        self.fields = SimpleNamespace(**self.schema.split(self.rows))
        self.columns = SimpleNamespace(**self.schema.columns(self.rows))
        images = zip(obs.images, obs.starts, strict=True)
        self._stores = [FrameStore(capacity, image, start) for image, start in images]
        self.origins = Origins(capacity)
        self.links = Links(capacity, self._memory_size) if self.is_linked else None
        self.priorities = None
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
        number, to = self._added[0], self.columns
        index = number % self.capacity
        to.obs[index] = obs[: self._features_end].view(np.float32)
        to.actions[index] = action
        to.next_obs[index] = next_obs[: self._features_end].view(np.float32)
        to.rewards[index, 0], to.discounts[index, 0] = reward, discount
        to.terminated[index, 0], to.forbidden[index] = terminated, 0
        for choice in range(len(allowed)):
            if not allowed[choice]:
                to.forbidden[index, choice // MASK_BITS] += 1 << choice % MASK_BITS
        for store in self._stores:
            store.put(index, 0, obs, number >= self.capacity)
            store.put(index, 1, next_obs, number >= self.capacity)
        if self.priorities is not None:
            self.priorities.add(index)
        self._added[0] += 1
        return number

    def images(self, rows: np.ndarray, following: bool) -> list[np.ndarray]:
        """Each image of the rows' `obs`, or of their `next_obs`."""
        return [store.get(rows, following) for store in self._stores]

    def encoded(self, rows: np.ndarray, following: bool) -> np.ndarray:
        """The rows' `obs`, or their `next_obs`, as the agent was given them."""
        features = self.fields.next_obs if following else self.fields.obs
        return self.obs_layout.join(features[rows], self.images(rows, following))

    def gather_images(self, rows: np.ndarray, out: list[np.ndarray]) -> None:
        for store, images in zip(self._stores, out, strict=True):
            store.get_both(rows, images)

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
            "sequences": self.links and self.links.state(filled),
        }

    def restore_on_open(self, state: Tree | None, path: Path, changes: str) -> None:
        """Take the counts now. `changes` says why training will not go on bit for bit."""
        if state is not None:
            self._added[0], self.masked = count(state["added"]), bool(state["masked"])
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
        if state["origins"] is not None:
            self.origins.restore(state["origins"], filled)
        for store, saved in zip(self._stores, state["images"], strict=True):
            store.restore(saved, filled)
        if self.priorities is not None:
            self.priorities.restore(state["priorities"], filled)
        if self.links is not None:
            self.links.restore(state["sequences"], self.added)
