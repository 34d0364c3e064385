"""Workload V for 20 million steps: what it learns, its memory, and its resume after SIGKILL."""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import rl_training
from benchmarks.kills import outcome
from benchmarks.libraries.managed import settings_for
from benchmarks.replay_cost import resident_megabytes
from benchmarks.workloads import WORKLOADS

STEPS, INTERVAL, GOAL = 20_000_000, 500_000, 475


class Report(rl_training.Callback):
    def __init__(self) -> None:
        self.reached: int | None = None
        self.megabytes: list[float] = []

    def on_eval(self, model: Any, metrics: dict[str, float]) -> None:
        self.megabytes.append(resident_megabytes())
        if self.reached is None and metrics["eval_return_mean"] >= GOAL:
            self.reached = int(metrics["total_steps"])


def train(folder: Path, seed: int, callback: Report | None = None) -> rl_training.TrainResult:
    workload = WORKLOADS["V"]
    model = rl_training.DQN(
        env_id=workload.env_id,
        vectorized=True,
        num_envs=workload.num_envs,
        seed=seed,
        device="cpu",
        total_timesteps=STEPS,
        log_interval=INTERVAL,
        eval_interval=INTERVAL,
        eval_episodes=30,
        checkpoint_interval=1_234_567,
        output_dir=folder,
        algo_kwargs=settings_for(workload),
    )
    return model.learn(callbacks=callback)


def resumed_after_a_kill(folder: Path, seed: int) -> Path:
    process = multiprocessing.get_context("spawn").Process(target=train, args=(folder, seed))
    process.start()
    while not any(path.read_text().count("\n") > 20 for path in folder.glob("*/metrics.jsonl")):
        time.sleep(0.05)
    process.kill()
    process.join()
    return rl_training.load(next(folder.iterdir())).learn().run_dir


def main() -> None:
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        with tempfile.TemporaryDirectory() as scratch:
            whole = train(Path(scratch, "whole"), seed, report := Report())
            resumed = resumed_after_a_kill(Path(scratch, "killed"), seed)
            print(
                f"Seed {seed}: {GOAL} first reached at step {report.reached}, best mean "
                f"{whole.metrics['best_eval_return']:.0f}. Resident: {report.megabytes[1]:.0f} MB "
                f"at 1M steps, {report.megabytes[-1]:.0f} MB at 20M. Resumed bit for bit: "
                f"{outcome(whole.run_dir) == outcome(resumed)}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
