"""Threads that share an update.

An update is a few stages, each with one task per shard, and a stage begins when the one before
it is finished. The calling thread leads and helpers join in. Any thread may take any task, so a
helper that is asleep, or has lost its core, is not waited for. A task gives the same result
whoever does it: results depend on the number of shards alone.
"""

import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from rl_training.compiling import intrinsic, kernel
from rl_training.fused.buffers import aligned
from rl_training.fused.simd import address_of
from rl_training.machine import usable_cores

LEADER = 0
NO_STAGE = -1

# Rows of the board, which has one counter in each cache line. Stages are counted over all updates.
_FINISHED = 0  # tasks finished
_END = 1  # stages opened
_FIRST = 2  # the current update's first stage
_UPDATE = 3  # the current update's number
_CLAIMED = 4  # from here, a row per shard: stages in which its task has been taken

# Looks at the board: about 2 microseconds' worth, then a few hundred with the core on offer.
_EAGER, _PATIENT = 2_000, 3_000

if sys.platform == "win32":
    _yield_address = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_address = ctypes.CDLL(None).sched_yield
binding.add_symbol("rl_training_yield", ctypes.cast(_yield_address, ctypes.c_void_p).value)
_yield_core = types.ExternalFunction("rl_training_yield", types.intc())


@intrinsic
def _read(typing: Any, board: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(address_of(context, builder, signature, arguments), "acquire", 8)

    return types.int64(board, index), generate


@intrinsic
def _add(typing: Any, board: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = address_of(context, builder, signature, arguments)
        return builder.atomic_rmw("add", address, arguments[2], "acq_rel")

    return types.int64(board, index, types.int64), generate


@intrinsic
def _advance_from(typing: Any, board: Any, index: Any, expected: Any) -> Any:
    """Add 1 if the counter is still `expected`, and say whether it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = address_of(context, builder, signature, arguments)
        following = builder.add(arguments[2], ir.IntType(64)(1))
        outcome = builder.cmpxchg(address, arguments[2], following, "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(board, index, types.int64), generate


@kernel
def open_stages(board: np.ndarray, stages: int, update: int) -> None:
    board[_FIRST, 0] = board[_END, 0]
    board[_UPDATE, 0] = update
    _add(board, (_END, 0), stages)


@kernel
def claim(board: np.ndarray, worker: int) -> tuple[int, int, int]:
    """Wait for a task and return its stage, its shard and the number of its update.

    The stage is NO_STAGE for the leader when the update is complete, and for a helper that has
    waited long enough.
    """
    shards = len(board) - _CLAIMED
    looks = 0
    while worker == LEADER or looks < _PATIENT:
        stage = _read(board, (_FINISHED, 0)) // shards
        if stage < _read(board, (_END, 0)):
            for turn in range(shards):
                shard = (worker + turn) % shards  # its own first: that one is in its cache
                slot = (_CLAIMED + shard, 0)
                if _read(board, slot) == stage and _advance_from(board, slot, stage):
                    return stage - board[_FIRST, 0], shard, board[_UPDATE, 0]
        elif worker == LEADER:
            break
        looks += 1
        if looks > _EAGER:
            _yield_core()
    return NO_STAGE, 0, 0


@kernel
def finish(board: np.ndarray) -> None:
    _add(board, (_FINISHED, 0), 1)


def make_board(shards: int) -> np.ndarray:
    return aligned(_CLAIMED + shards, 16, dtype=np.int64)


class _Helper:
    def __init__(self, work: Callable[..., None], plan: tuple[Any, ...], worker: int) -> None:
        self.asleep = True
        self._dismissed = False
        self._bell = threading.Lock()
        self._bell.acquire()
        self._thread = threading.Thread(
            target=self._serve, args=(work, plan, worker), name="rl-training-helper", daemon=True
        )
        self._thread.start()

    def _serve(self, work: Callable[..., None], plan: tuple[Any, ...], worker: int) -> None:
        while self._bell.acquire() and not self._dismissed:
            work(plan, worker, 0)
            self.asleep = True

    def wake(self) -> None:
        self.asleep = False
        with contextlib.suppress(RuntimeError):  # it has been rung already
            self._bell.release()

    def dismiss(self) -> None:
        self._dismissed = True
        self.wake()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=1)


class Crew:
    """Runs `work(plan, worker, update)` on this thread, with a helper for each further shard."""

    def __init__(self, work: Callable[..., None], plan: tuple[Any, ...], shards: int) -> None:
        self._work = work
        self.plan = plan
        workers = range(1, min(shards, usable_cores()))
        self._helpers = [_Helper(work, plan, worker) for worker in workers]
        for helper in self._helpers:
            weakref.finalize(self, helper.dismiss)

    def __call__(self, update: int) -> None:
        for helper in self._helpers:
            if helper.asleep:
                helper.wake()
        self._work(self.plan, LEADER, update)
