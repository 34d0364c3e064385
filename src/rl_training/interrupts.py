"""Deferring signal handlers, so that an exception from one cannot cut a step in half."""

import _signal  # type: ignore[import-not-found]  # `signal` spends ten times as long on its enums
import inspect
import signal
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
SIGNALS = tuple(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))

# After this long, the code is taken to hang, and one more signal is handled at once.
PATIENCE_SECONDS = 10.0


@dataclass(eq=False)
class _StandIn:
    """The handler that takes the place of others. If it is left behind, it passes signals on."""

    owner: "Deferral"
    replaced: dict[int, Any]  # by signal

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.owner.active and self.owner.intercept(number, frame):
            return
        if callable(handler := self.replaced[number]):
            handler(number, frame)
        else:
            _signal.signal(number, handler)
            signal.raise_signal(number)


class Deferral:
    """From `begin` to `end`, signals wait. It is for the main thread only.

    While handlers are being swapped, any of them may still raise, and so leave a stand-in behind.
    So it is `active` only once all are swapped, and the next `begin` removes what was left.
    A subclass changes which signals it `takes`, and how it `intercept`s them.
    """

    def __init__(self) -> None:
        self.active = False
        self.forced = False  # a signal has not waited since `begin`, as the code seemed to hang
        self.pending: list[int] = []
        self._found: list[Any] = []
        self._stand_in = _StandIn(self, {})
        self._since = 0.0  # when the first signal that waits arrived

    def takes(self, number: int, handler: Any) -> bool:
        """Only a handler that runs Python code can raise an exception."""
        return callable(handler)

    def intercept(self, number: int, frame: FrameType | None) -> bool:
        """Whether the signal has been dealt with. If not, the program's handler gets it now."""
        if self._hangs(is_first=not self.pending):
            self.forced = True
            return False
        self.pending.append(number)
        return True

    def _hangs(self, is_first: bool) -> bool:
        if is_first:
            self._since = time.perf_counter()
        return time.perf_counter() - self._since > PATIENCE_SECONDS

    def begin(self) -> None:
        found = [*map(_signal.getsignal, SIGNALS)]
        if found != self._found:
            replaced = {}
            for number, handler in zip(SIGNALS, found, strict=True):
                while isinstance(handler, _StandIn) and not handler.owner.active:
                    handler = handler.replaced[number]
                if self.takes(number, handler):
                    replaced[number] = handler or _signal.SIG_DFL  # None if C code installed it
            self._found, self._stand_in = found, _StandIn(self, replaced)
        stand_in = self._stand_in
        try:
            for number in stand_in.replaced:
                _signal.signal(number, stand_in)
        except ValueError:  # another thread, or an embedded interpreter: neither gets signals
            stand_in.replaced = {}
        self.active, self.forced = True, False

    def end(self) -> None:
        """It also follows a `begin` that was cut short."""
        stand_in = self._stand_in
        try:
            for number, handler in stand_in.replaced.items():
                if _signal.getsignal(number) is stand_in:
                    _signal.signal(number, handler)
        finally:
            self.active = False
            if self.pending:
                self.deliver()

    def deliver(self) -> None:
        """Run the handler of each signal that has waited, even if one of them raises."""
        if self.pending:
            number = self.pending[0]
            while number in self.pending:
                self.pending.remove(number)
            try:
                self._stand_in.replaced[number](number, inspect.currentframe())
            finally:
                self.deliver()


deferral = Deferral()  # for calls on agents
