"""`auto` on Pendulum with its velocity hidden: by itself, with a GRU, and with no memory."""

import tempfile
from typing import Any

import gymnasium
from gymnasium.wrappers import TransformObservation

from rl_training import Auto

STEPS, EPISODES, SEEDS = 15_000, 50, range(3)


def angle_only() -> gymnasium.Env:
    space = gymnasium.spaces.Box(-1, 1, (2,))
    return TransformObservation(gymnasium.make("Pendulum-v1"), lambda obs: obs[:2], space)


def score(settings: dict[str, Any], seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = {"seed": seed, "threads": 1, "eval_interval": 0, "output_dir": folder}
        (model := Auto(env=angle_only, algo_kwargs=settings, **run)).learn(STEPS)
        return model.evaluate(num_episodes=EPISODES, seed=10_000)["eval_return_mean"]


if __name__ == "__main__":
    for settings in ({}, {"recurrent": "gru"}, {"history": 0}):
        print(settings, *(f"{score(settings, seed):.0f}" for seed in SEEDS), flush=True)
