"""How a new run's agent comes about: from its spaces, `auto`, an earlier agent and a dataset."""

import logging
from pathlib import Path

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_class_for
from rl_training.agents.saving import saved_spec
from rl_training.agents.warm_start import saved_settings, shared_settings, warm_start
from rl_training.algorithms.registry import get_algorithm_spec, is_auto
from rl_training.config.train import AgentOptions, TrainConfig
from rl_training.data.datasets.dataset import Dataset
from rl_training.data.datasets.fitting import fit, refuse_action_keys, require_numbers, spaces_in
from rl_training.data.datasets.reading import read_dataset, settings_of
from rl_training.envs.actions import actions_for, actions_from
from rl_training.envs.observations import nested, observations_for, observations_from, space_in
from rl_training.runtime.environments import Environments
from rl_training.runtime.folder import best_checkpoint
from rl_training.runtime.recipes import Earlier, Task, chosen
from rl_training.runtime.resolving import require_fit, with_settings_resolved
from rl_training.storage.file import read_checkpoint
from rl_training.storage.tree import checkpoint_errors

_log = logging.getLogger(__name__)


class Start:
    """It takes a resolved config and discovered environments, and completes the config.

    With `may_grow`, the user has not sized replay, so it is made large enough for the dataset.
    """

    def __init__(
        self, config: TrainConfig, environments: Environments, may_grow: bool = True
    ) -> None:
        self.config, self._environments, self._earlier = config, environments, None
        if config.init_from is not None:
            self._earlier = read_checkpoint(best_checkpoint(Path(config.init_from).expanduser()))
        self._dataset = self._read_dataset()
        self._keep_earlier_encoding()
        if is_auto(config.algo):
            self.config = with_settings_resolved(chosen(config, self._task()))
        require_fit(self.config, environments.spaces[1])
        if self._dataset is not None:
            fit(self._dataset, *environments.spaces)
            self._make_room(len(self._dataset), may_grow)

    def _read_dataset(self) -> Dataset | None:
        config, environments = self.config, self._environments
        if config.dataset is None:
            return None
        settings = settings_of(config.dataset)
        if environments.can_evaluate:
            refuse_action_keys(settings, "the environment has its action space")
        require_numbers(dataset := read_dataset(settings))
        if not environments.can_evaluate:
            kind = None if is_auto(config.algo) else get_algorithm_spec(config.algo).settings
            spaces = spaces_in(dataset, settings, None if kind is None else kind.continuous)
            actions, encoder = actions_for(spaces[1]), config.algo_kwargs.get("encoder", "auto")
            environments.spaces = observations_for(spaces[0], actions, encoder), actions
            if self._earlier and not (settings.action_low or settings.action_high):
                with checkpoint_errors(self._earlier.path):  # logs need not reach the bounds
                    actions = actions_from(self._earlier.tree["agent"]["actions"])
                environments.spaces = environments.spaces[0], actions
            _log.info("The dataset's actions are taken as %s.", actions.space())
        return dataset

    def _keep_earlier_encoding(self) -> None:
        """The earlier networks need their inputs as they had them, such as with no padding."""
        if self._earlier is not None:
            observations, actions = self._environments.spaces
            with checkpoint_errors(self._earlier.path):
                described = self._earlier.tree["agent"]["observations"]
                if space_in(described) == space_in(observations.describe()):
                    self._environments.spaces = observations_from(described), actions

    def _task(self) -> Task:
        (observations, actions), earlier = self._environments.spaces, None
        if self._earlier is not None:
            settings = saved_settings(self._earlier)
            earlier = Earlier(saved_spec(self._earlier).name, settings, shared_settings(settings))
        return Task(observations.layout, actions, self._environments.time_limit, earlier)

    def _make_room(self, rows: int, may_grow: bool) -> None:
        config, keys = self.config, self.config.algo_kwargs
        copies = 1 + keys.get("hindsight_goals", 0)
        if may_grow:
            capacity = max(keys["buffer_capacity"], copies * (rows + config.total_timesteps))
            self.config = config.replace(algo_kwargs=keys | {"buffer_capacity": capacity})
        elif keys["buffer_capacity"] < copies * rows:
            raise get_algorithm_spec(config.algo).settings.error(
                "buffer_capacity",
                f"is {keys['buffer_capacity']:,}, but the dataset needs {copies * rows:,}. "
                "Remove it, and replay is sized for the dataset.",
            )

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
            warm_start(agent, self._earlier)
        for _, obs, actions, rewards, following, *flags in (
            self._dataset.chunks() if self._dataset else ()
        ):
            agent.add_transitions(nested(obs), actions, rewards, nested(following), *flags)
        return agent
