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

from benchmarks.workloads import EXAMPLES, LEARNING_STARTS, WORKLOADS

_WARM_UP_SECONDS = 1.0  # after the first updates, which include any compiling
_UPDATED_BY = LEARNING_STARTS + 10  # the step by which every library has made an update


class Stopwatch(gymnasium.Wrapper):
    """Counts steps for `seconds` once training is warm, then prints its figures and exits."""

    def __init__(self, env: gymnasium.Env, seconds: float, launched: float) -> None:
        super().__init__(env)
        self._seconds, self._launched, self._steps = seconds, launched, 0
        self._warm_at = self._end_at = self._first_update = float("inf")
        self._start: tuple[float, int] | None = None

    def step(self, action: Any) -> Any:
        self._steps += 1
        now = time.perf_counter()
        if self._steps == _UPDATED_BY:
            self._warm_at, self._first_update = now + _WARM_UP_SECONDS, time.time() - self._launched
        elif self._start is None and now >= self._warm_at:
            self._start, self._end_at = (now, self._steps), now + self._seconds
        elif self._start is not None and now >= self._end_at:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            figures = {
                "steps_per_second": (self._steps - self._start[1]) / (now - self._start[0]),
                "first_update": self._first_update,
                "megabytes": peak / (2**20 if sys.platform == "darwin" else 2**10),
            }
            print("\n" + json.dumps(figures), flush=True)
            os._exit(0)
        return self.env.step(action)


if __name__ == "__main__":
    library, name, threads, seconds, launched = sys.argv[1:]
    train = importlib.import_module(f"benchmarks.libraries.{library}").train
    workload = (WORKLOADS | EXAMPLES)[name]
    train(workload, lambda env: Stopwatch(env, float(seconds), float(launched)), int(threads))
