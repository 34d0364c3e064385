"""How a new run's agent comes about: from its spaces, `auto`, an earlier agent and a dataset."""

from collections.abc import Iterable

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_class_for
from rl_training.agents.warm_start import UNITS, part_of_range, shared_settings, warm_start
from rl_training.algorithms.registry import get_algorithm_spec, is_auto
from rl_training.config.train import AgentOptions, TrainConfig
from rl_training.datasets.dataset import Chunk, Dataset
from rl_training.datasets.fitting import fit, refuse_action_keys, require_numbers, spaces_in
from rl_training.datasets.reading import read_dataset, settings_of
from rl_training.replay.replay import rows_that_fit
from rl_training.run.earlier import EarlierRun
from rl_training.run.environments import Environments, spaces_for
from rl_training.run.recipes import Earlier, Task, chosen
from rl_training.run.resolving import require_fit, with_settings_resolved
from rl_training.run.sources import Sources, columns_of, digest_of
from rl_training.run.wrapped_logs import WrappedLogs, needs_wrapping, require_within
from rl_training.spaces.actions import actions_for
from rl_training.spaces.observations import nested, observations_for, space_in


class Start:
    """It takes a resolved config and discovered environments, and completes the config.

    `given` are the `algo_kwargs` that the user set. The others may follow the dataset, the earlier
    agent or the machine's memory, and are then among the run's `defaults`.
    """

    def __init__(
        self, config: TrainConfig, environments: Environments, given: Iterable[str]
    ) -> None:
        self.config, self._environments, self._given = config, environments, {*given}
        self.defaults: dict[str, object] = {}
        self.sources, surface = Sources(), environments.surface
        self.statistics = surface and surface.statistics  # that the wrappers begin with
        self._earlier = None if config.init_from is None else EarlierRun(config.init_from)
        self._dataset, self._wrapped = self._read_dataset(), None
        if self._earlier is not None:
            self._follow(self._earlier)
        if is_auto(config.algo):
            self.config = with_settings_resolved(chosen(config, self._task()))
        require_fit(self.config, environments.spaces[1])
        if self._earlier is not None:
            self._keep_initial_range(self._earlier)
        if self._dataset is not None:
            self._wrapped = self._fit(self._dataset)
        self._size_replay(len(self._dataset or ()))

    def _default(self, key: str, value: object) -> None:
        keys = self.config.algo_kwargs
        if key in keys.keys() - self._given and keys[key] != value:
            self.config, self.defaults[key] = (
                self.config.replace(algo_kwargs=keys | {key: value}),
                value,
            )

    def _read_dataset(self) -> Dataset | None:
        config, environments = self.config, self._environments
        if config.dataset is None:
            return None
        settings = settings_of(config.dataset)
        if environments.can_evaluate:
            refuse_action_keys(settings, "the environment has its action space")
        require_numbers(dataset := read_dataset(settings))
        self.sources.dataset, self.sources.columns = digest_of(dataset), columns_of(dataset)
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
        kept, keys = earlier.settings.active().get("initial_range"), self.config.algo_kwargs
        if earlier.sources.guessed_actions:
            kept = kept or part_of_range(earlier.actions, self._environments.spaces[1])
        if kept and self._environments.spaces[1].continuous and "initial_range" not in self._given:
            self.config = self.config.replace(algo_kwargs=keys | {"initial_range": kept})
            self.defaults["initial_range"] = kept

    def _task(self) -> Task:
        (observations, actions), earlier = self._environments.spaces, None
        if self._earlier is not None:
            settings = self._earlier.settings
            earlier = Earlier(self._earlier.algo, settings, shared_settings(settings))
        return Task(observations.layout, actions, self._environments.time_limit, earlier)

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
        room = rows_that_fit(self._environments.spaces[0].layout)
        if capacity > room >= needed:
            capacity = room
        self._default("buffer_capacity", max(capacity, needed) if logged else capacity)

    def _logs(self) -> Iterable[Chunk]:
        if self._wrapped is not None:
            return self._wrapped.chunks(self.statistics)
        return () if self._dataset is None else self._dataset.chunks()

    def agent(self) -> Agent:
        config, spec = self.config, get_algorithm_spec(self.config.algo)
        options = AgentOptions(
            seed=config.seed, device=config.device, backend=config.backend, threads=config.threads
        )
        settings = spec.settings(**config.algo_kwargs)
        agent = agent_class_for(spec.settings).of(
            spec, settings, options, *self._environments.spaces
        )
        agent.replay.open()  # one that cannot fit in memory is refused now
        if settings.hindsight:
            agent.use_goals_of(self._environments.for_goals())
        if self._earlier is not None:
            warm_start(agent, self._earlier.checkpoint, self._earlier.sources.guessed_actions)
        for _, obs, actions, rewards, following, *flags in self._logs():
            agent.add_transitions(nested(obs), actions, rewards, nested(following), *flags)
        return agent
