"""A run's folder: its files, and the lock that gives it one writer."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock

from rl_training.config.reading import to_yaml
from rl_training.config.train import TrainConfig
from rl_training.envs.traces import Trace
from rl_training.errors import CheckpointError, InputError, warn
from rl_training.run.callbacks import Metrics
from rl_training.run.progress import Progress
from rl_training.storage.atomic import remove_partial_writes, write_text
from rl_training.storage.file import FORMAT, Checkpoint, read_checkpoint
from rl_training.storage.tree import checkpoint_errors

OWN_ENVIRONMENTS = "environment.json"  # the identities of `env=` and `eval_env=`, if any was given

Line = tuple[int, Metrics]  # a step, and what was measured there
Episode = dict[str, dict[str, list[float | None]]]  # its columns, by kind and by name
Parsed = TypeVar("Parsed")


def folder_name(text: str) -> str:
    """A user's text as one harmless part of a path."""
    return re.sub(r"^[.-]|[^\w.-]+", "_", text)[:80] or "_"


def task_name(env_id: str | None) -> str:
    return folder_name((env_id or "env").rpartition(":")[2])


def read_json(path: Path, parse: Callable[[Any], Parsed], advice: str) -> Parsed | None:
    """None if there is no such file. One that `parse` fails on is refused, with `advice`."""
    try:
        return parse(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged{advice}") from None


def _episode(stored: Any) -> Episode:
    return {
        kind: {name: [x and float(x) for x in xs] for name, xs in stored[kind].items()}
        for kind in Trace._fields
    }


@contextlib.contextmanager
def sole_writer(folder: Path, patience: float = 0) -> Iterator[None]:
    """The system drops the lock when its holder dies, so a killed process blocks nothing."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except filelock.Timeout:
        problem = f"{folder} is in use: another process holds its lock and is writing to it."
        raise InputError(problem) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        remove_partial_writes(folder)
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class TrainResult:
    """What `learn` returns.

    Attributes:
        run_dir: The run's folder. `load` takes it.
        checkpoint_path: The latest checkpoint, which training continues from.
        best_checkpoint_path: The checkpoint with the best evaluation, or None if there was none.
        metrics: The last line of metrics, with `best_eval_return`.
    """

    run_dir: Path
    checkpoint_path: Path
    best_checkpoint_path: Path | None
    metrics: Metrics


class SavedRun(NamedTuple):
    config: TrainConfig
    progress: Progress


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.config = path / "config.yaml"
        self.metadata = path / "metadata.json"
        self.own_environments = path / OWN_ENVIRONMENTS
        self.metrics = path / "metrics.jsonl"
        self.baselines = path / "baselines.json"  # the scores of fixed policies, by name
        self.episode = path / "episode.json"  # the best checkpoint's first, in its evaluation
        self.baseline_episodes = path / "baseline_episodes.json"  # the same for those policies
        self.estimate = path / "estimate.json"  # the verdict on a run from logs alone
        self.tensorboard = path / "tensorboard"
        self.log = path / "log.txt"  # what a study's run would have shown on the terminal
        self.latest = path / "checkpoints" / "latest.safetensors"
        self.previous = self.latest.with_stem("previous")
        self.damaged = self.latest.with_stem("damaged")
        self.best = self.latest.with_stem("best")

    @classmethod
    def create_under(cls, config: TrainConfig) -> "RunFolder":
        now = time.strftime("%Y%m%d-%H%M%S")
        stem = f"{config.algo}-{task_name(config.env_id)}-seed{config.seed}-{now}"
        parent = Path(config.output_dir).expanduser()
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        except OSError as error:
            raise InputError(f"Cannot make a run folder in {parent}: {error.strerror}.") from None
        return cls(path)

    def holds_a_run(self) -> bool:
        if self.latest.exists() or self.previous.exists():
            return True
        try:
            return json.loads(self.metadata.read_bytes())["format"] == FORMAT
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def is_unstarted(self) -> bool:
        """Whether its run was killed before it took a step."""
        written = self.metrics.exists() and self.metrics.stat().st_size
        return not (written or self.latest.exists() or self.previous.exists())

    def require_no_strangers(self) -> None:
        for path in (self.config, self.metadata, self.metrics, self.best):
            if path.exists() and not self.holds_a_run():
                raise InputError(f"{path} is in the way, and is not ours. Choose another folder.")

    @contextlib.contextmanager
    def writing(self, patience: float = 0) -> Iterator[None]:
        with sole_writer(self.path, patience):
            self.latest.parent.mkdir(exist_ok=True)
            remove_partial_writes(self.latest.parent)
            yield

    def describe(
        self, config: TrainConfig, metadata: dict[str, Any], own: dict[str, Any] | None = None
    ) -> None:
        if own and any(own.values()):
            write_text(self.own_environments, json.dumps(own, indent=2) + "\n")
        else:
            self.own_environments.unlink(missing_ok=True)
        write_text(self.metadata, json.dumps({"format": FORMAT, **metadata}, indent=2) + "\n")
        write_text(self.config, to_yaml(config.model_dump(mode="json")))

    def auto_keys(self, which: str) -> dict[str, Any] | None:
        """The `algo_kwargs` that `auto` was `given`, or had `before_findings`, if it chose."""

        def parse(metadata: Any) -> dict[str, Any] | None:
            return dict(metadata["auto"][which]) if "auto" in metadata else None

        with contextlib.suppress(InputError):
            return read_json(self.metadata, parse, ".")
        return None

    def read_baselines(self) -> dict[str, Metrics]:
        def parse(named: Any) -> dict[str, Metrics]:
            return {name: {k: x + 0 for k, x in scores.items()} for name, scores in named.items()}

        return read_json(self.baselines, parse, ". Remove it.") or {}

    def read_episode(self) -> Episode | None:
        return read_json(self.episode, _episode, ". Remove it.")

    def read_baseline_episodes(self) -> dict[str, Episode]:
        def parse(named: Any) -> dict[str, Episode]:
            return {name: _episode(episode) for name, episode in named.items()}

        return read_json(self.baseline_episodes, parse, ". Remove it.") or {}

    def add_baselines(self, named: dict[str, Metrics], episodes: dict[str, Episode]) -> None:
        if episodes:
            write_text(self.baseline_episodes, json.dumps(self.read_baseline_episodes() | episodes))
        if named:
            write_text(self.baselines, json.dumps(self.read_baselines() | named, indent=2) + "\n")

    def result(self, metrics: Metrics) -> TrainResult:
        best = self.best if self.best.exists() else None
        return TrainResult(self.path, self.latest, best, metrics)

    def saved_run(self) -> SavedRun | None:
        """What the header of the latest checkpoint says, if it can be read."""
        with contextlib.suppress(CheckpointError), checkpoint_errors(self.latest):
            run = read_checkpoint(self.latest).tree["run"]
            return SavedRun(TrainConfig(**run["config"]), Progress.restored(run["progress"]))
        return None

    def best_merit(self, config: TrainConfig) -> float | None:
        """That of the best checkpoint, which may be newer than the latest one."""
        with contextlib.suppress(CheckpointError, LookupError, TypeError, ValueError):
            best = read_checkpoint(self.best)
            best.verify()
            return float(config.merit(best.tree["run"]["progress"]["metrics"]))  # type: ignore[arg-type]
        return None

    def cut_metrics(self, step: int, *, is_new: bool = False) -> None:
        """Drop the lines after `step`, and a half-written one: the run will write them again."""
        self.metrics.touch()
        with self.metrics.open("rb+") as file:
            keep = position = last = 0
            for line in file:
                position += len(line)
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    keep, last = position, json.loads(line)["step"]
            if last < step and not is_new:
                warn(
                    f"{self.metrics} has lost its lines after step {last:,}, up to the "
                    f"checkpoint's at step {step:,}. Only its curves are affected."
                )
            file.truncate(keep)

    def read_metrics(self) -> list[Line]:
        """The lines that are whole. The run may be writing more."""
        lines = []
        with contextlib.suppress(FileNotFoundError):
            for text in self.metrics.read_bytes().splitlines():
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                    line = json.loads(text)
                    numbers = {name: value + 0 for name, value in line["metrics"].items()}
                    lines.append((int(line["step"]), numbers))
        return lines


@dataclass
class Location:
    """The checkpoint that a run was loaded from or last wrote, and the folder that it is in."""

    folder: RunFolder
    digest: str | None  # None while the folder has no checkpoint
    fell_back: bool = False  # to the previous one, because the latest is damaged

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Location | None":
        """None unless it is a run folder's latest checkpoint, or the one before that."""
        path = checkpoint.path.absolute()
        folder = RunFolder(path.parent.parent)
        return cls(folder, checkpoint.digest) if path in (folder.latest, folder.previous) else None

    @property
    def lacks_latest(self) -> bool:
        return self.digest is None or self.fell_back

    def is_current(self) -> bool:
        """Whether no other run has saved in the folder since."""
        path = self.folder.previous if self.fell_back else self.folder.latest
        try:
            return read_checkpoint(path).digest == self.digest
        except CheckpointError:
            return self.digest is None


def best_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The checkpoint itself, or a run folder's best one, or its latest if it has no best."""
    if not Path(path).is_dir():
        return Path(path)
    folder = RunFolder(Path(path))
    return folder.best if folder.best.exists() else folder.latest


class TensorBoardLog:
    """A copy of `metrics.jsonl`. It is written anew, so a resumed run shows no step twice."""

    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for old in folder.tensorboard.glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = SummaryWriter(str(folder.tensorboard), flush_secs=10)
        for line in folder.read_metrics():
            self.add(*line)

    def add(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
