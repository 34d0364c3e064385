"""The threads that run a program: the caller, and a worker for each further share."""

import contextlib
import ctypes
import math
import threading
import time
import weakref

import numpy as np

from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.ir.elements import I64
from rl_training.compiler.runtime.calling import built_in
from rl_training.compiler.runtime.runner import CLAIMED, POLL_LIMIT, ROW, SPINS, THREADS, runner
from rl_training.machine import seconds_without_a_core, usable_cores

# Worker threads sleep while the CPU is oversubscribed, or while the cores are so far apart that
# sharing a run costs more than it saves.
_REVIEW_SECONDS, _FEWEST_RUNS = 0.05, 4
_TOLERATED_WAIT = 0.3  # of the time, summed over the threads
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.025, 2.0
_DRIFT = 1.3  # in a shared run's time, after which the time on one thread is measured again
_SECONDS_PER_POLL = 3e-7


class _Worker:
    def __init__(self, queue: np.ndarray, number: int) -> None:
        self.asleep = True
        self._stopped = False
        self._signal = threading.Lock()
        self._signal.acquire()
        self._queue = queue
        self.thread = threading.Thread(
            target=self._serve, args=(number,), name="rl-training-worker", daemon=True
        )
        self.thread.start()

    def _serve(self, number: int) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(runner().serve)
        while self._signal.acquire() and not self._stopped:
            serve(self._queue.ctypes.data, number)
            self.asleep = True

    @in_python
    def wake(self) -> None:
        self.asleep = False
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._signal.release()

    def stop(self) -> None:
        self._stopped = True
        self._queue[POLL_LIMIT, 0] = 0
        self.wake()
        if self.thread is not threading.current_thread():
            self.thread.join(timeout=1)


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._queue = queue = np.zeros((CLAIMED + threads, ROW), np.int64)
        queue[THREADS, 0] = threads
        self.submit = built_in(runner().submit, [queue.ctypes.data], [I64, I64], unlocked=True)
        working = min(threads, usable_cores())
        self._workers = [_Worker(queue, number) for number in range(1, working)]
        for worker in self._workers:
            weakref.finalize(self, worker.stop)
        self._sleeping, self._sleep = False, _SHORTEST_SLEEP
        self._reviewed_at = self._review_at = self._waited = 0.0
        self._seconds, self._runs = 0.0, 0  # since the last review
        self._alone = 0.0  # seconds for a run on one thread, measured after a warm-up
        self._quickest = math.inf  # and the least on several, since that was measured

    def run(self, tasks: int, stages: int) -> None:
        """It is written to be compiled."""
        for worker in self._workers:
            if current(worker.asleep) and not current(self._sleeping):
                worker.wake()
        began = float(time.perf_counter())
        self.submit(tasks, stages)
        now = float(time.perf_counter())
        self._seconds += now - began
        self._runs += 1
        if now >= current(self._review_at) and current(self._runs) >= _FEWEST_RUNS:
            self._review(now)

    @in_python
    def _review(self, now: float) -> None:
        """Decide whether the workers work for the next while. The results are the same anyway."""
        threads = [threading.current_thread(), *(worker.thread for worker in self._workers)]
        waited = sum(seconds_without_a_core(thread.native_id) for thread in threads)
        each = self._seconds / self._runs
        oversubscribed = waited - self._waited > _TOLERATED_WAIT * (now - self._reviewed_at)
        if self._sleeping:
            self._sleeping, self._alone, self._quickest = False, each, math.inf
        elif oversubscribed or each > self._alone:
            self._sleeping, self._sleep = True, min(2 * self._sleep, _LONGEST_SLEEP)
        else:
            self._sleep, self._quickest = _SHORTEST_SLEEP, min(self._quickest, each)
            self._sleeping = each > _DRIFT * self._quickest and each > self._alone / _DRIFT**2
        self._reviewed_at, self._waited, self._seconds, self._runs = now, waited, 0.0, 0
        self._review_at = now + (self._sleep if self._sleeping else _REVIEW_SECONDS)
        # Waking a worker is slow, so it waits out the environment's step if that is worth it.
        polls = SPINS + min(0.02, 0.001 + each) / _SECONDS_PER_POLL
        self._queue[POLL_LIMIT, 0] = 0 if self._sleeping else polls
