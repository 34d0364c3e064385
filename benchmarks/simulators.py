"""Slow simulators on a Ray cluster: steps a second with 16 of them, against one.

python -m benchmarks.simulators ADDRESS
"""

import json
import subprocess
import sys
import tempfile
import time
from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

from benchmarks.measuring import ROOT

_SECONDS_PER_STEP, _ROUNDS = 0.05, 100


class SlowCartPole(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(_SECONDS_PER_STEP)
        return super().step(action)


def speed(address: str, simulators: int) -> float:
    """Over the second half of a DQN run that updates on every step."""
    steps = simulators * _ROUNDS
    keys = {"num_envs": simulators, "total_timesteps": 2 * steps, "log_interval": steps}
    keys |= {"eval_interval": 0, "algo_kwargs.learning_starts": steps // 2}
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["dqn", "benchmarks.simulators:SlowCartPole-v0", "--ray", address]
        arguments += ["--run-dir", folder, *(f"--set={key}={value}" for key, value in keys.items())]
        command = [sys.executable, "-m", "rl_training", "train", *arguments]
        lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return json.loads(lines[-1].partition("=")[2])["steps_per_second"]


if __name__ == "__main__":
    one, many = (speed(sys.argv[1], count) for count in (1, 16))
    print(f"One: {one:.1f} steps/s. 16: {many:.1f} steps/s, which is {many / one:.1f}x.")
else:
    gymnasium.register("SlowCartPole-v0", f"{__name__}:SlowCartPole", max_episode_steps=500)
