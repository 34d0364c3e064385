"""A run's folder: its files, and the lock that gives it one writer."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rl_training.config.reading import to_yaml
from rl_training.config.train import TrainConfig
from rl_training.errors import CheckpointError, InputError
from rl_training.runtime.callbacks import Metrics
from rl_training.storage.atomic import remove_partial_writes, write_text
from rl_training.storage.file import FORMAT, read_checkpoint


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.config = path / "config.yaml"
        self.metadata = path / "metadata.json"
        self.metrics = path / "metrics.jsonl"
        self.latest = path / "checkpoints" / "latest.safetensors"
        self.previous = self.latest.with_stem("previous")
        self.damaged = self.latest.with_stem("damaged")
        self.best = self.latest.with_stem("best")

    @classmethod
    def create_under(cls, config: TrainConfig) -> "RunFolder":
        task = re.sub(r"[^\w.-]+", "_", (config.env_id or "env").rpartition(":")[2])[:80]
        stem = f"{config.algo}-{task}-seed{config.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
        parent = Path(config.output_dir).expanduser()
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        except OSError as error:
            raise InputError(
                f"Cannot make a run folder under {parent}: {error.strerror}."
            ) from None
        return cls(path)

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder | None":
        """The run folder whose latest checkpoint, or the one before it, this is."""
        folder = cls(checkpoint.absolute().parent.parent)
        return folder if checkpoint.absolute() in (folder.latest, folder.previous) else None

    def holds_a_run(self) -> bool:
        if self.latest.exists() or self.previous.exists():
            return True
        try:
            return json.loads(self.metadata.read_bytes())["format"] == FORMAT
        except (OSError, ValueError, LookupError, TypeError):
            return False

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """The system drops the lock when its holder dies, so a killed run blocks nothing."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.latest.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use: another process holds its lock and is writing this run."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            remove_partial_writes(self.path)
            remove_partial_writes(self.latest.parent)
            yield
        finally:
            lock.release()

    def describe(self, config: TrainConfig, metadata: dict[str, Any]) -> None:
        write_text(self.metadata, json.dumps({"format": FORMAT, **metadata}, indent=2) + "\n")
        write_text(self.config, to_yaml(config.model_dump(mode="json")))

    def digest_of(self, path: Path) -> str | None:
        """Which checkpoint is at `path`, if a readable one is."""
        with contextlib.suppress(CheckpointError):
            return read_checkpoint(path).digest
        return None

    def best_return(self) -> float | None:
        """The score of the best checkpoint, which may be newer than the latest one."""
        with contextlib.suppress(CheckpointError, LookupError, TypeError, ValueError):
            best = read_checkpoint(self.best)
            best.verify()
            return float(best.tree["run"]["progress"]["metrics"]["eval_return_mean"])
        return None

    def cut_metrics(self, step: int) -> None:
        """Drop the lines after `step`, and a half-written one: the run will write them again."""
        self.metrics.touch()
        with self.metrics.open("rb+") as file:
            keep = position = 0
            for line in file:
                position += len(line)
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    keep = position
            file.truncate(keep)

    def append_metrics(self, step: int, metrics: Metrics) -> None:
        with self.metrics.open("ab") as file:
            file.write(json.dumps({"step": step, "metrics": metrics}).encode() + b"\n")

    def sync_metrics(self) -> None:
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())
