"""A run's state: its config, agent, environments and progress, to and from a checkpoint."""

import contextlib
import copy
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import restored_agent
from rl_training.agents.locking import reading
from rl_training.algorithms.registry import AUTO, is_auto
from rl_training.config.conventions import Conventions
from rl_training.config.dataset import from_checkpoint
from rl_training.config.train import TrainConfig
from rl_training.envs.factory import EnvFactory
from rl_training.envs.traces import Tracer
from rl_training.envs.wrappers import changing
from rl_training.envs.wrapping import Wrapping
from rl_training.errors import CheckpointError, InputError
from rl_training.policy.policy import Policy
from rl_training.run.callbacks import BUILT_IN_METRICS, Metrics, run_metrics
from rl_training.run.environments import Environments, Remote
from rl_training.run.evaluation import Evaluator, Request
from rl_training.run.folder import Location, RunFolder
from rl_training.run.plan import Plan
from rl_training.run.progress import Progress
from rl_training.run.recipes import rescheduled
from rl_training.run.rollout import Rollout
from rl_training.run.spec import resolve
from rl_training.run.warm_up import begin_warm_up, end_warm_up
from rl_training.spaces.values import rewards_of
from rl_training.storage.file import Checkpoint, read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors

_SMALL_REPLAY = 1_000


