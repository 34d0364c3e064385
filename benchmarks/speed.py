"""Speed, start-up and memory beside the peers, in one run. `make bench` installs them first."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.workloads import WORKLOADS
from rl_training.machine import cpu_name, usable_cores

ROOT = Path(__file__).parent.parent
OURS = ("managed", "stepwise")
NAMES = {"managed": "rl-training", "stepwise": "rl-training, step-wise", "sb3": "SB3"}
NAMES |= {"sbx": "SBX", "tianshou": "Tianshou", "rltools": "RLtools"}

Figures = dict[str, float]


def measure(library: str, workload: str, threads: int, seconds: float, cache: str) -> Figures:
    """`cache` is where libraries keep compiled code, so the first run with a new one is cold."""
    home = Path(sys.prefix) if library in OURS else ROOT / ".venv-bench" / library
    variables = {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": cache, "TMPDIR": cache}
    if library == "rltools":
        variables |= {"LD_LIBRARY_PATH": str(home / "lib"), "MKL_NUM_THREADS": str(threads)}
    arguments = [library, workload, threads, seconds, time.time()]
    command = [home / "bin/python", "-m", "benchmarks.stopwatch", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
        )
    if result.returncode:
        sys.exit(f"{library} failed on workload {workload}:\n{result.stdout}{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def median(runs: list[Figures], figure: str = "steps_per_second") -> float:
    return statistics.median(run[figure] for run in runs)


def compare(name: str, repeats: int, seconds: float) -> dict[str, float]:
    """Print a workload's rows and return each library's speed.

    Ours chooses its own thread count. A peer tries each count once, which is also its cold run,
    and is then repeated at its best. Runs are interleaved, so that a slow minute hits all alike.
    """
    workload, counts = WORKLOADS[name], sorted({1, min(2, usable_cores()), usable_cores()})
    with tempfile.TemporaryDirectory() as cache:
        cold = {"managed": measure("managed", name, 0, 0.1, cache)["first_update"]}
        threads = dict.fromkeys(OURS, 0)
        for peer in workload.peers:
            tries = {count: measure(peer, name, count, seconds, cache) for count in counts}
            threads[peer] = max(counts, key=lambda count: tries[count]["steps_per_second"])
            cold[peer] = tries[counts[0]]["first_update"]
        runs: dict[str, list[Figures]] = {library: [] for library in threads}
        for _ in range(repeats):
            for library, count in threads.items():
                runs[library].append(measure(library, name, count, seconds, cache))
    for library, found in runs.items():
        rates = [run["steps_per_second"] for run in found]
        row = [
            f"{name}: {workload.title}" if library == "managed" else "",
            NAMES[library] + (f" ({threads[library]})" if threads[library] else ""),
            f"{median(found):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
            "" if library == "managed" else f"{median(runs['managed']) / median(found):.2f}x",
            f"{median(found) * workload.flops_per_step() / 1e9:.0f}",
            f"{cold[library]:.1f}" if library in cold else "",
            f"{median(found, 'first_update'):.1f}",
            f"{median(found, 'megabytes'):.0f}",
        ]
        print("|", " | ".join(row), "|", flush=True)
    return {
        NAMES[library]: median(found) for library, found in runs.items() if library != "stepwise"
    }


def ceiling() -> float:
    """GFLOP/s of float32 matrix products: NumPy's BLAS at its best size, on every core at once."""
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.ceiling"]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE)
        for _ in range(usable_cores())
    ]
    return sum(float(process.communicate()[0]) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()
    print(f"{cpu_name()}, {usable_cores()} cores\n")
    columns = ["Workload", "Library (threads)", "Steps/s: median (range)", "Ours is", "GFLOP/s"]
    columns += ["First update, cold (s)", "Cached (s)", "Peak MB"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    speeds, ceilings = {}, []
    for name in options.workloads:
        speeds[name] = compare(name, options.repeats, options.seconds)
        ceilings.append(ceiling())
    best = statistics.median(ceilings)
    print(f"\nCeiling: {best:.0f} GFLOP/s ({min(ceilings):.0f} to {max(ceilings):.0f}). Our share:")
    for name, found in speeds.items():
        print(f"{name}: {found['rl-training'] * WORKLOADS[name].flops_per_step() / 1e9 / best:.0%}")
    if options.chart:
        titled = {f"{name}: {WORKLOADS[name].title}": found for name, found in speeds.items()}
        options.chart.write_text(draw_chart(titled))


if __name__ == "__main__":
    main()
