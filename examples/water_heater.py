"""A plant in SI units, and the PI controller that runs it today. In this folder:

rl-training train auto water_heater:WaterHeater-v0 --total-timesteps 20000
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rl_training import Auto

POWER = 30_000.0  # W, at most
HEAT_CAPACITY = 4_186.0  # J / (kg K)
SECONDS = 10.0  # in a step
COLUMNS = ["water_K", "setpoint_K", "element_W", "flow_kg_s"]


class WaterHeater(gym.Env):
    """Hold a tank at its setpoint while water is drawn. The element takes time to warm up.

    The reward is minus the cost in joules: a tenth of the energy, and 100 kJ for each kelvin of
    error in each step.
    """

    observation_space = gym.spaces.Box(
        np.float32([273, 273, 0, 0]), np.float32([473, 373, POWER, 1])
    )
    action_space = gym.spaces.Box(0, POWER, (1,))

    def __init__(self, mass: float = 40.0, lag: float = 40.0, inlet: float = 285.0) -> None:
        self.mass, self.lag, self.inlet = mass, lag, inlet  # kg, s, K

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.setpoint = self.np_random.uniform(318, 333)
        self.water = self.setpoint + self.np_random.uniform(-10, 5)
        self.element, self.flow = 0.0, self.np_random.uniform(0.02, 0.1)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        power = float(action[0])
        self.element += (power - self.element) * SECONDS / self.lag
        drawn = self.flow * HEAT_CAPACITY * (self.water - self.inlet)
        self.water += (self.element - drawn) * SECONDS / (self.mass * HEAT_CAPACITY)
        if self.np_random.random() < 0.05:
            self.flow = self.np_random.uniform(0.02, 0.1)
        error, energy = abs(self.water - self.setpoint), power * SECONDS
        info = {"energy": energy, "error": error, "is_success": error < 0.5}
        return self._observe(), -1e5 * error - 0.1 * energy, False, False, info

    def _observe(self) -> np.ndarray:
        return np.float32([self.water, self.setpoint, self.element, self.flow])


gym.register("WaterHeater-v0", WaterHeater, max_episode_steps=100)


class PI:
    """Its gains are the best of a grid. The integral rests while the power is at a limit."""

    def __init__(self, gain: float = 60_000.0, integral_time: float = 120.0) -> None:
        self.gain, self.integral_time = gain, integral_time  # W / K, s
        self.reset()

    def reset(self) -> None:
        self.integral = POWER / 3

    def __call__(self, obs: np.ndarray) -> list[float]:
        error = float(obs[1] - obs[0])
        power = self.integral + self.gain * error
        if 0 < power < POWER:
            self.integral += self.gain * error * SECONDS / self.integral_time
        return [min(max(power, 0), POWER)]


def write_logs(path: str | Path, episodes: int = 200, noise: float = 6_000.0) -> None:
    """What the plant would have logged under the controller, with noise on its power."""
    env, controller, rng = gym.make("WaterHeater-v0"), PI(), np.random.default_rng(0)
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", *COLUMNS, "power_W", "reward"])
        for episode in range(episodes):
            obs, truncated = env.reset(seed=episode)[0], False
            controller.reset()
            while not truncated:
                power = np.clip(controller(obs) + rng.normal(0, noise, 1), 0, POWER)
                following, reward, _, truncated, _ = env.step(power)
                table.writerow([episode, *obs, power[0], reward])
                obs = following


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn the heater with auto, beside its PI.")
    parser.add_argument("--total-timesteps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", default="runs")
    measures: dict[str, Any] = {"info_keys": {"energy": "sum", "error": "mean"}}
    model = Auto(env_id="WaterHeater-v0", **measures, **vars(parser.parse_args()))
    model.add_baseline("PI", PI())
    print(f"run_dir={model.learn().run_dir}")
    for name, policy in (("auto", None), ("PI", PI())):
        print(name, model.evaluate(num_episodes=50, seed=0, policy=policy))