class RunState:
    def __init__(
        self, config: TrainConfig, agent: Agent, environments: Environments, progress: Progress
    ) -> None:
        self.config, self.agent, self.progress = config, agent, progress
        self.environments, self.lock = environments, agent.lock
        self.rollout = Rollout(config, environments, agent)
        self.evaluator = Evaluator(config, environments)
        self.location: Location | None = None
        self._run_metrics = run_metrics(config)
        self._replay = agent.replay  # `load` and `reset` give the agent another
        self._policy: tuple[Policy, Policy] | None = None  # the agent's, and that with wrappers

    @classmethod
    def new(
        cls,
        config: TrainConfig,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        *,
        may_import: bool = True,
        cluster: Remote | None = None,
        folder: RunFolder | None = None,
    ) -> "RunState":
        given = {"own_env": env is not None, "own_eval_env": eval_env is not None}
        resolved = resolve(config, may_import=may_import, **given)
        environments = Environments(resolved, env, eval_env, cluster)
        if environments.can_evaluate:
            environments.discover()
        plan = Plan(environments.config, environments, config.algo_kwargs)
        total = plan.config.total_timesteps
        progress = Progress(
            total, findings=plan.findings, defaults=plan.defaults, sources=plan.sources
        )
        state = cls(plan.config, plan.agent(), environments, progress)
        if is_auto(config.algo):
            keys, progress.time_limit = plan.config.algo_kwargs, environments.time_limit
            progress.given_to_auto = {key: keys.get(key) for key in config.algo_kwargs}
            begin_warm_up(state.agent, plan.config)
        state.rollout.begin_with(plan.statistics)
        state.location = Location(folder, None) if folder else None
        return state

    @classmethod
    def restored(
        cls,
        checkpoint: Checkpoint,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        cluster: Remote | None = None,
        **choices: Any,
    ) -> "RunState":
        """No environment is made and no replay is read until training or evaluation needs it."""
        if "run" not in checkpoint.tree:
            raise CheckpointError(
                f"{checkpoint.path} holds a step-wise agent, which has no environment or config. "
                "Open it in Python, with rl_training.load."
            )
        agent = restored_agent(checkpoint, **choices)
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["run"]
            config = TrainConfig(**saved["config"] | {"algo": agent.spec.name})
            if config.dataset is not None:
                config = config.replace(dataset=from_checkpoint(config.dataset))
            json.dumps([saved["progress"], saved["conventions"]])  # they hold no array
            conventions = Conventions(**saved["conventions"])
        if (threads := choices.get("threads")) is not None:
            config = config.replace(threads=threads)
        if choices.get("precision") is not None:
            where = {"device", "backend", "precision"}
            config = config.replace(**agent.options.model_dump(include=where))
        environments = Environments(config, env, eval_env, cluster, conventions)
        environments.spaces = agent.observations, agent.actions
        with checkpoint_errors(checkpoint.path):
            environments.wrapping = saved["wrapping"] and Wrapping(**saved["wrapping"])
            environments.own.restore(saved["own_environments"])
            state = cls(config, agent, environments, Progress.restored(saved["progress"]))
            state.rollout.restore(saved["collector"])
            state.policy()  # so that damaged stages are refused now
        state.location = Location.of(checkpoint)
        return state

    def policy(self) -> Policy:
        """The live networks behind the run's wrappers."""
        if self._policy is None or self._policy[0] is not self.agent.policy:
            wrapping, inner = self.environments.wrapping or Wrapping(), self.agent.policy
            self._policy = inner, inner.behind(wrapping, self.rollout.statistics)
        return self._policy[1]

    def tracer(self, for_plots: bool) -> Tracer:
        return Tracer(self.progress.sources.columns, self.config.measures, for_plots)

    def unknown_wrappers(self) -> list[str]:
        """Those that change readings or commands, in a file that does not record how."""
        if self.environments.wrapping is not None:
            return []
        running = {x.partition(".")[0].rstrip("0123456789") for x in self.rollout.statistics()}
        return changing(self.config.wrappers, rewards=False) + sorted(running - {"NormalizeReward"})

    @property
    def position(self) -> int:
        """Offline updates and then steps, as far as they have been made."""
        steps, offline = self.agent.total_steps, self.config.offline_updates
        return steps + (offline if steps else min(offline, self.agent.updates))

    def counters(self) -> Metrics:
        """A stored run's learner may have a stat with the name of a metric, which is left out."""
        agent, taken = self.agent, self._run_metrics
        stats = agent.executor.losses() if agent.updates else {}
        return {
            "total_steps": agent.total_steps,
            "updates": agent.updates,
            **self.rollout.metrics(),
            **agent.episodes.explorer.metrics(agent.total_steps),
            **(agent.parts.prices.metrics() if agent.parts.prices else {}),
            **{name: value for name, value in stats.items() if name not in taken},
        }

    def summary(self) -> Metrics:
        return self.progress.summary(self.counters())

    def follow_agent(self) -> None:
        """After the agent's own `load` or `reset`, its settings count, and a new history begins."""
        if self.agent.replay is not self._replay:
            self._replay, self.location = self.agent.replay, None
            self.config = self.config.replace(algo_kwargs=self.agent.settings.active())
            self.progress = Progress(self.progress.planned_timesteps)

    def plan_for(self, total: int | None) -> None:
        """Let `auto` choose again for a budget that it learns of only now, if nothing is lost."""
        self.follow_agent()
        given, agent = self.progress.given_to_auto, self.agent
        used = self.location or agent.total_steps or len(agent.replay) or agent.executor.lent
        if not total or given is None or used or "total_timesteps" in self.config.model_fields_set:
            return
        asked = self.config.replace(algo=AUTO, algo_kwargs=given, total_timesteps=total)
        plan = Plan(asked, self.environments, given)
        agent.take(plan.agent().parts)
        begin_warm_up(agent, plan.config)
        self.config, self._replay = plan.config, agent.replay
        self.progress = dataclasses.replace(
            self.progress,
            findings=plan.findings,
            planned_timesteps=total,
            defaults=plan.defaults,
            sources=plan.sources,
        )
        self.rollout.begin_with(plan.statistics)

    def extend_to(self, total: int) -> None:
        """Give `auto`'s run the schedules of this total, if that is above the planned one."""
        self.follow_agent()
        agent, given = self.agent, self.progress.given_to_auto
        planned = self.progress.planned_timesteps
        if given is None or total <= planned or not self.environments.conventions.follows_budget:
            return
        keys = rescheduled(self.config, self.environments.spaces, given, planned, total)
        if agent.updates:
            keys["learning_starts"] = agent.settings.learning_starts
        if agent.replay.added > agent.replay.capacity:  # its rows have gone round
            keys["buffer_capacity"] = agent.replay.capacity
        agent.change_schedules(type(agent.settings)(**keys))
        self.config, self._replay = self.config.replace(algo_kwargs=keys), agent.replay
        self.progress.planned_timesteps = total

    def warm_up_left(self) -> float:
        """The steps until `auto` surveys its warm-up. If that is due, it does so now."""
        if (tape := self.agent.parts.tape) is not None and len(tape) == tape.capacity:
            with self.lock.mutex:
                self.config = end_warm_up(self.agent, tape, self.config, self.progress)
                self._replay, tape = self.agent.replay, None
        return math.inf if tape is None else tape.capacity - len(tape)

    def _tree(self, with_experience: bool) -> Tree:
        self.follow_agent()
        run = {
            "config": self.config.model_dump(),
            "progress": dataclasses.asdict(self.progress),
            "collector": self.rollout.state(with_experience),
            "own_environments": self.environments.own.recorded,
            "conventions": dataclasses.asdict(self.environments.conventions),
            "wrapping": self.environments.wrapping and self.environments.wrapping.state(),
        }
        return {"agent": self.agent.state(with_experience), "run": run}

    @reading
    def save(self, path: Path, with_experience: bool = True, keep_as: Path | None = None) -> str:
        return write_checkpoint(path, self._tree(with_experience), keep_as)

    @reading
    def __deepcopy__(self, memo: dict[int, Any]) -> "RunState":
        """The copy makes environments of its own, and replays their episodes."""
        checkpoint = Checkpoint(Path("a copy"), "", self._tree(True), [])
        twin = RunState.restored(checkpoint, *self.environments.own.factories)
        twin.agent.replay.open()
        twin.environments.own = copy.copy(self.environments.own)
        twin.location = copy.copy(self.location)
        return twin

    def keep_baselines(self) -> None:
        if self.location is not None:
            progress = self.progress
            self.location.folder.add_baselines(progress.baselines, progress.baseline_episodes)
            progress.baselines, progress.baseline_episodes = {}, {}

    @reading
    def log(self, values: dict[str, Any]) -> None:
        own = run_metrics(self.config) | {
            *BUILT_IN_METRICS,
            *self.agent.executor.learner.stat_names,
        }
        if taken := sorted(own & values.keys()):
            raise InputError(f"{taken[0]} is one of the run's own metrics. Choose another name.")
        self.progress.logged |= {k: float(rewards_of(x, 1, k)[0]) for k, x in values.items()}

    def changed_scores(self, path: Path) -> tuple[float, float] | None:
        """A best checkpoint's mean return then and here, unless chance explains the difference."""
        try:
            best = RunState.restored(read_checkpoint(path), device=self.agent.options.device)
        except CheckpointError:
            return None
        self.evaluator.close()
        request = Request(best.policy(), best.progress.horizon)
        with contextlib.closing(Evaluator(self.config, self.environments)) as evaluator:
            now = evaluator(self.config.eval_episodes, None, request)
        assert now is not None
        then = best.progress.metrics
        means = then["eval_return_mean"], now["eval_return_mean"]
        error = math.hypot(then["eval_return_std"], now["eval_return_std"])
        error /= math.sqrt(self.config.eval_episodes)
        return None if math.isclose(*means, rel_tol=1e-4, abs_tol=2 * error) else means

    def close(self) -> None:
        self.rollout.close()
        self.evaluator.close()
        self.environments.close_all()


def require_trainable(config: TrainConfig) -> TrainConfig:
    """Refuse what `train` would, without writing anything. It returns the run's config.

    The device and the memory are not checked, because the run may go to another machine.
    """
    small = config.replace(device="cpu", backend="torch", precision="auto")
    if config.dataset is None:
        small = small.replace(algo_kwargs=config.algo_kwargs | {"buffer_capacity": _SMALL_REPLAY})
    with contextlib.closing(RunState.new(small)) as state:
        if config.dataset is None:
            return Plan(resolve(config), state.environments, config.algo_kwargs).config
        return state.config.replace(**config.model_dump(include={"device", "backend", "precision"}))
