"""An agent's state, to and from a checkpoint."""

from pathlib import Path
from typing import Any, TypeVar

from rl_training.agents import saving
from rl_training.agents.clock import (
    EXPERIENCE,
    LEAD,
    SINCE_COPY,
    STEPS,
)
from rl_training.agents.core import AgentCore
from rl_training.agents.locking import reading, replacing
from rl_training.agents.saving import FilePath
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.errors import warn
from rl_training.spaces.actions import actions_from
from rl_training.spaces.observations import observations_from
from rl_training.storage.file import Checkpoint, read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors, count, read_into

Self = TypeVar("Self", bound="PersistentAgent")


class PersistentAgent(AgentCore):
    @reading
    def save(self, filepath: FilePath) -> None:
        """Write everything, replay included, to one file at exactly this path."""
        write_checkpoint(saving.writable(filepath), {"agent": self.state()})

    @replacing
    def load(self, filepath: FilePath, *, sync_targets: bool = True) -> None:
        """Restore a saved agent, settings included, and copy its networks into its targets.

        With `sync_targets=False` the saved targets stay, and training goes on bit for bit.
        The agent keeps its own device, backend and threads. If loading fails, it is unchanged.
        """
        checkpoint = read_checkpoint(Path(filepath))
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["agent"]
            spaces = self._described_spaces()
            saving.require_same_shape(saved, checkpoint.path, self.spec, self._settings, spaces)
            options = self.options.replace(autoreset=saved["options"]["autoreset"])
        loaded = self.restored(checkpoint, self.spec, options, not sync_targets)
        loaded.replay.open()  # now, while a damaged file can still be refused
        if sync_targets:
            loaded.executor.sync_targets()
        ours = self._settings.active() | {"autoreset": self.options.autoreset}
        theirs = loaded.settings.active() | {"autoreset": options.autoreset}
        if changes := [f"{key}={value}" for key, value in theirs.items() if ours.get(key) != value]:
            warn(f"The settings saved in {filepath} replace this agent's: {', '.join(changes)}.")
        self.become(loaded)

    @replacing
    def become(self, other: AgentCore) -> None:
        """Take over all that `other` has, which must not be used again."""
        other.policy.mutex = self.lock.mutex  # other threads may be waiting for it
        vars(self).update(vars(other), lock=self.lock)
        self.lock.cut_short = False

    @reading
    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        # Copied piece by piece, the modules and the kernels would stop sharing their buffers.
        state = Checkpoint(Path("a copy"), "", {"agent": self.state()}, [])
        twin = self.restored(state, self.spec, self.options)
        twin.replay.open()  # before this agent adds to it
        return twin

    @replacing
    def change_schedules(self, settings: Settings) -> None:
        """Go on with settings that differ only in when things happen, or in replay's size."""
        state = self.state() | {"settings": settings.active()}
        twin = self.restored(
            Checkpoint(Path("the run"), "", {"agent": state}, []), self.spec, self.options, False
        )
        twin.replay.open()
        if self.executor.lent:  # the user may hold the modules, or have hooks on them
            twin.executor.expect_changes()
            for name, part in twin.executor.learner.trainables.items():
                part.adopt(self.executor.learner.trainables[name])
        self.become(twin)

    def __reduce__(self) -> Any:
        raise TypeError("Agents cannot be pickled. Use save(path) and rl_training.load(path).")

    def _described_spaces(self) -> Tree:
        return {"observations": self.observations.describe(), "actions": self.actions.describe()}

    def state(self, with_experience: bool = True) -> Tree:
        """Its arrays are the agent's own, so they hold only while the lock is held."""
        self.lock.require_whole()
        core = {
            "surroundings": saving.surroundings(self.executor.placement),
            "total_steps": self._counts[STEPS],
            "since_target_copy": self._counts[SINCE_COPY],
            "schedule_lead": self._counts[LEAD],
            "warned_of_support": self._warned_of_support,
            "masked": self.masked,
            "rngs": {name: rng.bit_generator.state for name, rng in self._rngs.items()},
            "learner": self.executor.state(),
            **self.scales.state(),
            "return_range": self._replay.return_range,
            "ends_at_goal": self._hindsight and self._hindsight.ends_at_goal,
            "experience": None,
        }
        if with_experience:
            core["experience"] = {
                "steps": self._counts[EXPERIENCE],
                "replay": self._replay.state(),
                "episodes": self.episodes.state(),
            }
        return {
            "algo": self.spec.name,
            "learner": type(self.executor.learner).__name__,
            "settings": self._settings.active(),
            "options": self.options.model_dump(),
            **self._described_spaces(),
            "started": self._started and with_experience,
            "core": core,
        }

    @classmethod
    def restored(
        cls: type[Self],
        checkpoint: Checkpoint,
        spec: AlgorithmSpec,
        options: AgentOptions,
        expect_exact: bool = True,
    ) -> Self:
        """The saved agent. Its replay is read when that is opened."""
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["agent"]
            spaces = observations_from(saved["observations"]), actions_from(saved["actions"])
            if spaces[1].continuous != spec.settings.continuous:
                raise ValueError("its actions do not fit its algorithm")
            agent = cls.of(spec, spec.settings(**saved["settings"]), options, *spaces)
            agent._restore(saved, checkpoint.path, expect_exact)  # noqa: SLF001 (its own class)
        return agent

    def _restore(self, saved: Tree, path: Path, expect_exact: bool) -> None:
        core, self._started = saved["core"], bool(saved["started"])
        self._counts[STEPS] = count(core["total_steps"])
        self._counts[SINCE_COPY] = count(core["since_target_copy"])
        self._counts[LEAD] = count(core["schedule_lead"])
        self.masked, self._warned_of_support = bool(core["masked"]), bool(core["warned_of_support"])
        for name, rng in self._rngs.items():
            rng.bit_generator.state = core["rngs"][name]
        self.executor.restore(core["learner"])
        self.scales.restore(core)
        if self._replay.return_range is not None:
            read_into(self._replay.return_range, core["return_range"])
        if self._hindsight is not None:
            self._hindsight.ends_at_goal = bool(core["ends_at_goal"])
        if (experience := core["experience"]) is not None:
            self._counts[EXPERIENCE] = count(experience["steps"])
            self._make_rows(max(1, count(experience["episodes"]["running"].shape[0])))
            self.episodes.restore(experience["episodes"], self.actions)
        changes = saving.changes_since(core["surroundings"], self.executor.placement)
        self._replay.restore_on_open(
            experience and experience["replay"], path, changes * expect_exact
        )
