"""The steps of N running episodes, kept until hindsight can tell what each went on to achieve."""

import numpy as np

from rl_training.compiler.scalar.methods import counters
from rl_training.machine import require_memory
from rl_training.replay.pending import PendingSteps
from rl_training.replay.replay import AgentReplay

LONGEST = 1_000  # a longer episode is relabelled in pieces of this many steps
ROW, TERMINATED = range(2)


class Trajectories(PendingSteps):
    """`obs` has the observation after the last step too. Its methods are compiled."""

    def __init__(self, rows: int, replay: AgentReplay) -> None:
        super().__init__(rows, LONGEST)
        obs, shape = replay.obs_layout, (rows, LONGEST + 1)
        step = obs.size * np.dtype(obs.dtype).itemsize + replay.choices
        step += 4 * (replay.action_width + replay.info.width)
        what = f"Hindsight for {rows:,} environments"
        require_memory(rows * LONGEST * step, what, "Lower num_envs.")
        self.obs: np.ndarray = np.zeros((*shape, obs.size), obs.dtype)
        self.actions = np.zeros((*shape, replay.action_width), np.float32)
        self.rewards = np.zeros(shape)
        self.allowed = np.zeros((*shape, replay.choices), bool)  # after each step
        self.info = np.zeros((*shape, replay.info.width), np.float32)
        self.finished = counters(2)  # the row of the last step, and whether that terminated

    def push(
        self, row: int, obs: np.ndarray, action: np.ndarray, reward: float, info: np.ndarray
    ) -> None:
        time = self.lengths[row]
        self.obs[row, time], self.actions[row, time] = obs, action
        self.rewards[row, time], self.info[row, time] = reward, info

    def arrive(
        self, row: int, obs: np.ndarray, allowed: np.ndarray, terminated: bool, ended: bool
    ) -> bool:
        """Complete the step that was pushed, and say whether that finishes a trajectory."""
        time = self.lengths[row]
        self.obs[row, time + 1], self.allowed[row, time] = obs, allowed
        self.lengths[row] = time + 1
        self.finished[ROW], self.finished[TERMINATED] = row, terminated
        return terminated or ended or time + 1 == LONGEST

    def _arrays(self) -> dict[str, np.ndarray]:
        """A step's `obs` is written again with the next one, so the last need not be saved."""
        return {k: getattr(self, k) for k in ("obs", "actions", "rewards", "allowed", "info")}
