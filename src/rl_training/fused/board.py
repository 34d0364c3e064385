"""How the threads of a crew share an update.

An update is a few stages, each with one task per shard, and a stage begins when the one before
it is finished. The calling thread leads and helpers join in. Any thread may take any task, so a
helper that is asleep, or has lost its core, is not waited for. A task gives the same result
whoever does it: results depend on the number of shards alone.
"""

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from rl_training.compiling import intrinsic, kernel
from rl_training.fused.buffers import aligned
from rl_training.fused.simd import address_of

LEADER = 0
NO_STAGE = -1

# Rows of the board, which has one counter in each cache line. Stages are counted over all updates.
_FINISHED = 0  # tasks finished
_END = 1  # stages opened
_FIRST = 2  # the current update's first stage
_UPDATE = 3  # the current update's number
_PATIENCE = 4  # looks at the board after which a helper goes to sleep
_CLAIMED = 5  # from here, a row per shard: stages in which its task has been taken

_EAGER = 2_000  # looks, a few microseconds' worth, before the core is offered to others
_SECONDS_PER_YIELD = 3e-7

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
    while worker == LEADER or looks < _read(board, (_PATIENCE, 0)):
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


def shards_on(board: np.ndarray) -> int:
    return len(board) - _CLAIMED


def set_patience(board: np.ndarray, seconds: float) -> None:
    """Roughly how long a helper stays awake without work. With 0 it leaves at once."""
    board[_PATIENCE, 0] = seconds and _EAGER + seconds / _SECONDS_PER_YIELD
