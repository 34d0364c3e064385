"""The threads that run an update: the caller, and a helper for each further shard."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.compiling import Entry
from rl_training.fused.board import LEADER, set_patience, shards_on
from rl_training.machine import seconds_without_a_core, usable_cores

# Helpers rest while other programs want the cores, or while the cores are so far apart that
# sharing an update costs more than it saves.
_REVIEW_SECONDS, _FEWEST_UPDATES = 0.05, 4
_TOLERATED_WAIT = 0.3  # of the time, summed over the threads
_SHORTEST_REST, _LONGEST_REST = 0.025, 2.0


class _Helper:
    def __init__(
        self, work: Callable[..., None], plan: Any, board: np.ndarray, worker: int
    ) -> None:
        self.asleep = True
        self._dismissed = False
        self._bell = threading.Lock()
        self._bell.acquire()
        self._board = board
        self.thread = threading.Thread(
            target=self._serve, args=(work, plan, worker), name="rl-training-helper", daemon=True
        )
        self.thread.start()

    def _serve(self, work: Callable[..., None], plan: Any, worker: int) -> None:
        while self._bell.acquire() and not self._dismissed:
            work(plan, worker, 0)
            self.asleep = True

    def wake(self) -> None:
        self.asleep = False
        with contextlib.suppress(RuntimeError):  # it has been rung already
            self._bell.release()

    def dismiss(self) -> None:
        self._dismissed = True
        set_patience(self._board, 0)
        self.wake()
        if self.thread is not threading.current_thread():
            self.thread.join(timeout=1)


class Crew:
    """Calls `update(plan, worker, number)` on each thread. They share the plan's `board`."""

    def __init__(self, update: Entry, plan: Any, board: np.ndarray) -> None:
        self._work, self.plan, self._board = update.compile_for(plan, 0, 0), plan, board
        workers = range(1, min(shards_on(board), usable_cores()))
        self._helpers = [_Helper(self._work, plan, board, worker) for worker in workers]
        for helper in self._helpers:
            weakref.finalize(self, helper.dismiss)
        self._resting, self._rest = True, _SHORTEST_REST
        self._reviewed_at = self._review_at = self._waited = 0.0
        self._seconds, self._updates = 0.0, 0  # since the last review
        self._alone = math.inf  # seconds for an update without help

    def __call__(self, update: int) -> None:
        if not self._helpers:
            self._work(self.plan, LEADER, update)
            return
        for helper in self._helpers:
            if helper.asleep and not self._resting:
                helper.wake()
        began = time.perf_counter()
        self._work(self.plan, LEADER, update)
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
            self._resting, self._alone = False, each
        elif crowded or each > self._alone:
            self._resting, self._rest = True, min(2 * self._rest, _LONGEST_REST)
        else:
            self._rest = _SHORTEST_REST
        self._reviewed_at, self._waited, self._seconds, self._updates = now, waited, 0.0, 0
        self._review_at = now + (self._rest if self._resting else _REVIEW_SECONDS)
        # Waking a helper is slow, so it waits out the environment's step if that is worth it.
        set_patience(self._board, 0 if self._resting else min(0.02, 0.001 + each))
