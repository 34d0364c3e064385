"""`auto` on logs that show a better action than the usual one, and on logs that do not.

python -m benchmarks.offline_evidence fifth "cartpole expert" --seeds 0
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import print_header, print_row
from benchmarks.offline_logs import CONTINUOUS, DISCRETE, Choice, Control
from rl_training import Auto

TASKS = DISCRETE | CONTINUOUS


def trained(task: Choice | Control, folder: str, seed: int, updates: int, **keys: Any) -> Auto:
    np.savez(path := Path(folder) / "logs.npz", **task.columns(np.random.default_rng(seed)))
    if isinstance(task, Control):
        keys = {"env": task.make, "eval_env": task.make, "total_timesteps": 0} | keys
    run = {"seed": seed, "threads": 1, "output_dir": folder, "eval_interval": 0}
    model = Auto(dataset=path, offline_updates=updates, **run, **keys)
    model.learn()
    return model


def logged_score(task: Choice | Control, seed: int) -> float:
    logs = task.columns(np.random.default_rng(seed))
    if isinstance(task, Choice):
        return 100 * task.right(logs["obs"], logs["actions"]).mean()
    return logs["rewards"].sum() / (logs["terminated"] | logs["truncated"]).sum() / task.unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=8_000)
    options = parser.parse_args()
    print_header(["Logs", "Logged", "`auto`"])
    for name in options.tasks:
        task, scores = TASKS[name], []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                scores.append(task.score(trained(task, folder, seed, options.updates)))
        logged = np.mean([logged_score(task, seed) for seed in options.seeds])
        print_row([name, f"{logged:.3g}", "; ".join(f"{score:.3g}" for score in scores)])


if __name__ == "__main__":
    main()
