"""One run of a study: what it is, and how far its folder has come."""

from dataclasses import dataclass, field
from typing import Any

from rl_training.config.train import TrainConfig
from rl_training.run.callbacks import Metrics
from rl_training.run.folder import RunFolder
from rl_training.run.spec import require_same_run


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
        if (run := self.folder.saved_run()) is None:
            return None  # the run itself falls back to its previous checkpoint, or says why not
        saved, progress = run
        require_same_run(self.folder.path, saved, progress, self.config)
        at_goal = progress.reached_goal and self.config.total_timesteps <= saved.total_timesteps
        is_done = at_goal or progress.reported_step >= self.config.length
        return progress.summary({}) if is_done else None


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    killed: bool = False  # ended from outside, so that trying again could help
    os_error: bool = False  # such as a full disk, which someone has to mend first
