"""TD3+BC's and IQL's scores beside d3rlpy's, on the logs of a half-trained policy.

make .venv-bench/d3rlpy/installed && python -m benchmarks.offline_scores Hopper-v5

The logs stay in --folder, for later calls.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
import torch

from benchmarks.measuring import print_header, print_row
from benchmarks.offline import theirs
from rl_training import Auto, ManagedAlgorithm

MEDIUM = {"HalfCheetah-v5": 4_000, "Hopper-v5": 1_200}  # about a third of a trained agent's return
_PLAIN = {"embedding_size": 0, "critic_activation": "relu", "normalize_tails": False}
_RECORDING = {
    "HalfCheetah-v5": _PLAIN | {"n_step": 1, "initial_temperature": 0.3, "noise_repeat": 1}
}
ROWS, EPISODES = 100_000, 10
_COLUMNS = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")


def record(env_id: str, path: Path) -> None:
    """Train `auto` to a medium score, and log it with its exploration noise."""
    with tempfile.TemporaryDirectory() as folder:
        keys = {"stop_return": MEDIUM[env_id], "eval_interval": 2_500, "eval_episodes": 3}
        run = {"algo_kwargs": _RECORDING.get(env_id, {}), "seed": 100, "output_dir": folder}
        model = Auto(env_id=env_id, threads=1, **run, **keys)
        if (score := model.learn(150_000).metrics["eval_return_mean"]) < MEDIUM[env_id]:
            raise SystemExit(f"The policy to record reached only {score:.0f}.")
    env, rows = gymnasium.make(env_id), []
    obs = env.reset(seed=0)[0]
    for row in range(1, ROWS + 1):
        action = model.predict(obs, deterministic=False)
        following, reward, terminated, truncated, _ = env.step(action)
        truncated = not terminated and (truncated or row == ROWS)
        rows.append((np.float32(obs), action, reward, np.float32(following), terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else following
    np.savez(path, **dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True)))


def _their_policy(algo: str, logs: Path, updates: int, seed: int) -> Callable:
    with tempfile.TemporaryDirectory() as folder:
        theirs(algo, logs, updates // 2, 1, str(seed), file := f"{folder}/policy.pt")
        network = torch.jit.load(file)
    return lambda obs: network(torch.tensor(obs, dtype=torch.float32)[None])[0].detach().numpy()


def scores(algo: str, env_id: str, logs: Path, updates: int, seed: int) -> list[float]:
    """Ours and d3rlpy's, each at its defaults, on the same episodes."""
    keys = {"offline_updates": updates, "total_timesteps": 0, "eval_interval": 0, "threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        model = ManagedAlgorithm(
            algo=algo, env_id=env_id, dataset=logs, seed=seed, output_dir=folder, **keys
        )
        model.learn()
        return [
            model.evaluate(num_episodes=EPISODES, seed=10_000, policy=policy)["eval_return_mean"]
            for policy in (None, _their_policy(algo, logs, updates, seed))
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("env_id", choices=MEDIUM)
    parser.add_argument("--algos", nargs="*", default=["td3_bc", "iql"])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--folder", type=Path, default=Path("runs/medium"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (logs := options.folder / f"{options.env_id}.npz").exists():
        record(options.env_id, logs)
    with np.load(logs) as data:
        episodes = (data["terminated"] | data["truncated"]).sum()
        print(
            f"{options.env_id}: the logged episodes score {data['rewards'].sum() / episodes:.0f}."
        )
    print_header(["Algorithm", "Seed", "rl-training", "d3rlpy"])
    for algo in options.algos:
        for seed in options.seeds:
            found = scores(algo, options.env_id, logs, options.updates, seed)
            print_row([algo, str(seed), *(f"{score:.0f}" for score in found)])


if __name__ == "__main__":
    main()
