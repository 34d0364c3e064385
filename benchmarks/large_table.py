"""The time and the memory that reading a CSV takes, as its rows grow and as its columns do."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.measuring import print_header, print_row
from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.reading import read_dataset

_FEATURES, _ACTIONS = 8, 2
_ROW_BYTES = 4 * (2 * _FEATURES + _ACTIONS + 1) + 2  # in the six arrays of `add_transitions`
_BLOCK_ROWS = 100_000
_WIDTHS, _WIDE_ROWS, _MOST_SLOWER = (200, 2_000), (200, 5_000), 15


def write(path: Path, rows: int, features: int) -> None:
    names = [f"obs_{n}" for n in range(features)] + [f"action_{n}" for n in range(_ACTIONS)]
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            block = {"episode": np.arange(start, min(rows, start + _BLOCK_ROWS)) // 1000}
            block |= {x: rng.random(len(block["episode"])).round(5) for x in [*names, "reward"]}
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(block), file, options)


def read(path: Path) -> tuple[float, int]:
    """CPU seconds, and the rise of the peak resident bytes, once the libraries are imported."""
    write(small := path.with_name("small.csv"), 10, 1)
    read_dataset(DatasetSettings(path=small))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    read_dataset(DatasetSettings(path=path))
    rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.process_time() - start, 1024 * rise


def measure(rows: int, features: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        for task, *arguments in ((write, rows, features), (read,)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(task, Path(folder) / "logs.csv", *arguments).result()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    print_header(["Rows", "Seconds", "Peak rise (MB)", "Times its arrays"])
    for rows in parser.parse_args().rows:
        seconds, rise = measure(rows, _FEATURES)
        share = rise / rows / _ROW_BYTES
        print_row((f"{rows:,}", f"{seconds:.1f}", f"{rise / 1e6:.0f}", f"{share:.2f}"))
    print()
    titles = (f"Seconds for {width:,} columns" for width in _WIDTHS)
    print_header(["Rows", *titles, f"Ratio (at most {_MOST_SLOWER})"])
    for rows in _WIDE_ROWS:
        narrow, wide = (measure(rows, width)[0] for width in _WIDTHS)
        print_row((f"{rows:,}", f"{narrow:.2f}", f"{wide:.2f}", f"{wide / narrow:.1f}"))


if __name__ == "__main__":
    main()
