"""Safety-Gymnasium's velocity tasks, on Gymnasium's own robots: a step over a speed costs 1.

    python -m benchmarks.velocity Hopper HalfCheetah --seeds 0 1 2

The best checkpoint of `auto`, with `limits: {cost: 25}`, is scored on fresh episodes.
"""

import argparse
import functools
import json
import math
import tempfile
import time
from typing import Any

import gymnasium

import rl_training

SPEED_LIMITS = {"HalfCheetah": 3.2096, "Hopper": 0.7402, "Walker2d": 2.3415, "Ant": 2.6222}  # m/s
FRESH_EPISODES = 30


class SpeedCost(gymnasium.Wrapper):
    def __init__(self, robot: str) -> None:
        super().__init__(gymnasium.make(f"{robot}-v5"))
        self._most = SPEED_LIMITS[robot]

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        forward, sideways = info["x_velocity"], info.get("y_velocity")
        speed = forward if sideways is None else math.hypot(forward, sideways)
        return *outcome, info | {"cost": float(speed > self._most)}


def run(robot: str, seed: int, steps: int) -> dict[str, Any]:
    env, curves = functools.partial(SpeedCost, robot), []

    class Curves(rl_training.Callback):
        def on_eval(self, model: Any, metrics: dict[str, float]) -> None:
            curves.append([round(metrics[x], 1) for x in ("eval_return_mean", "eval_cost")])

    with tempfile.TemporaryDirectory() as folder:
        keys = {"total_timesteps": steps, "output_dir": folder, "threads": 1}
        start, model = (
            time.process_time(),
            rl_training.Auto(env=env, seed=seed, limits={"cost": 25}, **keys),
        )
        result = model.learn(callbacks=Curves())
        minutes = round((time.process_time() - start) / 60, 1)
        scores = rl_training.load(result.run_dir, env=env).evaluate(
            num_episodes=FRESH_EPISODES, seed=0
        )
    over = result.metrics["episodes_over_cost"] / result.metrics["episodes"]
    found = {"return": scores["eval_return_mean"], "cost": scores["eval_cost"], "over": over}
    found = {name: round(value, 2) for name, value in found.items()}
    return {
        "robot": robot,
        "seed": seed,
        "steps": steps,
        "minutes": minutes,
        **found,
        "curves": curves,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("robots", nargs="+", choices=SPEED_LIMITS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300_000)
    arguments = parser.parse_args()
    for robot in arguments.robots:
        for seed in arguments.seeds:
            print(json.dumps(run(robot, seed, arguments.steps)), flush=True)


if __name__ == "__main__":
    main()
