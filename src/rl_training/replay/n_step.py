"""N-step returns, and the steps of running episodes that wait to become n-step transitions."""

from typing import Any

import numpy as np

from rl_training.machine import require_memory
from rl_training.replay.pending import PendingSteps
from rl_training.replay.replay import AgentReplay


class NStepReturn:
    """Discounted sums of up to `longest` values. `discounts[k]` is `gamma ** k`."""

    def __init__(self, gamma: float, longest: int) -> None:
        self.discounts = np.array([float(gamma) ** k for k in range(longest + 1)])

    def of(self, values: Any, first: int, steps: int) -> float:
        """The return of `steps` values of a ring, from `first` on. It is written to be compiled."""
        total = 0.0
        for k in range(steps):
            total += self.discounts[k] * values[(first + k) % len(values)]
        return total


class NStepQueue(PendingSteps):
    """A ring of up to `n_step` steps for each environment. `push` and `pop` are compiled."""

    def __init__(self, rows: int, n_step: int, gamma: float, replay: AgentReplay) -> None:
        obs, width, info = replay.obs_layout, replay.action_width, replay.info.width
        step = obs.size * np.dtype(obs.dtype).itemsize + 4 * (width + info) + 8
        what = f"Keeping {n_step:,} steps of {rows:,} environments"
        require_memory(rows * n_step * step, what, "Lower n_step.")
        super().__init__(rows, n_step)
        self._return, self._replay = NStepReturn(gamma, n_step), replay
        self._obs: np.ndarray = np.zeros((rows, n_step, obs.size), obs.dtype)
        self._actions = np.zeros((rows, n_step, width), np.float32)
        self._rewards = np.zeros((rows, n_step))
        self._info = np.zeros((rows, info, n_step), np.float32)
        self._oldest = np.zeros(rows, np.int64)

    def push(
        self, row: int, obs: np.ndarray, action: np.ndarray, reward: float, info: np.ndarray
    ) -> None:
        at = (self._oldest[row] + self.lengths[row]) % self.longest
        self._obs[row, at], self._actions[row, at], self._rewards[row, at] = obs, action, reward
        for column in range(len(info)):
            self._info[row, column, at] = info[column]
        self.lengths[row] += 1

    def oldest_reward(self, row: int) -> float:
        return self._rewards[row, self._oldest[row]]

    def pop(self, row: int, next_obs: np.ndarray, allowed: np.ndarray, terminated: bool) -> int:
        """Put the transition from the oldest step to `next_obs` into replay. Return its number."""
        replay, at, steps = self._replay, self._oldest[row], self.lengths[row]
        self._oldest[row], self.lengths[row] = (at + 1) % self.longest, steps - 1
        reward, discount = self._return.of(self._rewards[row], at, steps), self._return.discounts
        obs, action = self._obs[row, at], self._actions[row, at]
        number = replay.put(obs, action, reward, next_obs, allowed, terminated, discount[steps])
        for column in range(len(self._info[row])):
            total = self._return.of(self._info[row, column], at, steps)
            replay.columns.info[number % replay.capacity, column] = total
        return number

    def _places(self) -> tuple[Any, ...]:
        """A row at a time, and the oldest first."""
        rows, ages = super()._places()
        return rows, (self._oldest[rows] + ages) % self.longest

    def _arrays(self) -> dict[str, np.ndarray]:
        info = self._info.swapaxes(1, 2)
        return {"obs": self._obs, "actions": self._actions, "rewards": self._rewards, "info": info}
