"""One run on a node of a Ray cluster, in a scratch folder whose files travel in pieces."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from rl_training.errors import InputError
from rl_training.run.folder import RunFolder, sole_writer
from rl_training.studies.jobs import Outcome
from rl_training.studies.local import WorkerProcess

PIECE = 32 * 2**20  # bytes
RUN, CODE = "run", "code"
_PREFIX = "rl-training-node-"


def travelling(folder: RunFolder) -> list[Path]:
    """A copy can be resumed if it reads these from the last, and writes them from the first.

    Then, wherever it is cut off, the metrics and the best checkpoint are not behind the latest.
    """
    return [folder.log, folder.metadata, folder.config, folder.metrics, folder.best, folder.latest]


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_mtime_ns, status.st_size


def remove_abandoned_scratch() -> None:
    """A run whose driver was killed leaves its checkpoints behind, and they may be large."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(InputError, OSError):  # in use, or another user's
            if not path.is_symlink() and (path / RUN).exists():  # made only once it is locked
                with sole_writer(path):
                    shutil.rmtree(path)


class Node:
    def __init__(self, has_gpu: bool) -> None:
        if not has_gpu:  # Ray hides other actors' GPUs only from an actor that reserved one
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        remove_abandoned_scratch()
        self._scratch = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._claim = contextlib.ExitStack()
        self._claim.enter_context(sole_writer(self._scratch))
        self._folder = RunFolder(self._scratch / RUN)
        self._open: dict[int, BinaryIO] = {}
        self._stamps: dict[int, tuple[int, ...]] = {}
        self._worker: WorkerProcess | None = None

    def append(self, name: str, piece: bytes) -> None:
        path = self._scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece)

    def start(self, config: dict[str, Any], imports: list[str]) -> None:
        self.changes()  # the driver has these already
        self._worker = WorkerProcess(config, self._folder, imports, [str(self._scratch / CODE)])

    def changes(self) -> tuple[Outcome | None, list[int]]:
        """The outcome if there is one yet, and which of the `travelling` files are new.

        Those are held open for `read`, so the run can replace them meanwhile.
        """
        ended = self._worker is not None and self._worker.outcome.done()
        self._close_files()
        for index, path in reversed(list(enumerate(travelling(self._folder)))):
            with contextlib.suppress(FileNotFoundError):
                self._open[index] = path.open("rb")
        stamps = {index: _stamp(file) for index, file in self._open.items()}
        changed = sorted(index for index in stamps if stamps[index] != self._stamps.get(index))
        self._stamps = stamps
        return self._worker.outcome.result() if self._worker and ended else None, changed

    def read(self, index: int) -> bytes:
        return self._open[index].read(PIECE)

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()

    def _close_files(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def close(self) -> None:
        self._close_files()
        self._claim.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
