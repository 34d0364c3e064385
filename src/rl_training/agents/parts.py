"""What an agent is handed: its policy, learner, replay and clock, new or from a checkpoint."""

import copy
from pathlib import Path

import numpy as np

from rl_training.agents import saving
from rl_training.agents.clock import EXPERIENCE, LEAD, SINCE_COPY, STEPS, Clock
from rl_training.agents.episodes import Episodes, Experience
from rl_training.agents.logs import LoggedSteps
from rl_training.agents.prices import Prices
from rl_training.agents.scales import Scales
from rl_training.agents.tape import LONGEST_TAPE, Tape
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.backends.executor import Executor
from rl_training.config.constraints import ACTION_TRAVEL, UNCONSTRAINED, Constraints
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.envs.goals import Goals
from rl_training.envs.info import InfoField, InfoFields
from rl_training.envs.steps import Steps
from rl_training.policy.past import Past
from rl_training.policy.policy import Policy
from rl_training.replay.hindsight import Hindsight
from rl_training.replay.origins import FIRST_ENVIRONMENT, LOGS
from rl_training.replay.replay import COSTS, AgentReplay
from rl_training.spaces.actions import Actions, actions_from
from rl_training.spaces.observations import Observations, observations_from
from rl_training.storage.tree import Tree, checkpoint_errors, count, read_into

_GENERATORS = ("networks", "replay", "acting", "predicting")
_COUNTS = {"total_steps": STEPS, "since_target_copy": SINCE_COPY, "schedule_lead": LEAD}


def _generators(seed: int | None) -> dict[str, np.random.Generator]:
    seeds = np.random.SeedSequence(seed).spawn(len(_GENERATORS))
    return dict(zip(_GENERATORS, map(np.random.default_rng, seeds), strict=True))


