"""Replacing a file so that a kill or a power cut leaves the old one or the new one, whole."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_PARTIAL, _NEW, _ASIDE = ".partial-", "new", "aside-"
_PAUSES = [0.01 * 2**n for n in range(9)]  # 5 s in all, for another program to close a file


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(source: Path, target: Path, scratch: Path) -> None:
    """Windows cannot replace an open file. It can move one aside that our own readers have open."""
    for pause in _PAUSES:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            if target.is_dir():
                raise
        try:
            os.replace(target, scratch / f"{_ASIDE}{target.name}")
        except (PermissionError, FileNotFoundError):  # another program has one of the two open
            time.sleep(pause)
    os.replace(source, target)


def _remove(scratch: Path) -> None:
    """A file that was moved aside goes back, if nothing has come to take its place."""
    with contextlib.suppress(OSError):
        for aside in scratch.glob(f"{_ASIDE}*") if (scratch / _NEW).exists() else ():
            if not (place := scratch.with_name(aside.name.removeprefix(_ASIDE))).exists():
                os.replace(aside, place)
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Give a path to write, and move it to `path` afterwards. The old file becomes `keep_as`."""
    scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=path.parent))
    try:
        new = scratch / _NEW
        new.touch()
        mode = new.stat().st_mode  # what the user's umask asks for
        yield new
        with contextlib.suppress(OSError):
            new.chmod(mode)
        with new.open("rb+") as file:
            os.fsync(file.fileno())
        if keep_as is not None and path.exists():
            old = scratch / "old"
            try:
                os.link(path, old)  # so that `path` is never missing
            except OSError:
                old = path
            _replace(old, keep_as, scratch)
        _replace(new, path, scratch)
        _sync_folder(path.parent)
    finally:
        _remove(scratch)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")


def remove_partial_writes(folder: Path) -> None:
    """Delete what killed writers left. The caller must be the folder's only writer."""
    for path in folder.glob(f"{_PARTIAL}*"):
        _remove(path)
