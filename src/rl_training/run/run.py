"""A run's state: its config, agent, environments and progress, and their checkpoint."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_class_for
from rl_training.agents.locking import reading
from rl_training.agents.saving import saved_options, saved_spec
from rl_training.algorithms.registry import AUTO, is_auto
from rl_training.config.conventions import Conventions
from rl_training.config.dataset import from_checkpoint
from rl_training.config.fields import positive_count, whole_number
from rl_training.config.train import TrainConfig
from rl_training.datasets.recording import Recording
from rl_training.envs.making import EnvFactory
from rl_training.envs.wrappers import changing
from rl_training.envs.wrapping import Wrapping
from rl_training.errors import CheckpointError, DamagedCheckpointError, InputError, warn
from rl_training.policy.policy import Policy
from rl_training.run.callbacks import BUILT_IN_METRICS, Metrics
from rl_training.run.collector import Collector
from rl_training.run.environments import Environments, Remote
from rl_training.run.evaluation import Controller, Evaluator, Request
from rl_training.run.folder import RunFolder
from rl_training.run.history import Progress
from rl_training.run.own_environments import OwnEnvironments
from rl_training.run.recipes import rescheduled
from rl_training.run.resolving import resolve
from rl_training.run.shipping import BestCheckpoint
from rl_training.run.signals import StopRequest
from rl_training.run.starting import Start
from rl_training.spaces.values import rewards_of
from rl_training.storage.file import Checkpoint, read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors

Answer = TypeVar("Answer")

_log = logging.getLogger(__name__)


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
        self,
        config: TrainConfig,
        agent: Agent,
        environments: Environments,
        progress: Progress,
        own: OwnEnvironments,
    ) -> None:
        self.own, self.lock = own, agent.lock
        self._replay = agent.replay  # `load` and `reset` give the agent another
        self.config, self.agent, self.progress = config, agent, progress
        self.environments = environments
        self.collector = Collector(config, environments, agent)
        self.evaluator = Evaluator(config, environments)
        self.best: BestCheckpoint[Run] | None = None  # what it acts as, if it is a loaded folder
        self._policy: tuple[Policy, Policy] | None = None  # the agent's, and that with wrappers
        self._found_endless = False  # by `evaluate`, which must not disturb training
        self._said_unknown = False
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
        own = OwnEnvironments(env, eval_env)
        given = {"own_env": env is not None, "own_eval_env": eval_env is not None}
        environments = Environments(
            resolve(config, may_import=may_import, **given), env, eval_env, cluster
        )
        if environments.can_evaluate:
            environments.discover()
        start = Start(environments.config, environments, config.algo_kwargs)
        progress = Progress(
            start.config.total_timesteps, defaults=start.defaults, sources=start.sources
        )
        if is_auto(config.algo):
            keys = start.config.algo_kwargs
            progress.given_to_auto = {key: keys.get(key) for key in config.algo_kwargs}
        run = cls(start.config, start.agent(), environments, progress, own)
        run.collector.begin_with(start.statistics)
        return run

    @property
    def policy(self) -> Policy:
        """The live networks behind the run's wrappers."""
        if self._policy is None or self._policy[0] is not self.agent.policy:
            return self._put_policy_together()
        return self._policy[1]

    def _put_policy_together(self) -> Policy:
        wrapping, inner = self.environments.wrapping or Wrapping(), self.agent.policy
        self._policy = inner, inner.behind(wrapping, self.collector.statistics)
        return self._policy[1]

    @property
    def shipped(self) -> Policy:
        """The policy that `predict` and `evaluate` use."""
        if self.best is not None and not self.best.stands_for(self.agent):
            self.best = None
        return (self if self.best is None else self.best.load()).policy

    def unknown_wrappers(self) -> list[str]:
        """Those that change readings or commands, in a file that does not record how."""
        if self.environments.wrapping is not None:
            return []
        running = {
            name.partition(".")[0].rstrip("0123456789") for name in self.collector.statistics()
        }
        return changing(self.config.wrappers, rewards=False) + sorted(running - {"NormalizeReward"})

    @reading
    def ask(self, question: Callable[[Policy], Answer]) -> Answer:
        if not self._said_unknown:
            self._said_unknown = True
            if names := self.unknown_wrappers():
                _log.warning(
                    "This run is of an earlier format, so it takes observations as %s gives them. "
                    "A new run with init_from takes the bare environment's.",
                    names[0],
                )
        self.follow_agent()
        return question(self.shipped)

    @property
    def position(self) -> int:
        """Offline updates and then steps, as far as they have been made."""
        steps, offline = self.agent.total_steps, self.config.offline_updates
        return steps + (offline if steps else min(offline, self.agent.updates))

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
            if config.dataset is not None:
                config = config.replace(dataset=from_checkpoint(config.dataset))
            conventions = Conventions(**saved["conventions"])
        environments = Environments(config, env, eval_env, cluster, conventions)
        environments.spaces = agent.observations, agent.actions
        with checkpoint_errors(checkpoint.path):
            environments.wrapping = saved["wrapping"] and Wrapping(**saved["wrapping"])
            own = OwnEnvironments(env, eval_env)
            own.restore(saved["own_environments"])
            run = cls(config, agent, environments, Progress.restored(saved["progress"]), own)
            run.collector.restore(saved["collector"])
            run._put_policy_together()  # so that damaged stages are refused now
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

    def follow_agent(self) -> None:
        """After the agent's own `load` or `reset`, its settings count, and a new history begins."""
        if self.agent.replay is not self._replay:
            self._replay, self.location, self.best = self.agent.replay, None, None
            self.config = self.config.replace(algo_kwargs=self.agent.settings.active())
            self.progress = Progress(self.progress.planned_timesteps)

    def plan_for(self, total: int) -> None:
        """Let `auto` choose again for a budget that it learns of only now, if nothing is lost."""
        self.follow_agent()
        given, agent = self.progress.given_to_auto, self.agent
        used = self.location or agent.total_steps or len(agent.replay) or agent.executor.lent
        if given is None or used or "total_timesteps" in self.config.model_fields_set:
            return
        asked = self.config.replace(algo=AUTO, algo_kwargs=given, total_timesteps=total)
        start = Start(asked, self.environments, given)
        agent.become(start.agent())
        self.config, self._replay = start.config, agent.replay
        self.progress = dataclasses.replace(
            self.progress, planned_timesteps=total, defaults=start.defaults, sources=start.sources
        )
        self.collector.begin_with(start.statistics)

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

    def _state(self, with_experience: bool) -> Tree:
        self.follow_agent()
        run = {
            "config": self.config.model_dump(),
            "progress": dataclasses.asdict(self.progress),
            "collector": self.collector.state(with_experience),
            "own_environments": self.own.recorded,
            "conventions": dataclasses.asdict(self.environments.conventions),
            "wrapping": self.environments.wrapping and self.environments.wrapping.state(),
        }
        return {"agent": self.agent.state(with_experience), "run": run}

    @reading
    def save(self, path: Path, with_experience: bool = True, keep_as: Path | None = None) -> str:
        return write_checkpoint(path, self._state(with_experience), keep_as)

    @reading
    def __deepcopy__(self, memo: dict[int, Any]) -> "Run":
        """The copy makes environments of its own, and replays their episodes."""
        state = Checkpoint(Path("a copy"), "", self._state(True), [])
        twin = Run.restored(state, *self.own.factories)
        twin.agent.replay.open()
        twin.own, twin.location = copy.copy(self.own), copy.copy(self.location)
        twin.best = self.best and self.best.unread()
        return twin

    def evaluate(
        self,
        num_episodes: int | None = None,
        seed: int | None = None,
        policy: Controller | None = None,
        log: Recording | None = None,
    ) -> Metrics:
        episodes = self.config.eval_episodes if num_episodes is None else num_episodes
        episodes = positive_count(episodes, "num_episodes")
        seed = None if seed is None else whole_number(seed, "seed", 0)
        if policy is not None and not callable(policy):
            raise InputError(f"policy takes a function of an observation, not {policy!r}.")
        if substitution := self.own.substitution(self.config, training=False):
            warn(substitution)
        self.follow_agent()
        horizon = dataclasses.replace(self.progress.horizon)
        horizon.endless |= self._found_endless and policy is None
        metrics = self.evaluator(
            episodes, seed, Request(self.shipped, horizon, StopRequest(), policy, log)
        )
        self._found_endless |= horizon.endless and policy is None
        assert metrics is not None
        return metrics

    def keep_baselines(self) -> None:
        if self.location is not None:
            self.location.folder.add_baselines(self.progress.baselines)
            self.progress.baselines = {}

    @reading
    def log(self, values: dict[str, Any]) -> None:
        own = {f"{kind}_{key}" for kind in ("eval", "episode") for key in self.config.info_keys}
        own |= {*BUILT_IN_METRICS, *self.agent.executor.learner.stat_names}
        if taken := sorted(own & values.keys()):
            raise InputError(f"{taken[0]} is one of the run's own metrics. Choose another name.")
        self.progress.logged |= {k: float(rewards_of(x, 1, k)[0]) for k, x in values.items()}

    def changed_scores(self, path: Path) -> tuple[float, float] | None:
        """A best checkpoint's mean return then and here, unless chance explains the difference."""
        try:
            best = Run.restored(read_checkpoint(path), device=self.agent.options.device)
        except CheckpointError:
            return None
        self.evaluator.close()
        request = Request(best.policy, best.progress.horizon, StopRequest())
        with contextlib.closing(Evaluator(self.config, self.environments)) as evaluator:
            now = evaluator(self.config.eval_episodes, None, request)
        assert now is not None
        then = best.progress.metrics
        means = then["eval_return_mean"], now["eval_return_mean"]
        error = math.hypot(then["eval_return_std"], now["eval_return_std"])
        error /= math.sqrt(self.config.eval_episodes)
        return None if math.isclose(*means, rel_tol=1e-4, abs_tol=2 * error) else means

    def stop(self) -> None:
        if self.stop_request is not None:
            self.stop_request.request()

    def close(self) -> None:
        self.collector.close()
        self.evaluator.close()
        self.environments.close_all()
