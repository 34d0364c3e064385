"""The threads that run a program: the caller, and a helper for each further share."""

import contextlib
import ctypes
import math
import threading
import time
import weakref

import numpy as np

from rl_training.backends.compiled.runner import (
    CLAIMED,
    EAGER_LOOKS,
    PATIENCE,
    ROW,
    THREADS,
    runner,
)
from rl_training.machine import seconds_without_a_core, usable_cores
from rl_training.native.builder import I64
from rl_training.native.calling import built_in

# Helpers rest while other programs want the cores, or while the cores are so far apart that
# sharing an update costs more than it saves.
_REVIEW_SECONDS, _FEWEST_UPDATES = 0.05, 4
_TOLERATED_WAIT = 0.3  # of the time, summed over the threads
_SHORTEST_REST, _LONGEST_REST = 0.025, 2.0
_DRIFT = 1.3  # in a shared update's time, after which the time without help is measured again
_SECONDS_PER_LOOK = 3e-7


class _Helper:
    def __init__(self, board: np.ndarray, worker: int) -> None:
        self.asleep = True
        self._dismissed = False
        self._signal = threading.Lock()
        self._signal.acquire()
        self._board = board
        self.thread = threading.Thread(
            target=self._serve, args=(worker,), name="rl-training-helper", daemon=True
        )
        self.thread.start()

    def _serve(self, worker: int) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(runner().serve)
        while self._signal.acquire() and not self._dismissed:
            serve(self._board.ctypes.data, worker)
            self.asleep = True

    def wake(self) -> None:
        self.asleep = False
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._signal.release()

    def dismiss(self) -> None:
        self._dismissed = True
        self._board[PATIENCE, 0] = 0
        self.wake()
        if self.thread is not threading.current_thread():
            self.thread.join(timeout=1)


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._board = board = np.zeros((CLAIMED + threads, ROW), np.int64)
        board[THREADS, 0] = threads
        self._lead = built_in(runner().lead, [board.ctypes.data], [I64, I64], unlocked=True)
        self._helpers = [
            _Helper(board, worker) for worker in range(1, min(threads, usable_cores()))
        ]
        for helper in self._helpers:
            weakref.finalize(self, helper.dismiss)
        self._resting, self._rest = False, _SHORTEST_REST
        self._reviewed_at = self._review_at = self._waited = 0.0
        self._seconds, self._updates = 0.0, 0  # since the last review
        self._alone = 0.0  # seconds for an update without help, measured after a warm-up
        self._quickest = math.inf  # and the least with help, since that was measured

    def run(self, tasks: int, stages: int) -> None:
        for helper in self._helpers:
            if helper.asleep and not self._resting:
                helper.wake()
        began = time.perf_counter()
        self._lead(tasks, stages)
        now = time.perf_counter()
        self._seconds += now - began
        self._updates += 1
        if now >= self._review_at and self._updates >= _FEWEST_UPDATES:
            self._review(now)

    def _review(self, now: float) -> None:
        """Decide whether the helpers work for the next while. The results are the same anyway."""
        threads = [threading.current_thread(), *(helper.thread for helper in self._helpers)]
        waited = sum(seconds_without_a_core(thread.native_id) for thread in threads)
        each = self._seconds / self._updates
        crowded = waited - self._waited > _TOLERATED_WAIT * (now - self._reviewed_at)
        if self._resting:
            self._resting, self._alone, self._quickest = False, each, math.inf
        elif crowded or each > self._alone:
            self._resting, self._rest = True, min(2 * self._rest, _LONGEST_REST)
        else:
            self._rest, self._quickest = _SHORTEST_REST, min(self._quickest, each)
            self._resting = each > _DRIFT * self._quickest and each > self._alone / _DRIFT**2
        self._reviewed_at, self._waited, self._seconds, self._updates = now, waited, 0.0, 0
        self._review_at = now + (self._rest if self._resting else _REVIEW_SECONDS)
        # Waking a helper is slow, so it waits out the environment's step if that is worth it.
        looks = EAGER_LOOKS + min(0.02, 0.001 + each) / _SECONDS_PER_LOOK
        self._board[PATIENCE, 0] = 0 if self._resting else looks
