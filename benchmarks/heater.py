"""`auto` on examples/water_heater.py: online, in other units, from logs, and with init_from."""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward

from examples.water_heater import COLUMNS, PI, write_logs
from rl_training import Auto, Callback

STEPS, OFFLINE_UPDATES = 10_000, 10_000
CHANGED = {"mass": 48.0, "lag": 48.0}  # by a fifth


def score(model: Auto, policy: Any = None) -> float:
    """In MJ, on 50 fresh episodes."""
    return model.evaluate(num_episodes=50, seed=10_000, policy=policy)["eval_return_mean"] / 1e6


def in_other_units(reward: float) -> gymnasium.Env:
    factors, offsets = np.array([1e-6, 1e6, 1e-3, 1e4]), np.array([-100, 50, 1e4, 3])
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    env = TransformObservation(
        gymnasium.make("WaterHeater-v0"), lambda x: (x + offsets) * factors, space
    )
    return TransformReward(env, lambda value: value * reward)


class Reaching(Callback):
    """Stops at the first evaluation that is as good as `goal`."""

    def __init__(self, goal: float) -> None:
        self._goal = goal

    def on_eval(self, model: Any, metrics: dict[str, float]) -> None:
        if metrics["eval_return_mean"] >= self._goal:
            model.stop()


def figures(seed: int, folder: Path) -> dict[str, float]:
    make = functools.partial(Auto, seed=seed, threads=1, output_dir=folder, eval_interval=0)
    heater = functools.partial(make, env_id="WaterHeater-v0")
    start, model = time.process_time(), heater()
    earlier = model.learn(STEPS).checkpoint_path
    found = {"CPU seconds": time.process_time() - start, "PI": score(model, PI())}
    found["online"] = score(model)
    for factor in (1e-4, 1e4):
        env = functools.partial(in_other_units, factor)
        (model := make(env=env, eval_env=env)).learn(STEPS)
        found[f"other units, rewards x {factor:g}"] = score(model) / factor

    write_logs(logs := folder / "logs.csv")
    rewards = np.loadtxt(logs, delimiter=",", skiprows=1, usecols=-1)
    found["logged"] = 100 * rewards.mean() / 1e6
    dataset = {"path": logs, "obs": COLUMNS, "actions": "power_W"}
    (model := heater(dataset=dataset, offline_updates=OFFLINE_UPDATES, total_timesteps=0)).learn()
    found["offline"] = score(model)

    changed = functools.partial(
        heater, env_kwargs=CHANGED, total_timesteps=STEPS, eval_interval=100
    )
    for name, path in (("fresh", None), ("init_from", earlier)):
        model = changed(init_from=path, eval_episodes=5)
        model.learn(callbacks=Reaching(model.evaluate(policy=PI())["eval_return_mean"]))
        found[f"steps to the PI's score, {name}"] = model.total_steps
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            found = figures(seed, Path(folder))
        print(f"Seed {seed}.", "; ".join(f"{name}: {value:.4g}" for name, value in found.items()))
