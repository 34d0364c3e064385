"""One run of a study: what it is, and how far its folder has come."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from rl_training.config.train import TrainConfig
from rl_training.errors import CheckpointError
from rl_training.run.callbacks import Metrics
from rl_training.run.folder import RunFolder
from rl_training.run.resolving import require_same_run
from rl_training.storage.file import read_checkpoint
from rl_training.storage.tree import checkpoint_errors


def saved_run(folder: RunFolder) -> tuple[TrainConfig, dict[str, Any]] | None:
    """The config and the progress in the latest checkpoint, if it can be read."""
    with contextlib.suppress(CheckpointError), checkpoint_errors(folder.latest):
        run = read_checkpoint(folder.latest).tree["run"]
        return TrainConfig(**run["config"]), run["progress"]
    return None


@dataclass(frozen=True, eq=False)
class Job:
    variant: str
    config: TrainConfig  # as written, with its seed and its threads
    folder: RunFolder

    @property
    def name(self) -> str:
        return f"{self.variant} on {self.config.env_id or 'its dataset'}, seed {self.config.seed}"

    def written(self) -> dict[str, Any]:
        """The keys that were set, as JSON values."""
        return self.config.model_dump(exclude_unset=True)

    def finished(self) -> Metrics | None:
        """The last metrics if the run is complete. A folder with another run is refused."""
        if (run := saved_run(self.folder)) is None:
            return None  # the run itself falls back to its previous checkpoint, or says why not
        saved, progress = run
        require_same_run(self.folder.path, saved, progress, self.config)
        total, best = self.config.total_timesteps, progress["best_return"]
        at_goal = progress["reached_goal"] and total <= saved.total_timesteps
        if not at_goal and progress["reported_step"] < self.config.length:
            return None
        return progress["metrics"] | ({} if best is None else {"best_eval_return": best})


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    killed: bool = False  # ended from outside, so that trying again could help
    os_error: bool = False  # such as a full disk, which someone has to mend first
