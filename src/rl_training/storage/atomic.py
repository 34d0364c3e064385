"""Replacing a file so that a kill or a power cut leaves the old one or the new one, whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".partial-"


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Give a path to write, and move it to `path` afterwards. The old file becomes `keep_as`."""
    scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=path.parent))
    try:
        new = scratch / "new"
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
            os.replace(old, keep_as)
        os.replace(new, path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")


def is_partial(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)


def remove_partial_writes(folder: Path) -> None:
    """Delete what killed writers left. The caller must be the folder's only writer."""
    for path in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)
