"""Train on an environment of your own.

From Python, pass any function that returns it. From the command line, in this folder:

    rl-training doctor own_environment:Thermostat-v0
    rl-training train td3 own_environment:Thermostat-v0 --total-timesteps 5000
"""

import argparse

import gymnasium as gym
import numpy as np

from rl_training import TD3


class Thermostat(gym.Env):
    """Hold a room at 21 degrees with a heater of 0 to 3 kW."""

    observation_space = gym.spaces.Box(-5, 5, (1,))  # tens of degrees above 21
    action_space = gym.spaces.Box(0, 3, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)  # with all randomness from np_random, runs resume exactly
        self.temperature, self.steps = self.np_random.uniform(12, 28), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.temperature += float(action[0]) - 0.1 * (self.temperature - 8)
        self.steps += 1
        reward = -abs(self.temperature - 21) / 10
        return self._observe(), reward, False, self.steps == 50, {}

    def _observe(self) -> np.ndarray:
        return np.array([(self.temperature - 21) / 10], np.float32)


gym.register("Thermostat-v0", Thermostat, max_episode_steps=50)

parser = argparse.ArgumentParser(description="Train TD3 to run a heater.")
parser.add_argument("--total-timesteps", type=int, default=8_000)
parser.add_argument("--output-dir", default="runs")

if __name__ == "__main__":
    settings = {"hidden_sizes": [64, 64], "gamma": 0.9}
    model = TD3(env=Thermostat, algo_kwargs=settings, **vars(parser.parse_args()))
    print(f"run_dir={model.learn().run_dir}")
    print(f"At 21 degrees it heats with {model.predict([0])[0]:.2f} kW. 1.3 holds the room there.")
