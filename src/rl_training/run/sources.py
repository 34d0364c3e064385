"""What a run began from, so that a later run can tell whether it begins from the same."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_training.config.dataset import DatasetSettings
from rl_training.config.train import TrainConfig
from rl_training.errors import InputError
from rl_training.run.folder import best_checkpoint
from rl_training.storage.file import read_checkpoint

if TYPE_CHECKING:  # the readers take a moment to import, and most runs have no dataset
    from rl_training.datasets.dataset import Dataset

_DIGESTS: dict[object, str] = {}


@dataclass
class Sources:
    dataset: str | None = None  # a digest of its steps
    init_from: str | None = None  # that checkpoint's digest
    columns: dict[str, list[str]] = field(default_factory=dict)  # for `obs`, its parts, `actions`
    guessed_actions: bool = False  # whether the action space is only what the logs had


def digest_of(dataset: "Dataset") -> str:
    digest = hashlib.sha256()
    for _, obs, actions, rewards, following, *flags in dataset.chunks():
        for array in (*obs.values(), actions, rewards, *following.values(), *flags):
            digest.update(np.ascontiguousarray(array))  # type: ignore[arg-type]
    return digest.hexdigest()


def columns_of(dataset: "Dataset") -> dict[str, list[str]]:
    return {
        ".".join(map(str, (array, *place))): list(names)
        for (array, place), names in dataset.columns.items()
        if array in ("obs", "actions")
    }


def _digest_now(dataset: str | DatasetSettings) -> str | None:
    """None if there is no such file. A study asks for each of its runs, so it is read once."""
    from rl_training.datasets.reading import is_dataset, read_dataset, settings_of

    settings = settings_of(dataset)
    path = Path(settings.path or "").expanduser()
    if settings.path is None or not (
        path.exists() or (is_dataset(settings.path) and not path.suffix)
    ):
        return None
    status = path.stat() if path.is_file() else None
    key = repr(settings), status and (path.resolve(), status.st_mtime_ns, status.st_size)
    if status is None or key not in _DIGESTS:
        _DIGESTS[key] = digest_of(read_dataset(settings))
    return _DIGESTS[key]


def require_same_sources(folder: Path, sources: Sources, config: TrainConfig) -> None:
    """A file that is gone makes no difference, because the run has what it needs of it."""
    changed = None
    if (
        sources.dataset
        and config.dataset
        and _digest_now(config.dataset) not in (None, sources.dataset)
    ):
        changed = "its dataset"
    if sources.init_from and config.init_from is not None:
        path = best_checkpoint(Path(config.init_from).expanduser())
        if path.exists() and read_checkpoint(path).digest != sources.init_from:
            changed = f"init_from, {path},"
    if changed:
        raise InputError(
            f"{folder} holds a run that began before {changed} was changed. Choose another folder "
            "to learn from the new one, or go on with that run with `rl-training resume`."
        )
