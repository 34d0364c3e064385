"""The steps of N running episodes, kept until hindsight can tell what each went on to achieve."""

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.machine import require_memory
from rl_training.spaces.layout import ObsLayout
from rl_training.storage.tree import Tree, read, read_into

LONGEST = 1_000  # a longer episode is relabelled in pieces of this many steps
ROW, TERMINATED = range(2)


class Trajectories:
    """`obs` has the observation after the last step too. `push` is written to be compiled."""

    def __init__(self, rows: int, obs: ObsLayout, width: int, choices: int) -> None:
        size = rows * LONGEST * (obs.size * np.dtype(obs.dtype).itemsize + 4 * width + choices)
        require_memory(size, f"Hindsight for {rows:,} environments", "Lower num_envs.")
        self.obs: np.ndarray = np.zeros((rows, LONGEST + 1, obs.size), obs.dtype)
        self.actions = np.zeros((rows, LONGEST + 1, width), np.float32)
        self.rewards = np.zeros((rows, LONGEST + 1))
        self.allowed = np.zeros((rows, LONGEST + 1, choices), bool)  # after each step
        self.lengths = np.zeros(rows, np.int64)
        self.finished = counters(2)  # the last one that was, and how

    def push(
        self, row: int, obs: np.ndarray, action: np.ndarray, reward: float, following: np.ndarray
    ) -> None:
        at = self.lengths[row]
        self.obs[row, at], self.actions[row, at], self.rewards[row, at] = obs, action, reward
        self.obs[row, at + 1], self.lengths[row] = following, at + 1

    def _arrays(self) -> dict[str, np.ndarray]:
        """A step's `obs` is written again with the next one, so the last need not be saved."""
        names = ("obs", "actions", "rewards", "allowed")
        return {name: getattr(self, name) for name in names}

    def _held(self) -> np.ndarray:
        return np.arange(LONGEST + 1) < self.lengths[:, None]

    def state(self) -> Tree:
        held = self._held()
        return {"lengths": self.lengths} | {name: a[held] for name, a in self._arrays().items()}

    def restore(self, state: Tree) -> None:
        read_into(self.lengths, state["lengths"])
        if not ((self.lengths >= 0) & (self.lengths < LONGEST)).all():
            raise ValueError("an episode has too many steps for hindsight")
        held, count = self._held(), int(self.lengths.sum())
        for name, array in self._arrays().items():
            array[held] = read(state[name], (count, *array.shape[2:]), array.dtype)
