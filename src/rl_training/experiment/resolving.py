"""From a config as it was written to one with every active key. Torch is not needed."""

from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions
from rl_training.envs.making import resolve_env_id
from rl_training.errors import ConfigError, suggest
from rl_training.experiment.registry import get_algorithm_spec, list_algorithms


def resolve(config: TrainConfig, *, own_env: bool = False, may_import: bool = True) -> TrainConfig:
    """Check `algo_kwargs`, fill in its defaults, fix its schedules and look up `env_id`."""
    settings = get_algorithm_spec(config.algo).settings(**config.algo_kwargs)
    if settings.train_frequency is None:
        raise settings.error("train_frequency", "is null, so the run would never learn.")
    config = config.replace(algo_kwargs=settings.scheduled_for(config.total_timesteps).active())
    if own_env:
        if config.env_kwargs:
            raise config.error(
                "env_kwargs", "would be ignored, because env= makes the environment."
            )
        return config
    if not config.env_id:
        raise config.error("env_id", "is required, such as `env_id: CartPole-v1`.")
    return config.replace(env_id=resolve_env_id(config.env_id, may_import=may_import))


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
