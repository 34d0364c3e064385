"""Plain algorithms on CartPole and Pendulum in other units: `python -m benchmarks.units`.

Each run has default settings. Its score is the best checkpoint's over 30 fresh episodes, in the
task's usual units. `papers` is the unscaled task with `normalize_obs` and `normalize_reward` off.
"""

import argparse
import functools
import statistics
import tempfile
from typing import Any

import gymnasium
import numpy as np

import rl_training

TASKS = {"dqn": ("CartPole-v1", 50_000), "c51": ("CartPole-v1", 50_000)}
TASKS |= {"td3": ("Pendulum-v1", 15_000), "sac": ("Pendulum-v1", 15_000)}
# A factor for each feature, repeated as needed, and one for the rewards.
UNITS = {name: ([1.0], 1.0) for name in ("papers", "1")}
UNITS |= {f"{x:g}": ([x], x) for x in (1e-4, 1e-2, 1e-1, 1e1, 1e2, 1e5)}
UNITS |= {"mixed": ([1e5, 1e-4, 1.0], 1e-4), "inverse": ([1e-4], 1e5)}


class InUnits(gymnasium.Wrapper):
    def __init__(self, env_id: str, features: list[float], reward: float) -> None:
        super().__init__(gymnasium.make(env_id))
        shape = self.env.observation_space.shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape)
        self._features, self._reward = np.resize(np.float32(features), shape), reward

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        return obs * self._features, info

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        return obs * self._features, reward * self._reward, *rest


def score(algo: str, units: str, seed: int) -> float:
    (env_id, steps), (features, reward) = TASKS[algo], UNITS[units]
    env = functools.partial(InUnits, env_id, features, reward)
    keys = dict.fromkeys(["normalize_obs", "normalize_reward"] * (units == "papers"), False)
    with tempfile.TemporaryDirectory() as folder:
        model = rl_training.ManagedAlgorithm(
            algo=algo, env=env, seed=seed, threads=1, output_dir=folder, algo_kwargs=keys
        )
        best = rl_training.load(model.learn(steps).best_checkpoint_path, env=env)
        return best.evaluate(num_episodes=30, seed=0)["eval_return_mean"] / reward


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--units", nargs="+", default=list(UNITS), choices=UNITS)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for algo in arguments.algos:
        for units in arguments.units:
            scores = [score(algo, units, seed) for seed in range(arguments.seeds)]
            each = " ".join(f"{x:.0f}" for x in scores)
            print(f"{algo} in units {units}: {statistics.fmean(scores):.0f} ({each})", flush=True)
