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
            self.gate.with_name(f"waiting-{os.getpid()}").write_text(os.getenv("TEST_NODE", ""))
            while not self.gate.exists():
                time.sleep(0.01)
        return super().step(action)


gym.register("Gated-v0", Gated, max_episode_steps=10)
