"""Two runs started together, against the same two one after the other, and the cost of switches."""

import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.libraries.managed import settings_for
from benchmarks.workloads import WORKLOADS
from rl_training import ManagedAlgorithm

STEPS = {"C": 30_000, "D": 3_000}


def model_for(name: str, folder: str, **settings: bool) -> ManagedAlgorithm:
    workload = WORKLOADS[name]
    return ManagedAlgorithm(
        algo=workload.algo,
        env_id=workload.env_id,
        device="cpu",
        eval_interval=0,
        output_dir=folder,
        algo_kwargs=settings_for(workload) | settings,
    )


def seconds_for(name: str, runs: int) -> float:
    """From when all are ready to train until the last has finished, so start-up is left out."""
    command = [sys.executable, "-m", "benchmarks.sharing", name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(command, **pipes) for _ in range(runs)]
    for process in processes:
        process.stdout.readline()
    start = time.perf_counter()
    for process in processes:
        process.stdin.close()
    for process in processes:
        process.stdout.readline()
    seconds = time.perf_counter() - start
    if any([process.wait() for process in processes]):  # noqa: C419 (every one is waited for)
        sys.exit(f"A run of workload {name} failed.")
    return seconds


def priority_cost(folder: str) -> float:
    """The share of workload B's speed that prioritized replay takes."""
    models = [model_for("B", folder, prioritized=prioritized) for prioritized in (False, True)]
    ratios = []
    for total in range(5_000, 60_001, 5_000):
        seconds = []
        for model in models:
            start = time.perf_counter()
            model.learn(total)
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
    return 1 - statistics.median(ratios[1:])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:]:  # one of the runs
            model = model_for(name, folder)
            model.learn(600)
            print("ready", flush=True)
            sys.stdin.read()
            model.learn(600 + STEPS[name])
            print("done", flush=True)
            return
        for name in STEPS:
            apart, together = seconds_for(name, 1) + seconds_for(name, 1), seconds_for(name, 2)
            print(
                f"{name}: together {together:.1f} s, in turn {apart:.1f} s: {together / apart:.2f}x"
            )
        print(f"Prioritized replay costs {priority_cost(folder):.0%} of workload B's speed.")


if __name__ == "__main__":
    main()
