"""From a config as it was written to one with every active key. Torch is not needed."""

from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions
from rl_training.envs.making import with_environment_resolved
from rl_training.errors import ConfigError, suggest
from rl_training.experiment.registry import get_algorithm_spec, list_algorithms


def resolve(config: TrainConfig, *, own_env: bool = False, may_import: bool = True) -> TrainConfig:
    """Check `algo_kwargs`, fill in its defaults, fix its schedules and look up `env_id`."""
    settings = get_algorithm_spec(config.algo).settings(**config.algo_kwargs)
    if settings.train_frequency is None:
        raise settings.error("train_frequency", "is null, so the run would never learn.")
    config = config.replace(algo_kwargs=settings.scheduled_for(config.total_timesteps).active())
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
