"""The time and the memory that reading a CSV takes, as its rows grow."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb

from benchmarks.measuring import print_header, print_row
from rl_training.config.dataset import DatasetSettings
from rl_training.data.datasets.reading import read_dataset

_FEATURES, _ACTIONS = 8, 2
_ROW_BYTES = 4 * (2 * _FEATURES + _ACTIONS + 1) + 2  # in the six arrays of `add_transitions`


def write(path: Path, rows: int) -> None:
    names = [f"obs_{n}" for n in range(_FEATURES)] + [f"action_{n}" for n in range(_ACTIONS)]
    columns = ", ".join(f"CAST(random() AS DECIMAL(6, 5)) AS {x}" for x in [*names, "reward"])
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.sql(f"SELECT range // 1000 AS episode, {columns} FROM range({rows})").write_csv(
        str(path)
    )


def read(path: Path) -> tuple[float, int]:
    """Seconds, and the rise of the peak resident bytes."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    read_dataset(DatasetSettings(path=path))
    rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - start, 1024 * rise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    print_header(["Rows", "Seconds", "Peak rise (MB)", "Times its arrays"])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            for task, *arguments in ((write, rows), (read,)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result = process.submit(task, Path(folder) / "logs.csv", *arguments).result()
        seconds, rise = result
        cells = (
            f"{rows:,}",
            f"{seconds:.1f}",
            f"{rise / 1e6:.0f}",
            f"{rise / rows / _ROW_BYTES:.2f}",
        )
        print_row(cells)


if __name__ == "__main__":
    main()
