"""Interrupts runs at random instants, and compares what goes on from there with an unbroken run.

python -m benchmarks.interrupts [TRIALS [SEED]]
"""

import collections
import contextlib
import inspect
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rl_training

STEPS = 400
SETTINGS: dict[str, Any] = {"hidden_sizes": [8], "batch_size": 8, "learning_starts": 20}
SETTINGS |= {"n_step": 3, "prioritized": True, "buffer_capacity": 100, "normalize_obs": True}
SIGNALS = [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGTERM], [signal.SIGHUP]]
# From another process, a signal can come between any two instructions.
SENDER = """
import json, os, sys, time
for line in sys.stdin:
    for delay, number in json.loads(line):
        time.sleep(delay)
        os.kill(os.getppid(), number)
    print(flush=True)
"""


class Interrupter:
    def __init__(self, seed: int) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._sender: Any = subprocess.Popen([sys.executable, "-c", SENDER], **pipes)
        self._rng = random.Random(seed)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._raise)

    def _raise(self, number: int, frame: Any) -> None:
        """As a program's own handler would, but only while the work runs."""
        callers = traceback.walk_stack(inspect.currentframe())
        if any(caller.f_code is self._run.__code__ for caller, _ in callers):
            raise KeyboardInterrupt

    @staticmethod
    def _run(work: Callable[[], Any]) -> None:
        work()

    def __call__(self, work: Callable[[], Any], seconds: float, numbers: list[Any]) -> bool:
        """Whether `work`, which takes about this long, was interrupted."""
        delays = [self._rng.uniform(0, seconds), self._rng.uniform(0, 0.0005)]
        plan = json.dumps(list(zip(delays, numbers, strict=False)))
        print(plan, file=self._sender.stdin, flush=True)
        interrupted = True
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            self._run(work)
            interrupted = False
        self._sender.stdout.readline()
        return interrupted


def outcome(agent: Any) -> bytes:
    agent.replay.open()
    networks = agent.executor.learner.trainables.values()
    parts = [flat.numpy() for part in networks for flat in part.buffers().values()]
    return b"".join(array.tobytes() for array in (*parts, agent.replay.rows))


class Managed:
    def __init__(self, backend: str, folder: Path) -> None:
        self._model = rl_training.DQN(
            env_id="CartPole-v1",
            total_timesteps=STEPS,
            num_envs=3,
            eval_interval=100,
            eval_episodes=1,
            log_interval=50,
            checkpoint_interval=150,
            backend=backend,
            output_dir=folder,
            algo_kwargs=SETTINGS,
        )
        self._model.learn(30)  # all is compiled by now

    def train(self) -> None:
        self._result = self._model.learn(STEPS)

    def finish(self, path: Path, way: int) -> bytes:
        """From a file that is saved now, from the run's folder, or as it is."""
        if way == 0:
            self._model = rl_training.load(self._model.save(path))
        elif way == 1:
            self._model = rl_training.load(next(path.parent.glob("dqn-*")))
        self.train()
        return outcome(self._model.agent)


class StepWise:
    def __init__(self, backend: str, folder: Path) -> None:
        self._agent = rl_training.DQNAgent(4, 2, seed=0, backend=backend, **SETTINGS)
        self._states = np.random.default_rng(0).normal(size=(STEPS + 1, 4)).astype(np.float32)
        self._agent.start(self._states[0])
        self.train(30)

    def train(self, until: int = STEPS) -> None:
        while (step := self._agent.total_steps) < until:
            self._agent.step(step % 3, self._states[step + 1])

    def finish(self, path: Path, way: int) -> bytes:
        self._agent.save(path)
        loaded = rl_training.load(path)
        self._agent = loaded if way else self._agent
        self.train()
        return outcome(self._agent)


def main(trials: int = 2000, seed: int = 0) -> int:
    warnings.filterwarnings("ignore", "Nothing to do")
    interrupt, counts = Interrupter(seed), collections.Counter[str]()
    kinds = list(itertools.product((Managed, StepWise), ("fused", "fused", "fused", "torch")))
    expected = {}
    for kind, backend in dict.fromkeys(kinds):
        with tempfile.TemporaryDirectory() as folder:
            run, began = kind(backend, Path(folder)), time.perf_counter()
            run.train()
            expected[kind, backend] = time.perf_counter() - began, run.finish(Path(folder, "x"), 2)
    plan = itertools.cycle(itertools.product(range(3), SIGNALS, kinds))
    while counts["interrupts"] < trials:
        way, numbers, (kind, backend) = next(plan)
        seconds, right = expected[kind, backend]
        with tempfile.TemporaryDirectory() as folder:
            run = kind(backend, Path(folder))
            if not interrupt(run.train, seconds, numbers):
                continue
            counts["interrupts"] += 1
            try:
                verdict = "same" if run.finish(Path(folder, "x"), way) == right else "differs"
            except Exception as error:
                verdict = repr(error)
            counts[verdict] += 1
            if verdict != "same":
                print(
                    counts["interrupts"], kind.__name__, backend, way, numbers, verdict, flush=True
                )
    print(dict(counts))
    return int(counts["same"] != trials)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
