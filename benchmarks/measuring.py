"""Timed runs of a library on a workload, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import rl_training
from rl_training.machine import usable_cores

ROOT = Path(__file__).parent.parent
BRIEFLY = 0.1  # seconds, for a run whose speed is not used
REJAX_REPLAYS = (1_000, 10_000)
# Where the libraries, and each version of this one, keep compiled code.
_CACHE_VARIABLES = ("RL_TRAINING_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR")

Figures = dict[str, float]


@dataclass(frozen=True)
class Contender:
    """By default, the rl-training that this process has imported."""

    library: str  # a module of benchmarks.libraries
    workload: str
    cache: Path  # for compiled code, so the first run with an empty one is cold
    threads: int = 0  # with 0, the library chooses
    replay: int = 0  # with 0, the workload's capacity
    venv: Path = Path(sys.prefix)
    source: Path | None = Path(rl_training.__file__).parent.parent  # goes on PYTHONPATH


def measure(contender: Contender, seconds: float) -> Figures:
    library, workload, cache = contender.library, contender.workload, str(contender.cache)
    contender.cache.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(str(folder) for folder in (ROOT, contender.source) if folder)
    variables = os.environ | {"PYTHONPATH": path} | dict.fromkeys(_CACHE_VARIABLES, cache)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile every module
    if library == "rltools":
        variables["LD_LIBRARY_PATH"] = str(contender.venv / "lib")
        variables["MKL_NUM_THREADS"] = str(contender.threads)
    if contender.threads == 1:  # for the peers on JAX, which otherwise uses every core
        variables["XLA_FLAGS"] = (
            f"{variables.get('XLA_FLAGS', '')} --xla_cpu_multi_thread_eigen=false".strip()
        )
    arguments = [library, workload, contender.threads, seconds, time.time(), contender.replay]
    command = [contender.venv / "bin/python", "-m", "benchmarks.stopwatch", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if result.returncode:
        problem = f"{library} in {contender.venv} failed on workload {workload}"
        sys.exit(f"{problem}:\n{result.stdout}{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def fill_bytecode_cache(workload: str) -> None:
    """Python compiles a module on its first import, which a cold run would take for our work."""
    with tempfile.TemporaryDirectory() as cache:
        measure(Contender("managed", workload, Path(cache)), BRIEFLY)


def at_its_best(
    contender: Contender, seconds: float, bfloat16: bool = False
) -> tuple[Contender, Figures]:
    """Try each thread count once. Also returns the first try, which is the cold run.

    rejax slows as its replay grows, so it is also tried with smaller ones. With `bfloat16`, SB3
    is also tried in that precision.
    """
    counts = sorted({1, min(2, usable_cores()), usable_cores()})
    sizes = REJAX_REPLAYS if contender.library == "rejax" else (0,)
    choices = [replace(contender, threads=n, replay=size) for size in sizes for n in counts]
    if bfloat16 and contender.library == "sb3":
        choices += [replace(choice, library="sb3_autocast") for choice in choices]
    tries = {choice: measure(choice, seconds) for choice in choices}
    return max(choices, key=lambda one: tries[one]["steps_per_second"]), tries[choices[0]]


def interleave(
    contenders: dict[str, Contender], repeats: int, seconds: float
) -> dict[str, list[Figures]]:
    """Runs take turns, so that a slow minute hits all alike."""
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            runs[name].append(measure(contender, seconds))
    return runs


def median(runs: list[Figures], figure: str = "steps_per_second") -> float:
    return statistics.median(run[figure] for run in runs)


def speed_with_range(runs: list[Figures]) -> str:
    rates = [run["steps_per_second"] for run in runs]
    digits = 1 if max(rates) < 100 else 0
    return f"{median(runs):,.{digits}f} ({min(rates):,.{digits}f} to {max(rates):,.{digits}f})"


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(columns: list[str]) -> None:
    print_row(columns)
    print("|---" * len(columns) + "|")
