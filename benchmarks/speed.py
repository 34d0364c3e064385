"""Speed, start-up and memory beside the peers, in one run. `make bench` installs them first."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.baseline import Baseline, find_baseline
from benchmarks.measuring import (
    BRIEFLY,
    ROOT,
    Contender,
    Figures,
    at_its_best,
    fill_bytecode_cache,
    interleave,
    measure,
    median,
    print_header,
    print_row,
    speed_with_range,
)
from benchmarks.workloads import WORKLOADS
from rl_training.machine import cpu_name, usable_cores

OURS, STEPWISE = "rl-training", "rl-training, step-wise"
ROUNDED = "rl-training, bfloat16"
PEERS = {"sb3": "SB3", "sbx": "SBX", "tianshou": "Tianshou", "rltools": "RLtools", "rejax": "rejax"}
BARE = "The environment alone"
# Holds each library to AVX2 on a CPU that has more.
_AVX2 = {
    "RL_TRAINING_CPU_NAME": "haswell",
    "RL_TRAINING_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def prepare(
    name: str, options: argparse.Namespace, baseline: Baseline | None, caches: Path
) -> tuple[dict[str, Contender], dict[str, Figures]]:
    """A workload's contenders with their caches filled, and the figures of their cold runs.

    Ours and the baseline choose their own thread counts. A peer runs at its best. Cold runs are
    equally long, since memory grows as replay fills.
    """
    workload, ours = WORKLOADS[name], Contender("in_float32", name, caches / "ours")
    contenders, cold = {OURS: ours}, {OURS: measure(ours, options.seconds)}
    if options.bfloat16:
        contenders[ROUNDED] = replace(ours, library="in_bfloat16", cache=caches / "rounded")
        cold[ROUNDED] = measure(contenders[ROUNDED], options.seconds)
    if options.stepwise and not (workload.own_loss or workload.subclass or workload.tensor):
        contenders[STEPWISE] = replace(ours, library="stepwise")
    if workload.beside:
        label = f"{OURS} on {workload.beside}"
        contenders[label] = Contender("in_float32", workload.beside, caches / "beside")
        cold[label] = measure(contenders[label], options.seconds)
    if baseline:
        label, cache = f"{OURS} {baseline.name}", (options.cache or caches).resolve() / "baseline"
        contenders[label] = Contender(
            "managed", name, cache, venv=baseline.venv, source=baseline.source
        )
        if options.cache:
            measure(contenders[label], BRIEFLY)
        else:
            cold[label] = measure(contenders[label], options.seconds)
    if "bare" in workload.peers:
        contenders[BARE] = replace(ours, library="bare")
    for peer in workload.peers:
        if peer in options.peers:
            venv = ROOT / ".venv-bench" / peer
            contender = Contender(peer, name, caches / peer, venv=venv, source=None)
            best = at_its_best(contender, options.seconds, options.bfloat16)
            contenders[PEERS[peer]], cold[PEERS[peer]] = best
    return contenders, cold


def compare(name: str, options: argparse.Namespace, baseline: Baseline | None) -> dict[str, float]:
    """Print a workload's rows and return each library's speed."""
    with tempfile.TemporaryDirectory() as caches:
        contenders, cold = prepare(name, options, baseline, Path(caches))
        runs = interleave(contenders, options.repeats, options.seconds)
    for label, found in runs.items():
        contender = contenders[label]
        threads, workload = str(contender.threads or ""), WORKLOADS[contender.workload]
        threads += f"; replay of {contender.replay:,}" * bool(contender.replay)
        threads += "; bfloat16" * (contender.library == "sb3_autocast")
        gflops = median(found) * workload.flops_per_step() / 1e9 * (label != BARE)
        row = [
            f"{name}: {workload.title}" if label == OURS else "",
            label + (f" ({threads})" if threads else ""),
            speed_with_range(found),
            "" if label == OURS else f"{median(runs[OURS]) / median(found):.2f}x",
            f"{gflops:.0f}" if gflops > 0.1 else "",
            f"{cold[label]['first_update']:.1f}" if label in cold else "",
            f"{median(found, 'first_update'):.1f}",
            f"{cold[label]['megabytes']:.0f}" if label in cold else "",
            f"{median(found, 'megabytes'):.0f}",
        ]
        print_row(row)
    return {label: median(found) for label, found in runs.items() if label not in (STEPWISE, BARE)}


def ceiling() -> float:
    """GFLOP/s of float32 matrix products: NumPy's BLAS at its best size, on every core at once."""
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.ceiling"]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE)
        for _ in range(usable_cores())
    ]
    return sum(float(process.communicate()[0]) for process in processes)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument(
        "--peers", nargs="*", choices=[*PEERS, "none"], default=list(PEERS), help="run only these"
    )
    parser.add_argument(
        "--no-stepwise", dest="stepwise", action="store_false", help="skip the step-wise agents"
    )
    parser.add_argument(
        "--baseline",
        metavar="PATH_OR_COMMIT",
        help="also run this version of rl-training; a commit is installed into .venv-bench",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="DIR",
        help="keep the baseline's compiled code here between runs, and omit its cold figures",
    )
    parser.add_argument("--avx2", action="store_true", help="use no wider vectors than AVX2's")
    parser.add_argument(
        "--bfloat16", action="store_true", help="also run ours in bfloat16, and let SB3 try it"
    )
    options = parser.parse_args()
    if options.cache and not options.baseline:
        parser.error("--cache holds only the baseline's compiled code, so it needs --baseline")
    for peer in {peer for name in options.workloads for peer in WORKLOADS[name].peers}:
        marker = f".venv-bench/{peer}/installed"
        if peer in options.peers and not (ROOT / marker).exists():
            parser.error(f"{peer} is not installed. Run `make {marker}`, or choose with --peers")
    return options


def main() -> None:
    options = parse_options()
    for name in [name for name in os.environ if name.startswith(("OPENBLAS_", "GOTO_"))]:
        del os.environ[name]  # these can hold NumPy, and so the ceiling, to slower kernels
    os.environ.update(_AVX2 if options.avx2 else {})
    baseline = find_baseline(options.baseline) if options.baseline else None
    fill_bytecode_cache(options.workloads[0])
    print(f"{cpu_name()}, {usable_cores()} cores{', held to AVX2' * options.avx2}\n")
    columns = ["Workload", "Library (threads)", "Steps/s: median (range)", "Ours is", "GFLOP/s"]
    print_header([*columns, "First update, cold (s)", "Cached (s)", "Peak MB, cold", "Cached (MB)"])
    speeds, ceilings = {}, []
    for name in options.workloads:
        speeds[name] = compare(name, options, baseline)
        ceilings.append(ceiling())
    best = statistics.median(ceilings)
    print(f"\nCeiling: {best:.0f} GFLOP/s ({min(ceilings):.0f} to {max(ceilings):.0f}). Our share:")
    for name, found in speeds.items():
        print(f"{name}: {found[OURS] * WORKLOADS[name].flops_per_step() / 1e9 / best:.0%}")


if __name__ == "__main__":
    main()
