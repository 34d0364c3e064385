"""From a config as it was written to one with every active key. Torch is not needed."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_training.algorithms.registry import AUTO, get_algorithm_spec, is_auto, list_algorithms
from rl_training.config.train import TrainConfig
from rl_training.envs.making import with_environment_resolved
from rl_training.errors import ConfigError, InputError, require_extra, suggest
from rl_training.run.sources import Sources, require_same_sources
from rl_training.spaces.actions import Actions
from rl_training.storage.tree import Tree

_OFFLINE_UPDATES = 50_000


def with_settings_resolved(config: TrainConfig) -> TrainConfig:
    """Check `algo_kwargs`, fill in its defaults and fix its schedules."""
    settings = get_algorithm_spec(config.algo).settings(**config.algo_kwargs)
    if settings.train_frequency is None:
        raise settings.error("train_frequency", "is null, so the run would never learn.")
    keys = settings.scheduled_for(config.length).active()
    if config.starts_trained and "epsilon_start" in keys.keys() - settings.model_fields_set:
        keys["epsilon_start"] = keys["epsilon_end"]  # or it would begin with random actions
    return config.replace(algo_kwargs=keys)


def with_offline_defaults(
    config: TrainConfig, own_env: bool = False, own_eval_env: bool = False
) -> TrainConfig:
    """A run with a dataset needs no environment, and then neither steps nor evaluates."""
    if config.dataset is None:
        return config
    changes, given = {}, config.model_fields_set
    if not (own_env or config.env_id):
        changes = {"total_timesteps": 0} | ({} if own_eval_env else {"eval_interval": 0})
        idle = ("env_kwargs", "atari", "vectorized", "subprocess_envs")
        for key in (*changes, *idle, *(() if own_eval_env else ("wrappers", "info_keys"))):
            if key in given and getattr(config, key):
                raise config.error(key, "needs an environment. Set env_id, or remove it.")
    steps = changes.get("total_timesteps", config.total_timesteps)
    if "offline_updates" not in given and (not steps or is_auto(config.algo)):
        changes["offline_updates"] = _OFFLINE_UPDATES
    return config.replace(**changes)


def resolve(
    config: TrainConfig,
    *,
    own_env: bool = False,
    own_eval_env: bool = False,
    may_import: bool = True,
) -> TrainConfig:
    """Resolve the settings, unless they wait for `auto`'s choice, and look up `env_id`."""
    config = with_offline_defaults(config, own_env, own_eval_env)
    if not is_auto(config.algo):
        config = with_settings_resolved(config)
    if config.tensorboard:
        require_extra("tensorboard: true", "tensorboard", "tensorboard")
    if not own_env and (config.env_id or config.dataset is None):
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
        source = "the environment" if config.dataset is None else "the data"
        kinds = ("discrete (Discrete)", "continuous (Box)")
        if config.dataset is None:
            fitting = [name for name in fitting if not get_algorithm_spec(name).settings.for_logs]
        raise ConfigError(
            f"algo: {config.algo} needs a {kinds[not actions.continuous]} action space, but "
            f"{config.env_id or source} has a {kinds[actions.continuous]} one. "
            f"{suggest(config.algo, fitting)} Or let auto choose.",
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


def with_defaults(config: TrainConfig, defaults: Mapping[str, Any]) -> TrainConfig:
    """`config` as a stored run read it, which had `defaults` of its own."""
    if is_auto(config.algo):
        return config
    kind, keys = get_algorithm_spec(config.algo).settings, config.algo_kwargs
    active = kind(**keys).active().keys()
    unset = {name for name, field in kind.model_fields.items() if field.default is None}
    own = {key: value for key, value in defaults.items() if key in active | unset}
    return config.replace(algo_kwargs=own | keys)


def require_same_run(folder: Path, saved: TrainConfig, progress: Tree, config: TrainConfig) -> None:
    """Refuse `config` unless it asks for the saved run, which has made this `progress`."""
    given, planned = progress.get("given_to_auto"), progress["planned_timesteps"]
    if is_auto(config.algo) and given is not None:
        kind = get_algorithm_spec(saved.algo).settings  # it reads values as they may be written
        with contextlib.suppress(ConfigError):  # the differences say more
            active = kind(**saved.algo_kwargs | config.algo_kwargs).active()
            config = config.replace(algo_kwargs={k: active.get(k) for k in config.algo_kwargs})
        saved = saved.replace(algo=AUTO, algo_kwargs=given)
    elif saved.algo == config.algo:  # keys that are newer than the run have their defaults
        settings = get_algorithm_spec(saved.algo).settings(**saved.algo_kwargs)
        saved = saved.replace(algo_kwargs=settings.active())
        config = with_defaults(config, progress["defaults"])
        if config.dataset is not None:  # replay was sized for it
            capacity = {"buffer_capacity": settings.buffer_capacity}
            config = config.replace(algo_kwargs=capacity | config.algo_kwargs)
    differences = _differences(saved, resolve(config))
    if differences and _differences(saved, resolve(config.replace(total_timesteps=planned))):
        raise InputError(
            f"{folder} holds a run with another config ({'; '.join(differences)}). "
            "Choose another folder, or go on with that run with `rl-training resume`."
        )
    require_same_sources(folder, Sources(**progress["sources"]), config)
