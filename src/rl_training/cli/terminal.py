"""What every command shares: where its output goes, and its exit status."""

import contextlib
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rl_training.errors import InputError, TrainingError, TrainingWarning

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130


def say(message: str) -> None:
    # Looked up each time: a progress bar replaces the stream, to keep itself below the text.
    print(message, file=sys.stderr, flush=True)


def show_run(
    out: TextIO,
    backend: str,
    run_dir: Path,
    checkpoint_path: Path,
    best_checkpoint_path: Path | None,
    metrics: object,
) -> None:
    """The keys of a finished run, alone or in a study."""
    print(f"run_dir={run_dir}", file=out)
    print(f"checkpoint_path={checkpoint_path}", file=out)
    print(f"best_checkpoint_path={best_checkpoint_path or ''}", file=out)
    print(f"backend={backend}", file=out)
    print(f"metrics={json.dumps(metrics)}", file=out)


def show_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Cells stay text, whatever control characters a user's names hold."""
    cells = [
        ["".join(c if c.isprintable() else "?" for c in cell) for cell in row]
        for row in (header, *rows)
    ]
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
    """Send the library's remarks and warnings to stderr, and make SIGTERM an orderly exit."""
    log, handler = logging.getLogger("rl_training"), _Say()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    found = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", TrainingWarning)
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            yield
    finally:
        signal.signal(signal.SIGTERM, found)
        log.setLevel(level)
        log.removeHandler(handler)


@contextlib.contextmanager
def command(imports: list[str] | None) -> Iterator[TextIO]:
    """Give the real stdout, for results. Whatever else is printed goes to stderr."""
    out = sys.stdout
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's modules; last, so that it shadows nothing
    try:
        with _reporting(), contextlib.redirect_stdout(sys.stderr):
            for module in imports or []:
                from rl_training.envs.making import import_module

                import_module(module)
            yield out
    except InputError as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT)
    except TrainingError as error:
        say(f"error: {error}")
        cause = error.__cause__
        if cause is not None and not isinstance(cause, OSError) and cause.__traceback__:
            frame = traceback.extract_tb(cause.__traceback__)[-1]
            say(f"It was raised in {frame.name}, at {frame.filename}:{frame.lineno}.")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
