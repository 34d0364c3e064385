"""What `train` would refuse, found without starting a run or writing anything."""

import contextlib
from collections.abc import Mapping
from typing import Any

from rl_training.algorithms.registry import get_algorithm_spec
from rl_training.config.fields import UnknownKeysError, by_name
from rl_training.config.train import AtariSettings, TrainConfig
from rl_training.envs.making import AnyEnv, spaces_of
from rl_training.errors import ConfigError
from rl_training.run.resolving import resolve
from rl_training.spaces.actions import Actions, actions_for
from rl_training.spaces.observations import Observations, observations_for

_SMALL_REPLAY = 1_000


def config_of(values: Mapping[str, Any]) -> TrainConfig:
    """One error names the unknown keys of every section."""
    try:
        return TrainConfig(**values)
    except UnknownKeysError as error:
        unknown, named = {part.key: part for part in error.parts}, by_name(values)
    sections: list[Any] = [AtariSettings]
    with contextlib.suppress(ConfigError):
        sections.append(get_algorithm_spec(TrainConfig(algo=named.get("algo", "")).algo).settings)
    for section in sections:
        if isinstance(keys := named.get(section.prefix[0]), Mapping):
            with contextlib.suppress(ConfigError):  # other mistakes wait for their turn
                try:
                    section(**by_name(keys))
                except UnknownKeysError as error:
                    unknown |= {part.key: part for part in error.parts}
    raise UnknownKeysError.of(list(unknown.values()))


def supported_spaces(env: AnyEnv) -> tuple[Observations, Actions]:
    observations, actions = spaces_of(env)
    return observations_for(observations), actions_for(actions)


def require_trainable(config: TrainConfig) -> TrainConfig:
    """Make the run as `train` does, but for its device and memory: it may go to another machine.

    It returns the config that the run would have.
    """
    from rl_training.run.run import Run
    from rl_training.run.starting import Start

    small = config.replace(device="cpu", backend="torch")
    if config.dataset is None:
        small = small.replace(algo_kwargs=config.algo_kwargs | {"buffer_capacity": _SMALL_REPLAY})
    with contextlib.closing(Run.new(small)) as run:
        if config.dataset is None:
            return Start(resolve(config), run.environments, config.algo_kwargs).config
        return run.config.replace(device=config.device, backend=config.backend)
