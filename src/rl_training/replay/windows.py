"""The steps of N running episodes that wait to become n-step transitions."""

import numpy as np

from rl_training.machine import require_memory
from rl_training.replay.replay import AgentReplay
from rl_training.spaces.layout import ObsLayout
from rl_training.storage.tree import Tree, read


class Windows:
    """`NStepAccumulator` in arrays, with a ring for each row. `push` and `pop` are compiled."""

    def __init__(self, rows: int, n_step: int, gamma: float, obs: ObsLayout, width: int) -> None:
        size = rows * n_step * (obs.size * np.dtype(obs.dtype).itemsize + 4 * width + 8)
        require_memory(size, f"Keeping {n_step:,} steps of {rows:,} environments", "Lower n_step.")
        self.n_step, self._powers = n_step, np.array([float(gamma) ** k for k in range(n_step + 1)])
        self._obs: np.ndarray = np.zeros((rows, n_step, obs.size), obs.dtype)
        self._actions = np.zeros((rows, n_step, width), np.float32)
        self._rewards = np.zeros((rows, n_step))
        self._oldest, self.lengths = np.zeros(rows, np.int64), np.zeros(rows, np.int64)

    def push(self, row: int, obs: np.ndarray, action: np.ndarray, reward: float) -> None:
        at = (self._oldest[row] + self.lengths[row]) % self.n_step
        self._obs[row, at], self._actions[row, at], self._rewards[row, at] = obs, action, reward
        self.lengths[row] += 1

    def oldest_reward(self, row: int) -> float:
        return self._rewards[row, self._oldest[row]]

    def pop(
        self, row: int, replay: AgentReplay, obs: np.ndarray, allowed: np.ndarray, terminated: bool
    ) -> int:
        """Put the transition from the oldest step to `obs` into replay, and return its number."""
        at, steps, total = self._oldest[row], self.lengths[row], 0.0
        for k in range(steps):
            total += self._powers[k] * self._rewards[row, (at + k) % self.n_step]
        self._oldest[row], self.lengths[row] = (at + 1) % self.n_step, steps - 1
        first, action, discount = self._obs[row, at], self._actions[row, at], self._powers[steps]
        return replay.put(first, action, total, obs, allowed, terminated, discount)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Of all waiting steps, a row at a time and the oldest first."""
        rows, ages = np.nonzero(np.arange(self.n_step) < self.lengths[:, None])
        return rows, (self._oldest[rows] + ages) % self.n_step

    def _arrays(self) -> dict[str, np.ndarray]:
        return {"obs": self._obs, "actions": self._actions, "rewards": self._rewards}

    def state(self) -> Tree:
        places = self._places()
        return {"lengths": self.lengths} | {name: a[places] for name, a in self._arrays().items()}

    def restore(self, state: Tree) -> None:
        self.lengths[:] = read(state["lengths"], self.lengths.shape, np.int64)
        if not ((self.lengths >= 0) & (self.lengths < self.n_step)).all():
            raise ValueError("an n-step window has too many steps")
        places = self._places()
        for name, array in self._arrays().items() if self.lengths.any() else ():
            array[places] = read(state[name], (len(places[0]), *array.shape[2:]), array.dtype)
