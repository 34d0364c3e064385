"""One timed run of one library, in a process of its own.

Every library is timed the same way, from inside the environment that it steps. One that compiles
its environment with its learner reports its steps itself.
"""

import importlib
import json
import os
import resource
import sys
import time
from typing import Any

import gymnasium
import numpy as np

from benchmarks.workloads import EXAMPLES, LEARNING_STARTS, WORKLOADS

_WARM_UP_SECONDS = 1.0  # after the first updates, which include any compiling


class Stopwatch:
    """Counts steps for `seconds` once training is warm, then prints its figures and exits."""

    def __init__(self, seconds: float, launched: float, updated_by: int) -> None:
        self._seconds, self._launched, self._updated_by = seconds, launched, updated_by
        self._steps, self._look_at = 0, 0.0
        self._first_update: float | None = None
        self._start: tuple[float, int] | None = None

    def __call__(self, env: Any) -> Any:
        vector = isinstance(env, gymnasium.vector.VectorEnv)
        return (_TimedVectorEnv if vector else _TimedEnv)(env, self)

    def count(self, steps: int) -> None:
        self._steps += steps
        if (now := time.perf_counter()) < self._look_at or self._steps < self._updated_by:
            return
        if self._first_update is None:
            self._first_update, self._look_at = time.time() - self._launched, now + _WARM_UP_SECONDS
        elif self._start is None:
            self._start, self._look_at = (now, self._steps), now + self._seconds
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            figures = {
                "steps_per_second": (self._steps - self._start[1]) / (now - self._start[0]),
                "first_update": self._first_update,
                "megabytes": peak / (2**20 if sys.platform == "darwin" else 2**10),
            }
            print("\n" + json.dumps(figures), flush=True)
            os._exit(0)


class _TimedEnv(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, stopwatch: Stopwatch) -> None:
        super().__init__(env)
        self._count = stopwatch.count

    def step(self, action: Any) -> Any:
        self._count(1)
        return self.env.step(action)


class _TimedVectorEnv(gymnasium.vector.VectorWrapper):
    """The row after an episode's end is a reset, and does not count as a step."""

    def __init__(self, env: gymnasium.vector.VectorEnv, stopwatch: Stopwatch) -> None:
        super().__init__(env)
        self._count, self._steps = stopwatch.count, env.num_envs

    def step(self, actions: Any) -> Any:
        self._count(self._steps)
        result = self.env.step(actions)
        self._steps = len(actions) - int(np.count_nonzero(result[2] | result[3]))
        return result


if __name__ == "__main__":
    library, name, threads, seconds, launched, capacity = sys.argv[1:]
    train = importlib.import_module(f"benchmarks.libraries.{library}").train
    workload = (WORKLOADS | EXAMPLES)[name]
    updated_by = LEARNING_STARTS + 10 * workload.num_envs  # every library has made an update
    stopwatch = Stopwatch(float(seconds), float(launched), updated_by)
    train(workload.with_replay(int(capacity)), stopwatch, int(threads))
