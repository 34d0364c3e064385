"""One way through a function, with the tests for whether a call takes it."""

from dataclasses import dataclass
from typing import Any

from rl_training.compiler.errors import FaultError, UnsupportedError
from rl_training.compiler.nans import NanProbe
from rl_training.compiler.segments import Segments
from rl_training.compiler.trace.conditions import Conditions
from rl_training.compiler.trace.counter import Uses
from rl_training.compiler.trace.handover import Handover, Result
from rl_training.compiler.trace.slots import Slot

Trace = list[tuple[str, str | None]]  # each operation and its line: the same for one variant


class Guards:
    def __init__(self, uses: Uses) -> None:
        self.guards = list({guard[:2]: guard for guard in uses.guards}.values())
        self.sources = uses.sources
        self._tests = [(formula.evaluator(), value) for formula, value, _ in self.guards]

    def __bool__(self) -> bool:
        return bool(self._tests)

    def hold(self, counter: int) -> bool:
        """It also reads the numbers that the call starts from."""
        for source in self.sources:
            source.value = source.read()
        for formula, value in self._tests:  # noqa: SIM110 (a generator takes twice as long)
            if formula(counter) != value:
                return False
        return True


@dataclass(eq=False)
class OnTorch:
    """A way that cannot be compiled. It is tried again if one of the `slots` changes."""

    guards: Guards
    slots: list[Slot]
    cause: UnsupportedError
    calls: int = 1


@dataclass(eq=False)
class Variant:
    guards: Guards
    segments: Segments
    handover: Handover | None
    result: Result
    probe: NanProbe | None
    conditions: Conditions | None
    trace: Trace
    replaces: bool = False  # another, whose second recording differed
    calls: int = 1
    check_at: int = 2

    def run(self, counter: int, seed: int | None) -> Any:
        try:
            self.segments.run(counter, seed)
        except FaultError as error:
            raise self.explained(error) from None
        return self.finish(counter)

    def explained(self, error: FaultError) -> FaultError:
        origin = self.probe and self.probe.origin(self.segments.draws())
        return FaultError(f"{error} Before that, {origin}.") if origin else error

    def finish(self, counter: int) -> Any:
        if self.handover:
            self.handover.apply(counter)
        if self.probe and self.probe.flag[0]:
            probe, self.probe = self.probe, None
            if origin := probe.origin(self.segments.draws()):
                probe.on_nan(origin)
        return self.result.make(counter)
