"""Runs from configs, checkpoints and run folders."""

import functools
from collections.abc import Callable

from rl_training.config.train import TrainConfig
from rl_training.envs.making import EnvFactory
from rl_training.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    MissingCheckpointError,
    warn,
)
from rl_training.experiment.registry import AlgorithmSpec, get_algorithm_spec
from rl_training.experiment.resolving import require_fit, require_same_run, resolve
from rl_training.runtime.folder import RunFolder
from rl_training.runtime.run import Origin, Run, environments_for
from rl_training.storage.file import Checkpoint, read_checkpoint
from rl_training.storage.tree import understanding

Restore = Callable[[AlgorithmSpec, Checkpoint], Run]


def new_run(
    config: TrainConfig,
    env: EnvFactory | None = None,
    eval_env: EnvFactory | None = None,
    may_import: bool = True,
) -> Run:
    config = resolve(config, own_env=env is not None, may_import=may_import)
    environments = environments_for(config, env, eval_env)
    environments.discover_spaces()
    require_fit(config, environments.spaces[1])
    return Run.new(get_algorithm_spec(config.algo), config, environments)


def spec_of(checkpoint: Checkpoint) -> AlgorithmSpec:
    with understanding(checkpoint.path):
        return get_algorithm_spec(checkpoint.tree["agent"]["algo"])


def run_in_file(checkpoint: Checkpoint, restore: Restore) -> Run:
    if "run" not in checkpoint.tree:
        raise CheckpointError(
            f"{checkpoint.path} holds a step-wise agent, which has no environment or config. "
            "Open it in Python, with rl_training.load."
        )
    run = restore(spec_of(checkpoint), checkpoint)
    if folder := RunFolder.around(checkpoint.path):
        run.origin = Origin(folder, checkpoint.digest)
    return run


def run_in_folder(
    folder: RunFolder, restore: Restore, damage: CheckpointError | None = None
) -> Run:
    """From the latest checkpoint, or from the previous one if the latest is damaged or missing."""
    if damage is None:
        try:
            run = run_in_file(read_checkpoint(folder.latest), restore)
        except (DamagedCheckpointError, MissingCheckpointError) as error:
            damage = error
        else:
            assert run.origin is not None
            run.origin.fall_back = functools.partial(run_in_folder, folder, restore)
            return run
    if not folder.previous.exists():
        raise damage
    try:
        checkpoint = read_checkpoint(folder.previous)
        run = run_in_file(checkpoint, restore)
    except CheckpointError as error:
        raise CheckpointError(f"{damage} The previous checkpoint fails too: {error}") from error
    warn(f"{damage} Using the previous checkpoint, from step {run.agent.total_steps:,}.")
    run.origin = Origin(folder, checkpoint.digest, fell_back=True)
    return run


def _never_saved(folder: RunFolder) -> bool:
    """Whether the run was killed before it took a step."""
    written = folder.metrics.exists() and folder.metrics.stat().st_size
    return not (written or folder.latest.exists() or folder.previous.exists())


def run_to_resume(folder: RunFolder) -> Run:
    if folder.holds_a_run() and _never_saved(folder) and folder.config.exists():
        run = new_run(TrainConfig.from_file(folder.config), may_import=False)
        run.origin = Origin(folder, None)
        return run
    return run_in_folder(folder, Run.restored)


def run_at(folder: RunFolder, config: TrainConfig) -> Run:
    """The run of `config` in exactly this folder: a new one, or the one that is there."""
    if folder.holds_a_run() and not _never_saved(folder):
        run = run_in_folder(folder, Run.restored)
        require_same_run(folder.path, run.config, run.progress.planned_timesteps, config)
    else:
        for path in (folder.config, folder.metadata, folder.metrics, folder.best):
            if path.exists() and not folder.holds_a_run():
                raise InputError(f"{path} is in the way, and is not ours. Choose another folder.")
        run = new_run(config)
        run.origin = Origin(folder, None)
    assert run.origin is not None
    run.origin.pinned = True
    return run
