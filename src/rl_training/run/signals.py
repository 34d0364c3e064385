"""Putting off signals until the run is between two steps and can be saved."""

import contextlib
import inspect
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from rl_training import interrupts

_WAITING_MODULES = ("rl_training.envs.remote", "rl_training.envs.actors", "rl_training.envs.making")


def _package(frame: FrameType) -> str:
    return ".".join(str(frame.f_globals.get("__name__")).split(".")[:2])


def _between_steps(frame: FrameType | None) -> bool:
    """Whether the run is waiting for an environment or a callback, and so holds no half step."""
    called = None
    for outer, _ in traceback.walk_stack(frame) if frame else ():
        if _package(outer).startswith("rl_training."):
            module = outer.f_globals["__name__"]
            if called is None:
                return False
            if module in _WAITING_MODULES or module == "rl_training.run.callbacks":
                return True
            return _package(outer) == "rl_training.envs" and called in ("step", "reset")
        called = outer.f_code.co_name
    return False


class StopRequest:
    """Why the loop should pause or end early. It reads `pausing` between steps.

    The first SIGINT, SIGTERM or SIGHUP ends the run after its current step. A further one also
    interrupts an environment or a callback, which may hang.
    """

    def __init__(self, on_forced: Callable[[], None] = lambda: None) -> None:
        self.requested = self.pausing = False
        self.signal: int | None = None
        self._on_forced, self._since = on_forced, 0.0
        self._others: dict[int, interrupts.Handler] = {}  # the program's own, for other signals
        self._pending: list[int] = []

    def request(self) -> None:
        self.requested = self.pausing = True

    def _hangs(self) -> bool:
        if self.signal is None and not self._pending:
            self._since = time.perf_counter()
        return time.perf_counter() - self._since > interrupts.PATIENCE_SECONDS

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        hangs, again = self._hangs(), self.signal is not None
        self.signal = number
        self.request()
        if again and _between_steps(frame):
            self.raise_if_signalled()
        if hangs:
            self._on_forced()
            self.raise_if_signalled()

    def _on_other_signal(self, number: int, frame: FrameType | None) -> None:
        if _between_steps(frame):
            self._others[number](number, frame)
        else:
            self._hangs()
            self._pending.append(number)
            self.pausing = True

    def run_deferred_handlers(self) -> None:
        self.pausing = False
        self.pausing |= self.requested  # in two parts, so that a signal between them is not lost
        while self._pending:
            number = self._pending.pop(0)
            self._others[number](number, inspect.currentframe())

    def raise_if_signalled(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            raise SystemExit(128 + self.signal)

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        handlers: dict[int, interrupts.Handler] = {}
        if threading.current_thread() is threading.main_thread():
            self._others = interrupts.python_handlers()
            handlers = dict.fromkeys(self._others, self._on_other_signal)
            handlers |= dict.fromkeys((signal.SIGINT, signal.SIGTERM), self._on_signal)
            hangup = getattr(signal, "SIGHUP", None)
            if hangup and signal.getsignal(hangup) == signal.SIG_DFL:  # `nohup` ignores it
                handlers[hangup] = self._on_signal
        found = {number: signal.getsignal(number) or signal.SIG_DFL for number in handlers}
        active = False

        def stand_in(number: int, frame: FrameType | None) -> None:
            """An exception from a handler that is back in place can leave this one behind."""
            if active:
                handlers[number](number, frame)
            elif callable(previous := found[number]):
                previous(number, frame)
            else:
                signal.signal(number, previous)
                signal.raise_signal(number)

        with contextlib.ExitStack() as stack:
            stack.callback(self.run_deferred_handlers)
            try:
                active = True
                for number in handlers:
                    stack.callback(signal.signal, number, found[number])
                    signal.signal(number, stand_in)
                yield
            finally:
                active = False