class Parts:
    """All of an agent's state is here, so loading or resetting an agent hands it other parts."""

    def __init__(
        self,
        spec: AlgorithmSpec,
        settings: Settings,
        options: AgentOptions,
        observations: Observations,
        actions: Actions,
        constraints: Constraints = UNCONSTRAINED,
    ) -> None:
        self.spec, self.settings, self.options = spec, settings, options
        self.observations, self.actions, self.constraints = observations, actions, constraints
        self.goals = Goals(observations) if settings.hindsight else None
        self.rngs = _generators(options.seed)
        self.masked = False  # whether an episode has come with an action mask
        self.warned_of_support = False
        self._build()

    def _build(self) -> None:
        self.past = Past(self.settings, self.observations.layout, self.actions, self.constraints)
        settings, layout, rngs = self.settings, self.past.layout, self.rngs
        self.scales = Scales(settings, layout)
        self.make_networks()
        learner, size = self.executor.learner, self.actions.size
        needs = learner.window_length > 0, len(self.constraints.limits)
        self.replay = replay = AgentReplay(
            settings, layout, size, learner.memory_size, rngs["replay"], *needs
        )
        self.prices = Prices(self.constraints, replay.prices) if self.constraints.limits else None
        self.clock = Clock(settings, learner.target_interval)
        self.hindsight = None
        if self.goals is not None:
            self.hindsight = Hindsight(self.goals, replay, self.scales.normalizer, rngs["acting"])
        self._logs: LoggedSteps | None = None
        self.tape: Tape | None = None
        self.started = False  # whether `start` has been called since the last `end` or `reset`
        self.make_rows(self.new_steps(1))

    def renewed(self) -> "Parts":
        """New networks, no experience and the clock at 0. The generators go on."""
        parts = copy.copy(self)
        parts._build()  # noqa: SLF001 (its own class)
        return parts

    def revised(self, settings: Settings) -> "Parts":
        """The same with other settings, and the networks that a new agent would have.

        The precision stays, as it does in a run that has been resumed.
        """
        parts, networks = copy.copy(self), _generators(self.options.seed)["networks"]
        parts.settings, parts.rngs = settings, self.rngs | {"networks": networks}
        parts.options = self.options.replace(precision=self.executor.precision)
        return parts.renewed()

    def record(self, steps: int) -> Tape:
        """Keep the first so many steps on a tape. It must be called before any is taken."""
        self.tape = self.episodes.tape = tape = Tape(steps, self.steps)
        return tape

    def make_networks(self) -> None:
        settings, size, rng = self.settings, self.actions.size, self.rngs["predicting"]
        seed, normalizer = int(self.rngs["networks"].integers(2**63)), self.scales.normalizer
        self.executor = Executor(
            self.spec, settings, self.options, self.past.layout, size, seed, normalizer
        )
        parts = self.observations, self.past, normalizer, self.executor, self.actions, rng
        self.policy = Policy(self.spec.name, *parts)

    def new_steps(self, rows: int) -> Steps:
        info, limits = self.replay.info, self.constraints.limits
        fields = [InfoField(key, columns) for key, columns in info.slices.items() if key != COSTS]
        for at, limit in enumerate(limits, info.width - len(limits)):
            if limit.name != ACTION_TRAVEL:
                fields.append(InfoField(limit.name, slice(at, at + 1), "limits"))
        return Steps(self.observations, self.actions, rows, InfoFields(fields, info.width))

    def _new_episodes(self, rows: int, source: int) -> Episodes:
        shared = self.replay, self.scales, self.clock, self.hindsight, self.rngs["acting"]
        acting = self.past.history, self.actions, self.constraints.max_moves, self.prices
        return Episodes(rows, Experience(*shared, *acting), self.executor, source)

    def make_rows(self, steps: Steps) -> None:
        """Make an episode for each row. The step-wise methods write to `steps`."""
        self.episodes, self.steps = self._new_episodes(steps.rows, FIRST_ENVIRONMENT), steps
        self.episodes.tape = self.tape
        (self.first_action,) = self.actions.rows_of(self.episodes.actions[:1])

    def logs(self) -> LoggedSteps:
        if self._logs is None:
            self._logs = LoggedSteps(self._new_episodes(1, LOGS), self.new_steps)
        return self._logs

    def described_spaces(self) -> Tree:
        return {"observations": self.observations.describe(), "actions": self.actions.describe()}

    def state(self, with_experience: bool = True) -> Tree:
        counts = self.clock.counts
        core = {
            "surroundings": saving.surroundings(self.executor),
            **{name: counts[index] for name, index in _COUNTS.items()},
            "warned_of_support": self.warned_of_support,
            "masked": self.masked,
            "rngs": {name: rng.bit_generator.state for name, rng in self.rngs.items()},
            "learner": self.executor.state(),
            **self.scales.state(),
            "return_range": self.replay.return_range,
            "ends_at_goal": self.hindsight and self.hindsight.ends_at_goal,
            "prices": self.prices and self.prices.state(),
            "experience": None,
        }
        if with_experience:
            core["experience"] = {
                "steps": counts[EXPERIENCE],
                "replay": self.replay.state(),
                "episodes": self.episodes.state(),
            } | ({} if self.tape is None else {"tape": self.tape.state()})
        return {
            "algo": self.spec.name,
            "learner": type(self.executor.learner).__name__,
            "settings": self.settings.active(),
            "options": self.options.model_dump(),
            **self.described_spaces(),
            "constraints": self.constraints.state(),
            "started": self.started and with_experience,
            "core": core,
        }

    @classmethod
    def restored(
        cls, saved: Tree, path: Path, spec: AlgorithmSpec, options: AgentOptions, exact: bool = True
    ) -> "Parts":
        """From `state`. Replay is read when it is opened, and warns if it cannot be `exact`."""
        with checkpoint_errors(path):
            spaces = observations_from(saved["observations"]), actions_from(saved["actions"])
            if spaces[1].continuous != spec.settings.continuous:
                raise ValueError("its actions do not fit its algorithm")
            constraints = Constraints.restored(saved.get("constraints"))
            if len(constraints.max_moves) not in (0, spaces[1].width):
                raise ValueError("its bound on moves does not fit its actions")
            parts = cls(spec, spec.settings(**saved["settings"]), options, *spaces, constraints)
            parts.started = bool(saved["started"])
            parts.restore(core := saved["core"])
            changes = saving.changes_since(core["surroundings"], parts.executor) if exact else ""
            replay = core["experience"] and core["experience"]["replay"]
            parts.replay.restore_on_open(replay, path, changes)
        return parts

    def restore(self, core: Tree) -> None:
        for name, index in _COUNTS.items():
            self.clock.counts[index] = count(core[name])
        self.masked, self.warned_of_support = bool(core["masked"]), bool(core["warned_of_support"])
        for name, rng in self.rngs.items():
            rng.bit_generator.state = core["rngs"][name]
        self.executor.restore(core["learner"])
        self.scales.restore(core)
        if self.prices is not None:
            self.prices.restore(core["prices"])
        if self.replay.return_range is not None:
            read_into(self.replay.return_range, core["return_range"])
        if self.hindsight is not None:
            self.hindsight.ends_at_goal = bool(core["ends_at_goal"])
        if (experience := core["experience"]) is not None:
            self.clock.counts[EXPERIENCE] = count(experience["steps"])
            rows = max(1, count(experience["episodes"]["running"].shape[0]))
            self.make_rows(self.new_steps(rows))
            self.episodes.restore(experience["episodes"], self.actions)
            if (tape := experience.get("tape")) is not None:
                self.record(count(tape["capacity"], LONGEST_TAPE)).restore(tape)
