"""The example algorithms at 64x64: `backend: fused` beside `backend: torch`, in one run."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measuring import (
    BRIEFLY,
    Contender,
    at_its_best,
    fill_bytecode_cache,
    interleave,
    measure,
    median,
    print_header,
    print_row,
    speed_with_range,
)
from benchmarks.workloads import EXAMPLES
from rl_training.machine import cpu_name, usable_cores


def compare(name: str, repeats: int, seconds: float) -> None:
    """`fused` chooses its own thread count, and `torch` runs at its best."""
    with tempfile.TemporaryDirectory() as cache:
        fused = Contender("on_fused", name, Path(cache))
        cold = measure(fused, BRIEFLY)
        torch, _ = at_its_best(Contender("on_torch", name, Path(cache)), seconds)
        runs = interleave({"fused": fused, "torch": torch}, repeats, seconds)
    print_row(
        [
            EXAMPLES[name].title,
            speed_with_range(runs["fused"]),
            speed_with_range(runs["torch"]),
            str(torch.threads),
            f"{median(runs['fused']) / median(runs['torch']):.1f}x",
            f"{cold['first_update']:.1f}",
            f"{median(runs['fused'], 'first_update'):.1f}",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    fill_bytecode_cache(options.examples[0])
    print(f"{cpu_name()}, {usable_cores()} cores\n")
    columns = ["Example", "fused, steps/s: median (range)", "torch", "Its threads", "fused is"]
    print_header([*columns, "First fused update, cold (s)", "Cached (s)"])
    for name in options.examples:
        compare(name, options.repeats, options.seconds)


if __name__ == "__main__":
    main()
