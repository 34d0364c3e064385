"""Deferring signal handlers, so that an exception from one cannot cut a step in half."""

import _signal  # type: ignore[import-not-found]  # `signal` spends ten times as long on its enums
import functools
import inspect
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

Handler = Callable[[int, FrameType | None], Any]

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
SIGNALS = tuple(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))

# After this long, the code is taken to hang, and one more signal is handled at once.
PATIENCE_SECONDS = 10.0


def python_handlers() -> dict[int, Handler]:
    """The handlers that run Python code, and so may raise an exception."""
    found = zip(SIGNALS, map(_signal.getsignal, SIGNALS), strict=True)
    return {number: handler for number, handler in found if callable(handler)}


class Deferral:
    """From `begin` to `end` it stands in for each of Python's handlers. Main thread only.

    While handlers are being swapped, any of them may still raise. So it is `active` only once all
    are swapped, and a stand-in that is left behind passes signals on to the handlers it replaced.
    """

    def __init__(self) -> None:
        self.active = False
        self.forced = False  # a handler has run since `begin`, because the code seemed to hang
        self.pending: list[int] = []
        self._found: list[Any] = []
        self._handlers: dict[int, Handler] = {}
        self._stand_in = functools.partial(self._on_signal, self._handlers)
        self._since = 0.0

    def _on_signal(self, handlers: dict[int, Handler], number: int, frame: Any) -> None:
        if self.active:
            if not self.pending:
                self._since = time.perf_counter()
            if time.perf_counter() - self._since < PATIENCE_SECONDS:
                self.pending.append(number)
                return
            self.forced = True
        handlers[number](number, frame)

    def begin(self) -> None:
        found = [*map(_signal.getsignal, SIGNALS)]
        if found != self._found:
            handlers = python_handlers()
            for number, handler in handlers.items():
                if getattr(handler, "func", None) == self._on_signal:  # left behind, so not nested
                    handlers[number] = cast(Any, handler).args[0][number]
            stand_in = functools.partial(self._on_signal, handlers)
            self._found, self._handlers, self._stand_in = found, handlers, stand_in
        try:
            for number in self._handlers:
                _signal.signal(number, self._stand_in)
        except ValueError:  # an embedded interpreter, which is never given a signal
            self._handlers = {}
        self.active, self.forced = True, False

    def end(self) -> None:
        """It also follows a `begin` that was cut short."""
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self._stand_in:
                    _signal.signal(number, handler)
        finally:
            self.active = False
            if self.pending:
                pending, self.pending = self.pending, []
                self._deliver(list(dict.fromkeys(pending)))

    def _deliver(self, numbers: list[int]) -> None:
        if numbers:
            handlers = self._handlers
            try:
                handlers[numbers[0]](numbers[0], inspect.currentframe())
            finally:
                self._deliver(numbers[1:])


deferral = Deferral()
