"""Updates a second of TD3+BC and IQL beside d3rlpy's, at 256x256 with HalfCheetah's sizes.

make .venv-bench/d3rlpy/installed && python -m benchmarks.offline
"""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import ROOT, print_header, print_row
from rl_training import ManagedAlgorithm
from rl_training.machine import cpu_name

_ROWS, _UPDATES, _REPEATS = 20_000, 100, 3


def write_logs(path: Path) -> None:
    rng = np.random.default_rng(0)
    obs, ends = rng.standard_normal((_ROWS + 1, 17), np.float32), np.arange(_ROWS) % 1_000 == 999
    actions, rewards = rng.uniform(-1, 1, (_ROWS, 6)), rng.random(_ROWS, np.float32)
    steps = {"obs": obs[:-1], "actions": np.float32(actions), "rewards": rewards}
    np.savez(path, **steps, next_obs=obs[1:], terminated=np.zeros_like(ends), truncated=ends)


def ours(algo: str, path: Path) -> float:
    agent = ManagedAlgorithm(algo=algo, dataset=path, device="cpu").agent
    agent.update(_UPDATES)
    start = time.perf_counter()
    agent.update(3 * _UPDATES)
    return 3 * _UPDATES / (time.perf_counter() - start)


def theirs(algo: str, path: Path, updates: int, threads: int, *more: str) -> float:
    command = [ROOT / ".venv-bench/d3rlpy/bin/python", "-m", "benchmarks.libraries.d3rlpy"]
    command += [algo, path, str(updates), str(threads), *more]
    return float(subprocess.check_output(command, cwd=ROOT, text=True).split()[-1])


def main() -> None:
    print(cpu_name())
    print_header(["Algorithm", "rl-training", "d3rlpy", "Its threads", "Ratio"])
    with tempfile.TemporaryDirectory() as folder:
        write_logs(path := Path(folder) / "logs.npz")
        for algo in ("td3_bc", "iql"):
            threads = max((1, 2), key=lambda count: theirs(algo, path, _UPDATES, count))
            turns = [
                (ours(algo, path), theirs(algo, path, _UPDATES, threads)) for _ in range(_REPEATS)
            ]
            own, peer = map(statistics.median, zip(*turns, strict=True))
            print_row([algo, f"{own:.0f}", f"{peer:.0f}", str(threads), f"{own / peer:.1f}x"])


if __name__ == "__main__":
    main()
