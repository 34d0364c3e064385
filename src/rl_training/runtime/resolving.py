"""From a config as it was written to one with every active key. Torch is not needed."""

from pathlib import Path

from rl_training.algorithms.registry import get_algorithm_spec, list_algorithms
from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions
from rl_training.envs.making import with_environment_resolved
from rl_training.errors import ConfigError, InputError, require_extra, suggest


def resolve(config: TrainConfig, *, own_env: bool = False, may_import: bool = True) -> TrainConfig:
    """Check `algo_kwargs`, fill in its defaults, fix its schedules and look up `env_id`."""
    settings = get_algorithm_spec(config.algo).settings(**config.algo_kwargs)
    if settings.train_frequency is None:
        raise settings.error("train_frequency", "is null, so the run would never learn.")
    config = config.replace(algo_kwargs=settings.scheduled_for(config.total_timesteps).active())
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
    if config.algo not in fitting:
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


def require_same_run(folder: Path, saved: TrainConfig, planned: int, config: TrainConfig) -> None:
    """Refuse `config` unless it asks for the saved run, whose first total was `planned`."""
    differences = _differences(saved, resolve(config))
    if differences and _differences(saved, resolve(config.replace(total_timesteps=planned))):
        raise InputError(
            f"{folder} holds a run with another config ({'; '.join(differences)}). "
            "Choose another folder, or go on with that run with `rl-training resume`."
        )
