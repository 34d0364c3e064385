"""What a signal means to a run: it waits until the run is between two steps and can be saved."""

import signal
import traceback
from types import FrameType
from typing import Any

from rl_training.interrupts import Deferral

# All that these modules call outside the library is an environment or a callback.
_WAITING_MODULES = {"envs.remote", "envs.actors", "envs.factory", "run.callbacks"}


def _between_steps(frame: FrameType | None) -> bool:
    """Whether the run is waiting for an environment or a callback, and so holds no half step."""
    called = None
    for outer, _ in traceback.walk_stack(frame) if frame else ():
        package, _, module = str(outer.f_globals.get("__name__")).partition(".")
        if package == "rl_training" and module:
            stepping = module.startswith(("envs.", "run.collector")) and called in ("step", "reset")
            return called is not None and (stepping or module in _WAITING_MODULES)
        called = outer.f_code.co_name
    return False


class StopRequest(Deferral):
    """Why the loop should pause or end early. It reads `pausing` between steps.

    The first SIGINT, SIGTERM or SIGHUP ends the run after its current step. A further one also
    interrupts an environment or a callback, which may hang. Other signals only make it pause.
    """

    def __init__(self) -> None:
        super().__init__()
        self.requested = self.pausing = False
        self.signal: int | None = None
        self._stopping = {int(signal.SIGINT), int(signal.SIGTERM)}

    def request(self) -> None:
        self.requested = self.pausing = True

    def takes(self, number: int, handler: Any) -> bool:
        if number == getattr(signal, "SIGHUP", None) and handler == signal.SIG_DFL:
            self._stopping.add(number)  # but not under `nohup`, which ignores it
        return number in self._stopping or callable(handler)

    def intercept(self, number: int, frame: FrameType | None) -> bool:
        again = self.signal is not None
        hangs = self._hangs(is_first=not (again or self.pending))
        if number in self._stopping:
            self.signal = number
            self.request()
            if again and _between_steps(frame):
                self.raise_if_signalled()
            if hangs:
                self.forced = True
                self.raise_if_signalled()
        elif _between_steps(frame):
            return False
        else:
            self.pending.append(number)
            self.pausing = True
        return True

    def unpause(self) -> None:
        self.pausing = False
        self.pausing |= self.requested  # in two parts, so that a signal between them is not lost
        self.deliver()

    def raise_if_signalled(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            raise SystemExit(128 + self.signal)
