"""The CPU time of an update with one limit, over that without, in alternating rounds."""

import functools
import statistics
import tempfile
import time
from typing import Any

import gymnasium

from benchmarks.measuring import print_header, print_row
from rl_training import ManagedAlgorithm

CASES = [("dqn", "CartPole-v1"), ("auto", "CartPole-v1"), ("td3", "Pendulum-v1")]
CASES += [("auto", "Pendulum-v1")]


class WithCost(gymnasium.Wrapper):
    def __init__(self, env_id: str) -> None:
        super().__init__(gymnasium.make(env_id))

    def step(self, action: Any) -> Any:
        obs, *outcome, _ = self.env.step(action)
        return obs, *outcome, {"cost": float(obs[0] > 0)}


def seconds(model: ManagedAlgorithm) -> float:
    start = time.process_time()
    model.agent.update(300)
    return (time.process_time() - start) / 300


def main() -> None:
    print_header(["Algorithm", "Task", "µs without", "With a limit, over that"])
    for algo, env_id in CASES:
        with tempfile.TemporaryDirectory() as folder:
            keys = {"algo": algo, "env": functools.partial(WithCost, env_id), "threads": 1}
            keys |= {"total_timesteps": 2_000, "output_dir": folder}
            models = [ManagedAlgorithm(**keys, limits=x) for x in ({}, {"cost": 500})]
            for model in models:
                model.learn()
        rounds = [[seconds(model) for model in models] for _ in range(9)]
        free, limited = map(statistics.median, zip(*rounds, strict=True))
        print_row([algo, env_id, f"{1e6 * free:.0f}", f"{limited / free:.2f}"])


if __name__ == "__main__":
    main()
