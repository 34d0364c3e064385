"""Steps per second beside the peers, in one run. `make bench` installs them and calls this."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from rl_training.machine import cpu_name, usable_cores

ROOT = Path(__file__).parent.parent
OURS = "managed"


def measure(library: str, workload: str, threads: int, seconds: float) -> dict[str, float]:
    python = sys.executable if library == OURS else ROOT / ".venv-bench" / library / "bin/python"
    command = [python, "-m", "benchmarks.stopwatch", library, workload, threads, seconds]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        sys.exit(f"{library} failed on workload {workload}:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def compare(name: str, repeats: int, seconds: float) -> None:
    """Ours chooses its own thread count. A peer runs at each count, and its best is reported."""
    workload = WORKLOADS[name]
    counts = sorted({1, min(2, usable_cores()), usable_cores()})
    entries = [(OURS, 0), *((peer, threads) for peer in workload.peers for threads in counts)]
    rates: dict[tuple[str, int], list[float]] = {entry: [] for entry in entries}
    for _ in range(repeats):  # interleaved, so that a slow minute hits all alike
        for library, threads in entries:
            rate = measure(library, name, threads, seconds)["steps_per_second"]
            rates[library, threads].append(rate)

    def cell(entry: tuple[str, int]) -> str:
        found = rates[entry]
        return f"{statistics.median(found):,.0f} ({min(found):,.0f} to {max(found):,.0f})"

    for peer in workload.peers:
        best = max(((peer, n) for n in counts), key=lambda entry: statistics.median(rates[entry]))
        ratio = statistics.median(rates[OURS, 0]) / statistics.median(rates[best])
        row = [f"{name}: {workload.title}", cell((OURS, 0)), f"{peer} ({best[1]})", cell(best)]
        print("|", " | ".join([*row, f"{ratio:.1f}x"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    print(f"{cpu_name()}, {usable_cores()} cores. Steps per second: median (range).\n")
    print(
        "| Workload | rl-training | Peer (threads) | Peer's speed | Ratio |\n|---|---|---|---|---|"
    )
    for name in options.workloads:
        compare(name, options.repeats, options.seconds)


if __name__ == "__main__":
    main()
