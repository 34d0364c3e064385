"""One timed run of one library, in a process of its own.

Every library is timed the same way, from inside the environment that it steps.
"""

import importlib
import json
import os
import resource
import sys
import time
from typing import Any

import gymnasium

from benchmarks.workloads import LEARNING_STARTS, WORKLOADS

_WARM_UP_SECONDS = 1.0  # after the first updates, which include any compiling


class Stopwatch(gymnasium.Wrapper):
    """Counts steps for `seconds` once training is warm, then prints the rate and exits."""

    def __init__(self, env: gymnasium.Env, seconds: float) -> None:
        super().__init__(env)
        self._seconds, self._steps = seconds, 0
        self._warm_at = self._end_at = float("inf")
        self._start: tuple[float, int] | None = None

    def step(self, action: Any) -> Any:
        self._steps += 1
        now = time.perf_counter()
        if self._steps == LEARNING_STARTS + 20:
            self._warm_at = now + _WARM_UP_SECONDS
        elif self._start is None and now >= self._warm_at:
            self._start, self._end_at = (now, self._steps), now + self._seconds
        elif self._start is not None and now >= self._end_at:
            rate = (self._steps - self._start[1]) / (now - self._start[0])
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
            print(json.dumps({"steps_per_second": rate, "megabytes": megabytes}), flush=True)
            os._exit(0)
        return self.env.step(action)


if __name__ == "__main__":
    library, name, threads, seconds = sys.argv[1:]
    workload = WORKLOADS[name]
    train = importlib.import_module(f"benchmarks.libraries.{library}").train
    train(workload, Stopwatch(gymnasium.make(workload.env_id), float(seconds)), int(threads))
