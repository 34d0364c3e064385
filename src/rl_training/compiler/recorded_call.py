"""One call of a function that is recorded as it runs on torch, and checks a program after it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rl_training.compiler.arguments import Arguments
from rl_training.compiler.check import DiffersError, Effects, run_checked, run_unrecorded
from rl_training.compiler.errors import RefusedError, UnsupportedError
from rl_training.compiler.rounding import roughly
from rl_training.compiler.segments import Segments
from rl_training.compiler.torch_state import seeded, torch_threads
from rl_training.compiler.trace import gradients
from rl_training.compiler.trace.counter import Counter
from rl_training.compiler.trace.handover import Handover, Result, leaves_of, plain_numbers
from rl_training.compiler.trace.record import run_recorded
from rl_training.compiler.trace.sources import raising_line
from rl_training.compiler.trace.watch import Watch


class RecordedCall:
    """Making it calls the function. It raises `RefusedError` if recording that call fails."""

    def __init__(
        self,
        function: Callable[[], Any],
        arguments: Arguments | None,
        counter: Counter,
        watch: Watch,
        seed: int | None,
    ) -> None:
        self._function, self._arguments, self._seed = function, arguments, seed
        self.watch, self.recording = watch, watch.recording
        self._generator_state = torch.get_rng_state()
        try:
            try:
                with counter.replaced(self.recording.uses), torch_threads(1), seeded(seed):
                    run_recorded(self._call, watch.recorder)
            finally:
                watch.replace_stored_numbers()
        except Exception as error:
            raise self._run_instead(error) from error

    def _call(self) -> None:
        recording, arguments = self.recording, self._arguments
        with self.watch.tracing():
            returned = self._function()
        if arguments:
            arguments.after_call(recording)
        self.result = Result(recording, returned, arguments.argument_of if arguments else None)
        self.handover = Handover(recording, self.watch.state, list(leaves_of(returned)))
        self.returned = plain_numbers(returned)  # by the last call on torch

    def _run_instead(self, error: Exception) -> RefusedError:
        """The user's own error is raised again here. If none is, recording was the cause."""
        self.recording.roll_back()
        self.watch.state.roll_back()
        torch.set_rng_state(self._generator_state)
        with torch_threads(1), seeded(self._seed):
            returned = self._function()
        cause = UnsupportedError(f"cannot be recorded: {error!r}", raising_line(error))
        cause = error if isinstance(error, UnsupportedError) else cause
        return RefusedError(cause, self.recording.roll_back, returned)

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """Draws are those of the recorded call, and leave the generator as it was."""
        with torch_threads(1), seeded(self._seed or 0):
            if self._seed is None:
                torch.set_rng_state(self._generator_state)
            yield

    def _call_again(self) -> None:
        """It leaves everything where a program does."""
        self.returned = self._function()
        if self._arguments:
            self._arguments.after_call(None)
        self.result.store(self.returned)
        self.watch.recorder.calls.assignments.move_back()
        gradients.settled(self.handover.at_start)

    def _grads(self) -> gradients.Grads:
        return [(leaf, leaf.grad) for leaf, _ in self.handover.at_start]

    def check(self, segments: Segments, repeatable: bool, brief: bool) -> None:
        """Runs them in place of this call, or raises `DiffersError` and keeps torch's results.

        If the call is `repeatable`, they are compared with one that has no stand-ins.
        """
        recording, last_grads = self.recording, self._grads()

        def unrecorded() -> Effects | None:
            if not repeatable:
                return None
            self.watch.state.roll_back()
            try:
                with self._as_recorded():
                    effects = run_unrecorded(self._call_again, recording)
            except Exception as error:
                raise self._run_instead(error) from error
            last_grads[:] = self._grads()
            recording.gradients.roll_back()
            return effects

        def compiled() -> None:
            if self._seed is None:
                torch.set_rng_state(self._generator_state)
            segments.run(recording.uses.number, self._seed, statements=False)

        def rough(attempt: int) -> dict[int, torch.Tensor]:
            with self._as_recorded():
                return roughly(recording, attempt, segments.in_bfloat16)

        try:
            with torch_threads(1):
                run_checked(compiled, recording, unrecorded, rough, brief)
        except DiffersError:
            gradients.assign(last_grads)
            raise
        recording.backups.clear()
        self.leave_grads_in_buffers()

    def leave_grads_in_buffers(self) -> None:
        gradients.assign(self.recording.gradients.given())
