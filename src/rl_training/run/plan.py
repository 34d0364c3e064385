"""A new run's plan: its config and agent, from its spaces, `auto`, `init_from` and a dataset."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_with
from rl_training.agents.parts import Parts
from rl_training.agents.saving import saved_spec
from rl_training.agents.warm_start import UNITS, misfit, part_of_range, saved_settings, warm_start
from rl_training.algorithms.registry import get_algorithm_spec, is_auto
from rl_training.config.train import AgentOptions, TrainConfig
from rl_training.datasets.checks import fit, refuse_action_keys, require_numbers, spaces_in
from rl_training.datasets.dataset import Chunk, Dataset, refusal
from rl_training.datasets.reading import settings_of
from rl_training.envs.statistics import Statistics, unpacked
from rl_training.envs.wrappers import changing
from rl_training.envs.wrapping import Wrapping
from rl_training.policy.past import Past
from rl_training.replay.replay import rows_that_fit
from rl_training.run.callbacks import require_own_stat_names
from rl_training.run.constraints import constraints_of
from rl_training.run.environments import Environments, spaces_for
from rl_training.run.folder import best_checkpoint
from rl_training.run.log_findings import findings_in_logs
from rl_training.run.logs import WrappedLogs, digest_of, needs_wrapping, read_logs, require_within
from rl_training.run.progress import Sources
from rl_training.run.recipes import Task, apply_recipe
from rl_training.run.spec import require_fit, with_settings_resolved
from rl_training.spaces.actions import actions_for, actions_from
from rl_training.spaces.names import misplaced, names_key
from rl_training.spaces.nesting import nested
from rl_training.spaces.observations import observations_for, observations_from, space_in
from rl_training.storage.file import read_checkpoint
from rl_training.storage.tree import checkpoint_errors

_log = logging.getLogger(__name__)


class EarlierRun:
    """What `init_from` names, and whether a new run gives its networks the same inputs."""

    def __init__(self, name: str) -> None:
        self.checkpoint = checkpoint = read_checkpoint(best_checkpoint(Path(name).expanduser()))
        self.algo, self.settings = saved_spec(checkpoint).name, saved_settings(checkpoint)
        self.sources = Sources()
        self.statistics: Statistics | None = None  # its wrappers'
        self._wrapping: Wrapping | None = None
        self._wrappers: list[dict] | None = None  # a step-wise agent knows of none
        with checkpoint_errors(checkpoint.path):
            agent, run = checkpoint.tree["agent"], checkpoint.tree.get("run")
            self.observations = observations_from(agent["observations"])
            self.actions = actions_from(agent["actions"])
            if run is not None:
                config = TrainConfig(**run["config"])
                self.sources = Sources(**run["progress"]["sources"])
                self._wrappers = config.wrappers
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
        if part := misplaced(self.sources.columns, columns):
            raise misfit(
                self.checkpoint,
                f"the columns {self.sources.columns[part]} as {part}, not {columns.get(part)}. "
                f"List them in that order under dataset.{part}",
            )


class Plan:
    """It takes a resolved config and discovered environments, and completes the config.

    `given` are the `algo_kwargs` that the user set. The others may follow the dataset, the earlier
    agent or the machine's memory, and are then among the run's `defaults`.
    """

    def __init__(
        self, config: TrainConfig, environments: Environments, given: Iterable[str]
    ) -> None:
        self.config, self._environments, self._given = config, environments, {*given}
        self.defaults: dict[str, object] = {}
        self.findings: list[str] = []  # of `auto`, in the logs
        self.sources, surface = Sources(), environments.surface
        self.statistics = surface and surface.statistics  # that the wrappers begin with
        self._earlier = None if config.init_from is None else EarlierRun(config.init_from)
        self._dataset, self._wrapped = self._read_dataset(), None
        self._take_names(surface.names if surface else {})
        if self._earlier is not None:
            self._follow(self._earlier)
        self._constraints = constraints_of(config, environments, self.sources.columns)
        if is_auto(config.algo):
            (observations, actions), limit = environments.spaces, environments.time_limit
            earlier = (self._earlier.algo, self._earlier.settings) if self._earlier else None
            task = Task(observations.layout, actions, limit, earlier)
            self.config = with_settings_resolved(apply_recipe(config, task))
        require_fit(self.config, environments.spaces[1])
        if self._earlier is not None:
            self._keep_initial_range(self._earlier)
        if self._dataset is not None:
            self._wrapped = self._fit(self._dataset)
            if is_auto(config.algo) and config.offline_updates and self._earlier is None:
                self._follow_logs(self._dataset)
        self._size_replay(len(self._dataset or ()))

    def _take_names(self, declared: dict[str, list[str]]) -> None:
        logged = self.sources.columns
        if self._dataset is not None and (part := misplaced(declared, logged)):
            raise refusal(
                self._dataset.name,
                f"it has {logged.get(part)} as {part}, but the environment has {declared[part]}. "
                f"List them in that order under dataset.{part}.",
            )
        self.sources.columns = logged | declared

    def _default(self, key: str, value: object) -> None:
        keys = self.config.algo_kwargs
        if key in keys.keys() - self._given and keys[key] != value:
            self._set_default(key, value)

    def _set_default(self, key: str, value: object) -> None:
        self.config = self.config.replace(algo_kwargs=self.config.algo_kwargs | {key: value})
        self.defaults[key] = value

    def _read_dataset(self) -> Dataset | None:
        config, environments = self.config, self._environments
        if config.dataset is None:
            return None
        settings = settings_of(config.dataset)
        if environments.can_evaluate:
            refuse_action_keys(settings, "the environment has its action space")
        require_numbers(dataset := read_logs(config))
        self.sources.dataset = digest_of(dataset)
        for (array, place), names in dataset.columns.items():
            if array in ("obs", "actions"):
                self.sources.columns[names_key(array, place)] = list(names)
        if not environments.can_evaluate:
            kind = None if is_auto(config.algo) else get_algorithm_spec(config.algo).settings
            spaces = spaces_in(dataset, settings, None if kind is None else kind.continuous)
            environments.spaces = spaces_for(spaces, config)
            stated = settings.action_low or settings.action_high or settings.num_actions
            self.sources.guessed_actions = not (stated or dataset.spaces)
            if self._earlier and not stated:  # logs need not reach the bounds
                environments.spaces = environments.spaces[0], self._earlier.actions
                self.sources.guessed_actions = self._earlier.sources.guessed_actions
        return dataset

    def _follow(self, earlier: EarlierRun) -> None:
        """The earlier networks need their inputs as they had them."""
        environments, sources = self._environments, self.sources
        observations, actions = environments.spaces
        if space_in(earlier.observations.describe()) == space_in(observations.describe()):
            environments.spaces = earlier.observations, actions
        assert environments.wrapping is not None
        earlier.require_same_wrappers(self.config, environments.wrapping)
        earlier.require_same_columns(sources.columns)
        sources.init_from = earlier.checkpoint.digest
        sources.columns = earlier.sources.columns | sources.columns
        if earlier.statistics and environments.surface is not None:
            self.statistics = (self.statistics or {}) | earlier.statistics
        for key, value in earlier.settings.active().items():
            if key in UNITS and not is_auto(self.config.algo):
                self._default(key, value)

    def _keep_initial_range(self, earlier: EarlierRun) -> None:
        """Bounds that were guessed from logs are only where the earlier actor begins."""
        kept = earlier.settings.active().get("initial_range")
        if earlier.sources.guessed_actions:
            kept = kept or part_of_range(earlier.actions, self._environments.spaces[1])
        if kept and self._environments.spaces[1].continuous and "initial_range" not in self._given:
            self._set_default("initial_range", kept)

    def _fit(self, dataset: Dataset) -> WrappedLogs | None:
        surface = self._environments.surface
        if surface is None or not needs_wrapping(dataset, self.config, surface):
            fit(dataset, *self._environments.spaces)
            if surface is not None:
                require_within(dataset, surface.spaces[0])
            return None
        readings, commands = surface.bare_spaces
        fit(dataset, observations_for(readings), actions_for(commands))
        require_within(dataset, readings)
        wrapped = WrappedLogs(dataset, self.config, surface)
        if self._earlier is None or not self._earlier.statistics:
            self.statistics = wrapped.gather()
        return wrapped

    def _chunks(self, dataset: Dataset) -> Iterator[Chunk]:
        return self._wrapped.chunks(self.statistics) if self._wrapped else dataset.chunks()

    def _follow_logs(self, dataset: Dataset) -> None:
        spaces = self._environments.spaces
        for finding in findings_in_logs(self._chunks(dataset), spaces, self.config, self._given):
            _log.info("%s", finding)
            self.findings.append(str(finding))
            self.config = self.config.replace(algo_kwargs=self.config.algo_kwargs | finding.keys)

    def _size_replay(self, logged: int) -> None:
        config, keys = self.config, self.config.algo_kwargs
        copies, capacity = 1 + keys.get("hindsight_goals", 0), keys["buffer_capacity"]
        needed = copies * (logged + config.total_timesteps)
        if "buffer_capacity" in self._given:
            if capacity < copies * logged:
                raise get_algorithm_spec(config.algo).settings.error(
                    "buffer_capacity",
                    f"is {capacity:,}, but the dataset needs {copies * logged:,}. "
                    "Remove it, and replay is sized for the dataset.",
                )
            return
        observations, actions = self._environments.spaces
        settings = get_algorithm_spec(config.algo).settings(**keys)
        room = rows_that_fit(Past(settings, observations.layout, actions, self._constraints).layout)
        if capacity > room >= needed:
            capacity = room
        self._default("buffer_capacity", max(capacity, needed) if logged else capacity)

    def _add_logs(self, agent: Agent, dataset: Dataset) -> None:
        for rows, obs, actions, rewards, next_obs, *flags in self._chunks(dataset):
            columns = nested(obs), actions, rewards, nested(next_obs), *flags
            agent.add_transitions(*columns, info=dataset.info_at(rows) or None)

    def agent(self) -> Agent:
        config, spec = self.config, get_algorithm_spec(self.config.algo)
        options = AgentOptions(**config.model_dump(include=set(AgentOptions.model_fields)))
        settings = spec.settings(**config.algo_kwargs)
        spaces = self._environments.spaces
        agent = agent_with(Parts(spec, settings, options, *spaces, self._constraints))
        agent.executor.require_supported()
        require_own_stat_names(agent.executor.learner.stat_names, config)
        agent.replay.open()  # one that cannot fit in memory is refused now
        if settings.hindsight:
            agent.use_goals_of(self._environments.for_goals())
        if self._earlier is not None:
            warm_start(agent, self._earlier.checkpoint, self._earlier.sources.guessed_actions)
        if self._dataset is not None:
            self._add_logs(agent, self._dataset)
        return agent
