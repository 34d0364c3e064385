"""What a run's checkpoint records of its past, beside the agent and the environments."""

from dataclasses import dataclass, field
from typing import Any

from rl_training.config.train import TrainConfig
from rl_training.envs.factory import AnyEnv, time_limit
from rl_training.run.callbacks import Metrics
from rl_training.storage.tree import Tree, count

SCORED_STEPS = 10_000  # at least, of an episode that never ends
ENDLESS_STEPS = 1_000_000  # an episode that has not ended by then is taken to be endless


@dataclass
class Horizon:
    """How long an evaluation episode may last, where the environment declares no time limit.

    Episodes are played to their ends, until one proves to have none.
    """

    longest: int = 0  # of the evaluation episodes that have ended
    endless: bool = False

    def __post_init__(self) -> None:
        count(self.longest)
        self.endless = bool(self.endless)

    def limits(self, config: TrainConfig, env: AnyEnv) -> tuple[int, int]:
        """The steps that an episode is scored on if it does not end, and the most to wait for."""
        if declared := config.eval_max_steps or time_limit(env):
            return declared, declared
        scored = max(SCORED_STEPS, self.longest)
        return scored, scored if self.endless else ENDLESS_STEPS

    def note(self, length: int, ended: bool) -> None:
        if ended:
            self.longest = max(self.longest, length)
        self.endless |= not ended


@dataclass
class Sources:
    """What a run began from, so that a later run can tell whether it begins from the same."""

    dataset: str | None = None  # a digest of its steps
    init_from: str | None = None  # that checkpoint's digest
    columns: dict[str, list[str]] = field(default_factory=dict)  # the user's names: see `Names`
    guessed_actions: bool = False  # whether the action space is only what the logs had


@dataclass
class Progress:
    planned_timesteps: int  # the total that the schedules were fixed for
    reported_step: int = 0  # that of the last line of metrics
    metrics: Metrics = field(default_factory=dict)  # that line
    best_return: float | None = None
    reached_goal: bool = False
    seconds: float = 0.0
    given_to_auto: dict[str, Any] | None = None  # the user's `algo_kwargs`, if `auto` chose
    time_limit: int | None = None  # the environment's, as `auto` was told it
    findings: list[str] = field(default_factory=list)  # of `auto`, in its warm-up or its logs
    before_findings: dict[str, Any] = field(default_factory=dict)  # the keys that those changed
    defaults: dict[str, Any] = field(default_factory=dict)  # its own, where they are not today's
    logged: Metrics = field(default_factory=dict)  # the user's own, for the next line
    baselines: dict[str, Metrics] = field(default_factory=dict)  # that wait for a folder
    baseline_episodes: dict[str, Any] = field(default_factory=dict)  # an episode of each
    warning: str | None = None  # from a migration, to be given when the run next steps
    horizon: Horizon = field(default_factory=Horizon)
    sources: Sources = field(default_factory=Sources)

    def __post_init__(self) -> None:
        count(self.planned_timesteps), count(self.reported_step)
        self.seconds, self.reached_goal = float(self.seconds), bool(self.reached_goal)
        self.best_return = None if self.best_return is None else float(self.best_return)
        self.metrics = {name: value + 0 for name, value in self.metrics.items()}
        self.logged = {name: float(value) for name, value in self.logged.items()}
        self.baselines = {name: dict(scores) for name, scores in self.baselines.items()}
        self.baseline_episodes = dict(self.baseline_episodes)
        self.defaults, self.before_findings = dict(self.defaults), dict(self.before_findings)
        self.findings = list(map(str, self.findings))
        self.time_limit = None if self.time_limit is None else count(self.time_limit)
        self.warning = None if self.warning is None else str(self.warning)

    @classmethod
    def restored(cls, state: Tree) -> "Progress":
        horizon, sources = Horizon(**state["horizon"]), Sources(**state["sources"])
        return cls(**{**state, "horizon": horizon, "sources": sources})

    def summary(self, counters: Metrics) -> Metrics:
        """The last line of metrics, brought up to date by `counters`, and the best return."""
        best = {} if self.best_return is None else {"best_eval_return": self.best_return}
        return self.metrics | counters | best
