"""Train shipped configs from the command line, and score each best checkpoint on fresh episodes."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rl_training

CONFIGS = Path(__file__).parent.parent / "configs"
QUICK = [
    "dqn/cartpole",
    "n_step_dqn/cartpole",
    "c51/cartpole",
    "c51/acrobot",
    "rainbow/cartpole",
    "qr_dqn/cartpole",
]
QUICK += ["td3/pendulum", "td3/pendulum_categorical", "ddpg/pendulum", "sac/pendulum"]


def score(config: str, seed: int, episodes: int, sets: list[str]) -> tuple[float, int, float]:
    """The score, the steps taken, and the seconds of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rl_training", "train", "--output-dir", folder]
        command += ["--config", str(CONFIGS / f"{config}.yaml")]
        command += [f"--set={assignment}" for assignment in (f"seed={seed}", *sets)]
        start = time.perf_counter()
        out = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds = time.perf_counter() - start
        values = dict(line.split("=", 1) for line in out.splitlines())
        best = rl_training.load(values["best_checkpoint_path"])
        mean = best.evaluate(num_episodes=episodes, seed=0)["eval_return_mean"]
    return mean, json.loads(values["metrics"])["total_steps"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=QUICK)
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    print("| Config | Score of each seed | Steps | Seconds |\n|---|---|---|---|")
    for config in options.configs:
        runs = [score(config, seed, options.episodes, options.set) for seed in range(options.seeds)]
        scores, steps, seconds = zip(*runs, strict=True)
        print(
            f"| `{config}` | {', '.join(f'{value:.4g}' for value in scores)} "
            f"| {min(steps):,} to {max(steps):,} | {min(seconds):.0f} to {max(seconds):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
