"""What a run's checkpoint records of its past, beside the agent and the environments."""

from dataclasses import dataclass, field
from typing import Any

from rl_training.run.callbacks import Metrics
from rl_training.run.horizon import Horizon
from rl_training.run.sources import Sources
from rl_training.storage.tree import Tree, count


@dataclass
class Progress:
    planned_timesteps: int  # the total that the schedules were fixed for
    reported_step: int = 0  # that of the last line of metrics
    metrics: Metrics = field(default_factory=dict)  # that line
    best_return: float | None = None
    reached_goal: bool = False
    seconds: float = 0.0
    given_to_auto: dict[str, Any] | None = None  # the user's `algo_kwargs`, if `auto` chose
    defaults: dict[str, Any] = field(default_factory=dict)  # its own, where they are not today's
    logged: Metrics = field(default_factory=dict)  # the user's own, for the next line
    baselines: dict[str, Metrics] = field(default_factory=dict)  # that wait for a folder
    horizon: Horizon = field(default_factory=Horizon)
    sources: Sources = field(default_factory=Sources)

    def __post_init__(self) -> None:
        count(self.planned_timesteps), count(self.reported_step)
        self.seconds, self.reached_goal = float(self.seconds), bool(self.reached_goal)
        self.best_return = None if self.best_return is None else float(self.best_return)
        self.metrics = {name: value + 0 for name, value in self.metrics.items()}
        self.logged = {name: float(value) for name, value in self.logged.items()}
        self.baselines = {name: dict(scores) for name, scores in self.baselines.items()}
        self.defaults = dict(self.defaults)

    @classmethod
    def restored(cls, state: Tree) -> "Progress":
        horizon, sources = Horizon(**state["horizon"]), Sources(**state["sources"])
        return cls(**{**state, "horizon": horizon, "sources": sources})
