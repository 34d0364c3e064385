"""Calls on one agent take turns between threads, and no signal handler interrupts one."""

import functools
import os
import threading
import time
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

from rl_training.errors import CallOrderError
from rl_training.interrupts import deferral

Method = TypeVar("Method", bound=Callable[..., Any])

_STARVING_SECONDS = 0.002
_HANDOVER_SECONDS = 0.0002

_main_thread = [threading.main_thread().ident]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _main_thread.__setitem__(0, get_ident()))


class AgentLock:
    """A reentrant lock that a busy loop cannot keep from other threads."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.starving = False  # another thread has waited long for it
        self.managed = False  # a managed run is stepping the agent's episodes
        self.cut_short = False  # an interrupt was forced in the middle of a step

    def wait(self) -> None:
        while True:
            alone = threading.active_count() == 1
            if self.mutex.acquire(timeout=_STARVING_SECONDS):
                return
            self.starving = True
            if alone:
                raise CallOrderError(
                    "This process was forked while another thread was in a call on the agent, "
                    "so the agent may be half changed. Load it from a file."
                )

    def hand_over(self) -> None:
        """Leave it free for long enough that a waiting thread wakes."""
        self.starving = False
        time.sleep(_HANDOVER_SECONDS)

    def is_wanted(self) -> bool:
        """Whether a long call should pause, for another thread or for a signal."""
        return self.starving or bool(deferral.pending)

    def require_whole(self) -> None:
        if self.cut_short:
            raise CallOrderError(
                "The agent was interrupted in the middle of a step that seemed to hang, so it "
                "can be neither saved nor trained. Load its last checkpoint."
            )


def _exclusive(changes: bool, in_managed_run: bool) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(agent: Any, *args: Any, **kwargs: Any) -> Any:
            lock: AgentLock = agent.lock
            if lock.managed and not in_managed_run:
                problem = f"{method.__name__} cannot be called while the agent's model is learning."
                raise CallOrderError(problem)
            if lock.cut_short and changes:
                lock.require_whole()
            deferring, held = get_ident() == _main_thread[0] and not deferral.active, False
            try:
                if deferring:
                    deferral.begin()
                held = lock.mutex.acquire(False)
                if not held:
                    lock.wait()
                    held = True
                return method(agent, *args, **kwargs)
            except BaseException:
                lock.cut_short |= changes and held and deferring and deferral.forced
                raise
            finally:
                if held:
                    lock.mutex.release()
                if lock.starving:
                    lock.hand_over()
                if deferring:
                    deferral.end()

        return cast(Method, call)

    return decorate


# For methods of whatever has an `AgentLock` as its `lock`.
reading = _exclusive(changes=False, in_managed_run=True)
learning = _exclusive(changes=True, in_managed_run=True)
stepping = _exclusive(changes=True, in_managed_run=False)
replacing = _exclusive(changes=False, in_managed_run=False)
