"""Stdout for results alone, and a stderr that cannot end a run by closing."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

_STDOUT, _STDERR = 1, 2


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


class Forgiving:
    """A text stream that drops what it cannot write, as to a closed terminal or pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            if not isinstance(error, BlockingIOError):
                self._discard_from_now_on()

    def _discard_from_now_on(self) -> None:
        """Or native code's writes, and Python's last flush, would fail too."""
        with contextlib.suppress(OSError):
            own = self._stream.fileno()
            for descriptor in [d for d in {own, _STDOUT} if os.path.sameopenfile(d, own)]:
                _discard(descriptor)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()


def _divert_stdout() -> None:
    Forgiving(sys.stdout).flush()
    os.dup2(_STDERR, _STDOUT)


@contextlib.contextmanager
def _private_stdout() -> Iterator[TextIO]:
    """Native code and child processes write to descriptor 1, which leads to stderr meanwhile."""
    stdout = sys.stdout
    if sys.stdout is not sys.__stdout__:  # the caller collects it
        yield stdout
        return
    errors = "backslashreplace" if stdout.errors == "strict" else stdout.errors
    with open(os.dup(_STDOUT), "w", encoding=stdout.encoding, errors=errors) as private:
        _divert_stdout()
        try:
            yield private
        finally:
            Forgiving(stdout).flush()
            os.dup2(private.fileno(), _STDOUT)
            atexit.register(_divert_stdout)  # C flushes what printf wrote only after Python ends


@contextlib.contextmanager
def separated() -> Iterator[Forgiving]:
    """Give the real stdout. Whatever else is printed goes to stderr."""
    for name, descriptor in (("stdout", _STDOUT), ("stderr", _STDERR)):
        if getattr(sys, name) is None:  # closed from the start, so a run's file could take it
            stream = open(os.devnull, "w")  # noqa: SIM115
            _discard(descriptor)
            setattr(sys, name, stream)
    stderr = cast(TextIO, Forgiving(sys.stderr))
    with (
        _private_stdout() as stdout,
        contextlib.redirect_stderr(stderr),
        contextlib.redirect_stdout(stderr),
    ):
        out = Forgiving(stdout)
        try:
            yield out
        finally:
            out.flush()
            stderr.flush()
