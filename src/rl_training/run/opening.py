"""Runs from checkpoints and run folders."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from rl_training.agents.saving import FilePath
from rl_training.config.train import TrainConfig
from rl_training.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    MissingCheckpointError,
    warn,
)
from rl_training.run.environments import Remote
from rl_training.run.folder import RunFolder
from rl_training.run.resolving import require_same_run
from rl_training.run.run import Location, Run
from rl_training.storage.file import Checkpoint, read_checkpoint


def open_run(path: FilePath, **choices: Any) -> Run:
    """The run in a checkpoint, or at a run folder's latest one. `choices` are `Run.restored`'s."""
    if Path(path).is_dir():
        return _run_in_folder(RunFolder(Path(path)), **choices)
    return run_in_file(read_checkpoint(Path(path)), **choices)


def run_in_file(checkpoint: Checkpoint, **choices: Any) -> Run:
    if "run" not in checkpoint.tree:
        raise CheckpointError(
            f"{checkpoint.path} holds a step-wise agent, which has no environment or config. "
            "Open it in Python, with rl_training.load."
        )
    run = Run.restored(checkpoint, **choices)
    if folder := RunFolder.around(checkpoint.path):
        run.location = Location(folder, checkpoint.digest)
    return run


def _run_in_folder(folder: RunFolder, damage: CheckpointError | None = None, **choices: Any) -> Run:
    """From the latest checkpoint, or from the previous one if the latest is damaged or missing."""
    if damage is None:
        try:
            run = run_in_file(read_checkpoint(folder.latest), **choices)
        except (DamagedCheckpointError, MissingCheckpointError) as error:
            damage = error
        else:
            assert run.location is not None
            run.location.fall_back = functools.partial(_run_in_folder, folder, **choices)
            return run
    if not folder.previous.exists():
        raise damage
    try:
        checkpoint = read_checkpoint(folder.previous)
        run = run_in_file(checkpoint, **choices)
    except CheckpointError as error:
        raise CheckpointError(f"{damage} The previous checkpoint fails too: {error}") from error
    warn(f"{damage} Using the previous checkpoint, from step {run.agent.total_steps:,}.")
    run.location = Location(folder, checkpoint.digest, fell_back=True)
    return run


def _never_saved(folder: RunFolder) -> bool:
    """Whether the run was killed before it took a step."""
    written = folder.metrics.exists() and folder.metrics.stat().st_size
    return not (written or folder.latest.exists() or folder.previous.exists())


def run_to_resume(folder: RunFolder, cluster: Remote | None) -> Run:
    if folder.holds_a_run() and _never_saved(folder) and folder.config.exists():
        run = Run.new(TrainConfig.from_file(folder.config), may_import=False, cluster=cluster)
        run.location = Location(folder, None)
        return run
    return _run_in_folder(folder, cluster=cluster)


def run_at(folder: RunFolder, config: TrainConfig, cluster: Remote | None = None) -> Run:
    """The run of `config` in exactly this folder: a new one, or the one that is there."""
    if folder.holds_a_run() and not _never_saved(folder):
        run = _run_in_folder(folder, cluster=cluster)
        require_same_run(folder.path, run.config, dataclasses.asdict(run.progress), config)
    else:
        for path in (folder.config, folder.metadata, folder.metrics, folder.best):
            if path.exists() and not folder.holds_a_run():
                raise InputError(f"{path} is in the way, and is not ours. Choose another folder.")
        run = Run.new(config, cluster=cluster)
        run.location = Location(folder, None)
    assert run.location is not None
    run.location.pinned = True
    return run
