"""Seconds to 90% success on the bit-flipping task of Andrychowicz et al. (2017), with hindsight.

python -m benchmarks.bit_flipping ours
.venv-bench/sb3/bin/python -m benchmarks.bit_flipping sb3
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

BITS, INTERVAL = 15, 2_000
SHARED = {"gamma": 0.9, "learning_rate": 2e-3, "batch_size": 128, "learning_starts": 500}
SHARED |= {"target_update_interval": 100}
EPSILON, HIDDEN = 0.2, [256]

Learner = tuple[Callable[[int], object], Callable[[Any], Any]]  # learn up to a step, and predict


class BitFlipping(gymnasium.Env):
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.MultiBinary(BITS))
    )
    action_space = spaces.Discrete(BITS)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -(achieved != desired).any(-1).astype(np.float32)

    def _observe(self) -> dict[str, np.ndarray]:
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._observe(), reward, not reward, self.steps == BITS, {}


def ours(seed: int, folder: str, hindsight: bool = True) -> Learner:
    from rl_training import DQN

    keys = {"hidden_sizes": HIDDEN, "epsilon_start": EPSILON, "epsilon_end": EPSILON, **SHARED}
    keys |= {"hindsight": hindsight, "buffer_capacity": 500_000}
    run = {"seed": seed, "threads": 1, "eval_interval": 0, "output_dir": folder}
    model = DQN(env=BitFlipping, algo_kwargs=keys, **run)
    return model.learn, model.predict


def plain(seed: int, folder: str) -> Learner:
    return ours(seed, folder, hindsight=False)


def sb3(seed: int, folder: str) -> Learner:
    import torch
    from stable_baselines3 import DQN, HerReplayBuffer

    torch.set_num_threads(1)
    keys = {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON, **SHARED}
    keys |= {"train_freq": 1, "buffer_size": 100_000, "policy_kwargs": {"net_arch": HIDDEN}}
    model = DQN(
        "MultiInputPolicy", BitFlipping(), replay_buffer_class=HerReplayBuffer, seed=seed, **keys
    )
    return (
        lambda step: model.learn(step - model.num_timesteps, reset_num_timesteps=False),
        lambda obs: model.predict(obs, deterministic=True)[0],
    )


def success_rate(predict: Callable[[Any], Any]) -> float:
    env, successes = BitFlipping(), 0
    for seed in range(100):
        obs, reached, cut = env.reset(seed=seed)[0], False, False
        while not (reached or cut):
            obs, _, reached, cut, _ = env.step(predict(obs))
        successes += reached
    return successes / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", choices=["ours", "plain", "sb3"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-steps", type=int, default=30_000)
    options, seconds = parser.parse_args(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        learn, predict = globals()[options.library](options.seed, folder)
        for step in range(INTERVAL, options.most_steps + 1, INTERVAL):
            start = time.process_time()
            learn(step)
            seconds += time.process_time() - start
            if (rate := success_rate(predict)) >= 0.9:
                break
    print(f"{options.library}: {rate:.0%} after {step:,} steps and {seconds:.1f} CPU seconds")


if __name__ == "__main__":
    main()
