"""From a config as it was written to one with every active key. Torch is not needed."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_training.algorithms.registry import AUTO, get_algorithm_spec, is_auto, list_algorithms
from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions
from rl_training.envs.making import with_environment_resolved
from rl_training.errors import ConfigError, InputError, require_extra, suggest


def with_settings_resolved(config: TrainConfig) -> TrainConfig:
    """Check `algo_kwargs`, fill in its defaults and fix its schedules."""
    settings = get_algorithm_spec(config.algo).settings(**config.algo_kwargs)
    if settings.train_frequency is None:
        raise settings.error("train_frequency", "is null, so the run would never learn.")
    return config.replace(algo_kwargs=settings.scheduled_for(config.total_timesteps).active())


def resolve(config: TrainConfig, *, own_env: bool = False, may_import: bool = True) -> TrainConfig:
    """Resolve the settings, unless they wait for `auto`'s choice, and look up `env_id`."""
    if not is_auto(config.algo):
        config = with_settings_resolved(config)
    if config.tensorboard:
        require_extra("tensorboard: true", "tensorboard", "tensorboard")
    if not own_env:
        return with_environment_resolved(config, may_import=may_import)
    for key in ("env_kwargs", "atari"):
        if getattr(config, key):
            raise config.error(key, "would be ignored, because env= makes the environment.")
    return config


def algorithms_for(actions: Actions) -> list[str]:
    names = list_algorithms()
    return [n for n in names if get_algorithm_spec(n).settings.continuous == actions.continuous]


def require_fit(config: TrainConfig, actions: Actions) -> None:
    fitting = algorithms_for(actions)
    if config.algo not in fitting and not is_auto(config.algo):
        kinds = ("discrete (Discrete)", "continuous (Box)")
        raise ConfigError(
            f"algo: {config.algo} needs a {kinds[not actions.continuous]} action space, but "
            f"{config.env_id or 'the environment'} has a {kinds[actions.continuous]} one. "
            f"{suggest(config.algo, fitting)}",
            ("algo",),
        )


def _differences(there: TrainConfig, here: TrainConfig) -> list[str]:
    def flat(config: TrainConfig) -> dict[str, object]:
        values = config.model_dump(exclude={"algo_kwargs", "output_dir", "total_timesteps"})
        return values | {f"algo_kwargs.{key}": value for key, value in config.algo_kwargs.items()}

    if there.atari and here.atari and there.atari.fire_after_life_loss is None:
        # A run of format 1 has no such key, and goes on without pressing fire.
        here = here.replace(atari=here.atari.replace(fire_after_life_loss=None))
    old, new = flat(there), flat(here)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key} is {old.get(key)}, not {new.get(key)}" for key in changed]


def require_same_run(
    folder: Path, saved: TrainConfig, progress: Mapping[str, Any], config: TrainConfig
) -> None:
    """Refuse `config` unless it asks for the saved run."""
    planned, given = progress["planned_timesteps"], progress.get("given_to_auto")
    if is_auto(config.algo) and given is not None:
        kind = get_algorithm_spec(saved.algo).settings  # it reads values as they may be written
        with contextlib.suppress(ConfigError):  # the differences say more
            active = kind(**saved.algo_kwargs | config.algo_kwargs).active()
            config = config.replace(algo_kwargs={k: active.get(k) for k in config.algo_kwargs})
        saved = saved.replace(algo=AUTO, algo_kwargs=given)
    elif saved.algo == config.algo:  # keys that are newer than the run have their defaults
        settings = get_algorithm_spec(saved.algo).settings(**saved.algo_kwargs)
        saved = saved.replace(algo_kwargs=settings.active())
    differences = _differences(saved, resolve(config))
    if differences and _differences(saved, resolve(config.replace(total_timesteps=planned))):
        raise InputError(
            f"{folder} holds a run with another config ({'; '.join(differences)}). "
            "Choose another folder, or go on with that run with `rl-training resume`."
        )
