"""A user's own module. Its environment waits at step 90 until the file `gate` exists."""

import os
import time
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class Gated(CartPoleEnv):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.steps = Path(gate), 0

    def step(self, action):
        self.steps += 1
        if self.steps == 90 and not self.gate.exists():
            self.gate.with_name("gpus").write_text(os.getenv("CUDA_VISIBLE_DEVICES", "all"))
            self.gate.with_name(f"waiting-{os.getpid()}").write_text(os.getenv("TEST_NODE", ""))
            while not self.gate.exists():
                time.sleep(0.01)
        return super().step(action)


class Fragile(CartPoleEnv):
    """One process dies in mid-episode, unless the file `mark` exists."""

    def __init__(self, mark):
        super().__init__()
        self.mark, self.steps = Path(mark), 0

    def step(self, action):
        self.steps += 1
        if self.steps == 25 and not self.mark.exists():
            self.mark.touch()
            os._exit(1)
        return super().step(action)


gym.register("Fragile-v0", Fragile, max_episode_steps=10)
gym.register("Gated-v0", Gated, max_episode_steps=10)
