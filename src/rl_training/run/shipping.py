"""The checkpoint that a loaded run folder acts as."""

import copy
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from rl_training.agents.agent import Agent
from rl_training.errors import CheckpointError
from rl_training.run.folder import RunFolder
from rl_training.storage.file import Checkpoint, read_checkpoint

Loaded = TypeVar("Loaded")


def _weights(agent: Agent) -> list[int]:
    agent.executor.follow_edits()
    parts = agent.executor.learner.trainables.values()
    return [zlib.crc32(part.params.detach().cpu().numpy()) for part in parts]  # type: ignore[arg-type]


class BestCheckpoint(Generic[Loaded]):
    """The file is opened at once, as training may replace it, and read when it is first needed."""

    def __init__(self, path: Path, latest: Agent, restore: Callable[[Checkpoint], Loaded]) -> None:
        self._restore, self._loaded = restore, list[Loaded]()
        self._mark, self._weights = (latest.total_steps, latest.updates), _weights(latest)
        self._source: Checkpoint | CheckpointError
        try:
            self._source = read_checkpoint(path)
        except CheckpointError as error:  # training can go on without it
            self._source = error

    @classmethod
    def beside(
        cls, folder: Path, latest: Agent, restore: Callable[[Checkpoint], Loaded]
    ) -> "BestCheckpoint[Loaded] | None":
        path = RunFolder(folder).best
        return cls(path, latest, restore) if path.exists() else None

    def stands_for(self, latest: Agent) -> bool:
        """It does until the agent that was loaded takes a step, learns or is edited."""
        if (latest.total_steps, latest.updates) != self._mark:
            return False
        return not latest.executor.lent or _weights(latest) == self._weights

    def unread(self) -> "BestCheckpoint[Loaded]":
        """A copy that shares no networks with this one."""
        twin = copy.copy(self)
        vars(twin)["_loaded"] = []
        return twin

    def load(self) -> Loaded:
        if isinstance(self._source, CheckpointError):
            raise CheckpointError(f"{self._source} Load the latest checkpoint by its own name.")
        if not self._loaded:
            self._loaded.append(self._restore(self._source))
        return self._loaded[0]
