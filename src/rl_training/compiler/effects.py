"""Finding what a function changes outside itself."""

from collections.abc import Callable, Sequence
from typing import Any

from rl_training.compiler.errors import RefusedError
from rl_training.compiler.recorded_call import RecordedCall
from rl_training.compiler.trace import hooks
from rl_training.compiler.trace.counter import Counter, Uses
from rl_training.compiler.trace.recording import Recording
from rl_training.compiler.trace.watch import Watch


def side_effect(function: Callable[[], Any], root: object, unwatched: Sequence[str]) -> str | None:
    """Calls it once, and names a line that changes a tensor or a value that `root` can reach."""
    if not hooks.AVAILABLE:
        return None

    def call() -> None:
        function()

    recording = Recording(Uses(0), calls_out=True)
    watch = Watch(recording, [root], unwatched, set())
    try:
        RecordedCall(call, None, Counter.unused(), watch, 0)
    except RefusedError:
        return None
    for name, where, _ in watch.changes().values():
        return f"{where or 'it'} changes {name}"
    for operation in recording.operations:
        if any(place.storage in recording.backups for place in operation.original.written):
            return f"{operation.where} changes a tensor in place that it did not make"
    return None
