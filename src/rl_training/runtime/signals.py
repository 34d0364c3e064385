"""Putting off SIGINT and SIGTERM until the run is between two steps and can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class StopRequest:
    """Why the loop should end early. It reads `requested` between steps."""

    def __init__(self) -> None:
        self.requested = False
        self.signal: int | None = None
        self.forced = False  # a second signal has come, so the state may be half changed

    def _on_signal(self, number: int, frame: Any) -> None:
        self.forced = self.signal is not None
        self.requested, self.signal = True, number
        if self.forced:
            self.raise_if_signalled()

    def raise_if_signalled(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            raise SystemExit(128 + self.signal)

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        found = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in found.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
