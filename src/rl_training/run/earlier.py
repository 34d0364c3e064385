"""The run or the agent that `init_from` names, and whether a new run gives it the same inputs."""

from pathlib import Path
from typing import Any

from rl_training.agents.saving import saved_spec
from rl_training.agents.warm_start import misfit, saved_settings
from rl_training.config.train import TrainConfig
from rl_training.envs.statistics import Statistics, unpacked
from rl_training.envs.wrappers import changing
from rl_training.envs.wrapping import Wrapping
from rl_training.run.folder import best_checkpoint
from rl_training.run.sources import Sources
from rl_training.spaces.actions import actions_from
from rl_training.spaces.observations import observations_from
from rl_training.storage.file import read_checkpoint
from rl_training.storage.tree import checkpoint_errors


class EarlierRun:
    def __init__(self, name: str) -> None:
        self.checkpoint = checkpoint = read_checkpoint(best_checkpoint(Path(name).expanduser()))
        self.algo, self.settings = saved_spec(checkpoint).name, saved_settings(checkpoint)
        self.sources = Sources()
        self.statistics: Statistics | None = None  # its wrappers'
        self._wrapping: Wrapping | None = None
        self._wrappers: list[dict[str, Any]] | None = None  # a step-wise agent knows of none
        with checkpoint_errors(checkpoint.path):
            agent, run = checkpoint.tree["agent"], checkpoint.tree.get("run")
            self.observations = observations_from(agent["observations"])
            self.actions = actions_from(agent["actions"])
            if run is not None:
                config = TrainConfig(**run["config"])
                self.sources, self._wrappers = (
                    Sources(**run["progress"]["sources"]),
                    config.wrappers,
                )
                self._wrapping = run["wrapping"] and Wrapping(**run["wrapping"])
                copies = 1 if config.vectorized else config.num_envs
                self.statistics = unpacked(run["collector"]["statistics"], copies)[0]

    def require_same_wrappers(self, config: TrainConfig, wrapping: Wrapping) -> None:
        difference = None
        if self._wrapping is not None:
            difference = self._wrapping.difference(wrapping)
        elif self._wrappers is not None:
            theirs, ours = (changing(x, rewards=False) for x in (self._wrappers, config.wrappers))
            if [name.lower() for name in theirs] != [name.lower() for name in ours]:
                difference = f"the wrappers {theirs}, not {ours}"
        if difference:
            raise misfit(self.checkpoint, difference)

    def require_same_columns(self, columns: dict[str, list[str]]) -> None:
        """Columns may be renamed, but a name that both tables have must keep its place."""

        def places(named: dict[str, list[str]]) -> dict[tuple[bool, str], tuple[str, int]]:
            return {
                (part == "actions", name.casefold()): (part, at)
                for part, names in named.items()
                for at, name in enumerate(names)
            }

        theirs, ours = places(self.sources.columns), places(columns)
        for name in theirs.keys() & ours.keys():
            if theirs[name] != ours[name]:
                part = theirs[name][0]
                raise misfit(
                    self.checkpoint,
                    f"the columns {self.sources.columns[part]} as {part}, not {columns.get(part)}. "
                    f"List them in that order under dataset.{part}",
                )
