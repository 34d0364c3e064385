"""What every command shares: where its output goes, and its exit status."""

import contextlib
import json
import logging
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, TextIO, cast

from rl_training.cli.streams import separated
from rl_training.errors import InputError, TrainingError, TrainingWarning

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130

# Control characters but the line feed, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def as_text(message: str) -> str:
    """Users' names and errors must not reach the terminal as commands to it."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], message)


def one_line(message: str) -> str:
    return as_text(" ".join(message.splitlines()))


def say(message: str) -> None:
    # Looked up each time: a progress bar replaces the stream, to keep itself below the text.
    print(as_text(message), file=sys.stderr, flush=True)


def show_run(out: TextIO, result: Any, backend: str) -> None:
    """The keys of a finished run's `TrainResult`, alone or in a study."""
    for key in ("run_dir", "checkpoint_path", "best_checkpoint_path"):
        print(f"{key}={getattr(result, key) or ''}", file=out)
    print(f"backend={backend}\nmetrics={json.dumps(result.metrics)}", file=out)


def show_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Cells stay text, whatever control characters a user's names hold."""
    texts = (header, *rows)
    cells = [["".join(c if c.isprintable() else "?" for c in x) for x in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if rows:
        say(f"\n{title}")
        for row in cells:
            say("  ".join(map(str.ljust, row, widths)).rstrip())


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _show_warning(message: Any, *where: Any) -> None:
    say(f"warning: {message}")


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """Send the library's remarks and warnings to stderr, where they stay text."""
    log, handler = logging.getLogger("rl_training"), _Say()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", TrainingWarning)
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)


def _exit_on(number: int, frame: Any) -> None:
    if number != signal.SIGTERM:  # a closing terminal and its shell each send a SIGHUP
        signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


@contextlib.contextmanager
def _orderly_exits() -> Iterator[None]:
    """On SIGTERM, and on SIGHUP unless it is ignored, as under nohup."""
    numbers = [signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    found = {number: signal.signal(number, _exit_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in found.items():
            signal.signal(number, handler)


def _say_where(error: BaseException) -> None:
    if error.__traceback__:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        say(f"It was raised in {frame.name}, at {frame.filename}:{frame.lineno}.")


@contextlib.contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT)
    except (TrainingError, OSError) as error:
        say(f"error: {error}")
        if isinstance(error, OSError):
            _say_where(error)
        elif error.__cause__ is not None and not isinstance(error.__cause__, OSError):
            _say_where(error.__cause__)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except SystemExit as error:
        if error.code:
            raise
        say("error: sys.exit() was called before the command had finished.")
        _say_where(error)
        sys.exit(FAILED)


@contextlib.contextmanager
def command(imports: list[str] | None) -> Iterator[TextIO]:
    """Give the real stdout, for results. Whatever else is printed goes to stderr."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's modules; last, so that it shadows nothing
    with separated() as out, _exit_status(), _orderly_exits(), _reporting():
        for module in imports or []:
            from rl_training.envs.factory import import_module

            import_module(module)
        yield cast(TextIO, out)
        out.flush()
        if out.failure is not None:
            raise TrainingError(f"The work is done, but stdout took no results: {out.failure}.")
