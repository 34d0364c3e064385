"""A long run of V or VT: what it learns, its memory, and its resume after Ctrl-C and SIGKILL."""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import rl_training
from benchmarks.kills import outcome
from benchmarks.libraries.managed import environment_for, settings_for
from benchmarks.replay_cost import resident_megabytes
from benchmarks.workloads import WORKLOADS

STEPS = {"V": 20_000_000, "VT": 100_000_000}
LINES, GOAL = 40, 475


class Report(rl_training.Callback):
    def __init__(self) -> None:
        self.reached: int | None = None
        self.best = 0.0
        self.megabytes: list[float] = []

    def on_eval(self, model: Any, metrics: dict[str, float]) -> None:
        self.megabytes.append(resident_megabytes())
        self.best = max(self.best, metrics["eval_return_mean"])
        if self.reached is None and metrics["eval_return_mean"] >= GOAL:
            self.reached = int(metrics["total_steps"])


def train(name: str, folder: Path, seed: int, report: Report | None = None) -> Path:
    workload, interval = WORKLOADS[name], STEPS[name] // LINES
    model = rl_training.DQN(
        **environment_for(workload),
        seed=seed,
        device="cpu",
        total_timesteps=STEPS[name],
        log_interval=interval,
        eval_interval=interval,
        eval_episodes=30,
        checkpoint_interval=1_234_567,
        output_dir=folder,
        algo_kwargs=settings_for(workload),
    )
    return model.learn(callbacks=report).run_dir


def go_on(name: str, folder: Path, seed: int) -> None:
    try:
        if folder.exists():
            rl_training.load(next(folder.iterdir())).learn()
        else:
            train(name, folder, seed)
    except KeyboardInterrupt:
        os._exit(1)  # at once, because unloading torch is no part of the answer to Ctrl-C


def stopped(name: str, folder: Path, seed: int, line: int, number: int) -> float:
    """Sends a signal soon after that line of metrics, and gives the seconds until the exit."""
    process = multiprocessing.get_context("spawn").Process(target=go_on, args=(name, folder, seed))
    process.start()
    while not any(path.read_text().count("\n") >= line for path in folder.glob("*/metrics.jsonl")):
        time.sleep(0.05)
    time.sleep(0.1)
    assert process.pid is not None
    sent = time.perf_counter()
    os.kill(process.pid, number)
    process.join()
    return time.perf_counter() - sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="?", default=1)
    parser.add_argument("--workload", choices=STEPS, default="V")
    options = parser.parse_args()
    name, interval = options.workload, STEPS[options.workload] // LINES
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            whole, broken = (
                train(name, Path(scratch, "whole"), seed, report := Report()),
                Path(scratch, "broken"),
            )
            print(
                f"Seed {seed}: {GOAL} first reached at step {report.reached}, best mean "
                f"{report.best:.0f}. Resident: {report.megabytes[1]:.0f} MB at step "
                f"{2 * interval:,}, and {report.megabytes[-1]:.0f} MB at {STEPS[name]:,}.",
                flush=True,
            )
            seconds = stopped(name, broken, seed, 10, signal.SIGINT)
            stopped(name, broken, seed, 20, signal.SIGKILL)
            go_on(name, broken, seed)
            print(
                f"It had saved and stopped {seconds:.2f} seconds after Ctrl-C. "
                f"Resumed bit for bit: {outcome(whole) == outcome(next(broken.iterdir()))}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
