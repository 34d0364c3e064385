"""A run's state: its config, agent, environments and progress, and their checkpoint."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_class_for
from rl_training.agents.saving import saved_options, saved_spec
from rl_training.algorithms.registry import get_algorithm_spec
from rl_training.config.fields import positive_count, whole_number
from rl_training.config.train import AgentOptions, TrainConfig
from rl_training.envs.making import EnvFactory
from rl_training.errors import CheckpointError, DamagedCheckpointError
from rl_training.runtime.callbacks import Metrics
from rl_training.runtime.collector import Collector
from rl_training.runtime.environments import Environments, Remote
from rl_training.runtime.evaluation import Evaluator
from rl_training.runtime.folder import RunFolder
from rl_training.runtime.resolving import require_fit, resolve
from rl_training.runtime.signals import StopRequest
from rl_training.storage.file import Checkpoint, write_checkpoint
from rl_training.storage.tree import checkpoint_errors, count


@dataclass
class Progress:
    planned_timesteps: int  # the total that the schedules were fixed for
    reported_step: int = 0  # that of the last line of metrics
    metrics: Metrics = field(default_factory=dict)  # that line
    best_return: float | None = None
    reached_goal: bool = False
    seconds: float = 0.0

    def __post_init__(self) -> None:
        count(self.planned_timesteps), count(self.reported_step)
        self.seconds, self.reached_goal = float(self.seconds), bool(self.reached_goal)
        self.best_return = None if self.best_return is None else float(self.best_return)
        self.metrics = {name: value + 0 for name, value in self.metrics.items()}


@dataclass
class Location:
    """The checkpoint that a run was loaded from or last wrote, and the folder that it is in."""

    folder: RunFolder
    digest: str | None  # None while the folder has no checkpoint
    fall_back: "Callable[[CheckpointError], Run] | None" = None  # if its replay proves damaged
    fell_back: bool = False  # the folder's latest checkpoint is damaged
    pinned: bool = False  # the user named this folder, so the run must not move to another


class Run:
    def __init__(
        self, config: TrainConfig, agent: Agent, environments: Environments, progress: Progress
    ) -> None:
        self.config, self.agent, self.progress = config, agent, progress
        self.environments = environments
        self.collector = Collector(config, environments, agent)
        self.evaluator = Evaluator(config, environments, agent, self.collector.statistics)
        self.location: Location | None = None
        self.stop_request: StopRequest | None = None  # set while the run is training

    @classmethod
    def new(
        cls,
        config: TrainConfig,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        *,
        may_import: bool = True,
        cluster: Remote | None = None,
    ) -> "Run":
        config = resolve(config, own_env=env is not None, may_import=may_import)
        environments = Environments(config, env, eval_env, cluster)
        environments.discover()
        config, spec = environments.config, get_algorithm_spec(config.algo)
        require_fit(config, environments.spaces[1])
        options = AgentOptions(
            seed=config.seed, device=config.device, backend=config.backend, threads=config.threads
        )
        parts = (spec, spec.settings(**config.algo_kwargs), options, *environments.spaces)
        agent = agent_class_for(spec.settings).of(*parts)
        agent.replay.open()  # one that cannot fit in memory is refused now
        return cls(config, agent, environments, Progress(config.total_timesteps))

    @classmethod
    def restored(
        cls,
        checkpoint: Checkpoint,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        *,
        device: str | None = None,
        backend: str | None = None,
        cluster: Remote | None = None,
    ) -> "Run":
        """No environment is made and no replay is read until training or evaluation needs it."""
        spec, options = saved_spec(checkpoint), saved_options(checkpoint, device, backend)
        agent = agent_class_for(spec.settings).restored(checkpoint, spec, options)
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["run"]
            config = TrainConfig(**saved["config"])
        environments = Environments(config, env, eval_env, cluster)
        environments.spaces = agent.observations, agent.actions
        with checkpoint_errors(checkpoint.path):
            run = cls(config, agent, environments, Progress(**saved["progress"]))
            run.collector.restore(saved["collector"])
        return run

    def with_replay(self) -> "Run":
        """This run with its replay read, or its folder's previous one if that proves damaged."""
        try:
            self.agent.replay.open()
        except DamagedCheckpointError as damage:
            if self.location is None or self.location.fall_back is None:
                raise
            return self.location.fall_back(damage).with_replay()
        return self

    def save(self, path: Path, with_experience: bool = True, keep_as: Path | None = None) -> str:
        run = {
            "config": self.config.model_dump(),
            "progress": dataclasses.asdict(self.progress),
            "collector": self.collector.state(with_experience),
        }
        tree = {"agent": self.agent.state(with_experience), "run": run}
        return write_checkpoint(path, tree, keep_as)

    def evaluate(self, num_episodes: int | None = None, seed: int | None = None) -> Metrics:
        episodes = self.config.eval_episodes if num_episodes is None else num_episodes
        episodes = positive_count(episodes, "num_episodes")
        seed = None if seed is None else whole_number(seed, "seed", 0)
        metrics = self.evaluator(episodes, seed, StopRequest())
        assert metrics is not None
        return metrics

    def stop(self) -> None:
        if self.stop_request is not None:
            self.stop_request.requested = True

    def close(self) -> None:
        self.collector.close()
        self.evaluator.close()
        self.environments.close_all()
