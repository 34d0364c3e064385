"""From a written config to one with every active key, and whether a stored run matches it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_training.algorithms.registry import AUTO, get_algorithm_spec, is_auto, list_algorithms
from rl_training.config.fields import UnknownKeysError, by_name
from rl_training.config.train import AtariSettings, TrainConfig
from rl_training.envs.factory import with_environment_resolved
from rl_training.errors import ConfigError, InputError, require_extra, suggest
from rl_training.run.folder import best_checkpoint
from rl_training.run.progress import Progress
from rl_training.spaces.actions import Actions
from rl_training.storage.file import read_checkpoint

_OFFLINE_UPDATES = 50_000
_MAY_CHANGE = {"output_dir", "total_timesteps", "threads"}  # and it is still the same run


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
    if config.limits and not steps:
        raise config.error(
            "limits",
            "needs steps in an environment, because their prices are tuned on episodes that the "
            "policy plays. From logs alone, subtract a price for each cost in dataset.reward.",
        )
    if "offline_updates" not in given and (not steps or is_auto(config.algo)):
        changes["offline_updates"] = _OFFLINE_UPDATES
    return config.replace(**changes)


def resolve(
    config: TrainConfig, own_env: bool = False, own_eval_env: bool = False, may_import: bool = True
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
        values = config.model_dump(exclude={"algo_kwargs", *_MAY_CHANGE})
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


def with_precision_of(saved: TrainConfig, config: TrainConfig) -> TrainConfig:
    """A run from before `precision` has float32, and `auto` asks for no other."""
    is_left = (config.precision, saved.precision) == ("auto", "float32")
    return config.replace(precision="float32") if is_left else config


def require_same_run(
    folder: Path, saved: TrainConfig, progress: Progress, config: TrainConfig
) -> None:
    """Refuse `config` unless it asks for the saved run, which has made this `progress`."""
    given, planned = progress.given_to_auto, progress.planned_timesteps
    config = with_precision_of(saved, config)
    if is_auto(config.algo) and given is not None:
        kind = get_algorithm_spec(saved.algo).settings  # it reads values as they may be written
        with contextlib.suppress(ConfigError):  # the differences say more
            active = kind(**saved.algo_kwargs | config.algo_kwargs).active()
            config = config.replace(algo_kwargs={k: active.get(k) for k in config.algo_kwargs})
        saved = saved.replace(algo=AUTO, algo_kwargs=given)
    elif saved.algo == config.algo:  # keys that are newer than the run have their defaults
        settings = get_algorithm_spec(saved.algo).settings(**saved.algo_kwargs)
        saved = saved.replace(algo_kwargs=settings.active())
        config = with_defaults(config, progress.defaults)
        if config.dataset is not None:  # replay was sized for it
            capacity = {"buffer_capacity": settings.buffer_capacity}
            config = config.replace(algo_kwargs=capacity | config.algo_kwargs)
    differences = _differences(saved, resolve(config))
    if differences and _differences(saved, resolve(config.replace(total_timesteps=planned))):
        raise InputError(
            f"{folder} holds a run with another config ({'; '.join(differences)}). "
            "Choose another folder, or go on with that run with `rl-training resume`."
        )
    if changed := _changed_source(saved, progress, config):
        raise InputError(
            f"{folder} holds a run that began before {changed} was changed. Choose another folder "
            "to learn from the new one, or go on with that run with `rl-training resume`."
        )


def _changed_source(saved: TrainConfig, progress: Progress, config: TrainConfig) -> str | None:
    """A file that is gone makes no difference, because the run has what it needs of it."""
    sources = progress.sources
    if sources.init_from and config.init_from is not None:
        path = best_checkpoint(Path(config.init_from).expanduser())
        if path.exists() and read_checkpoint(path).digest != sources.init_from:
            return f"init_from, {path},"
    if sources.dataset and config.dataset:
        from rl_training.run.logs import digest_now  # the readers take a moment to import

        if digest_now(saved.replace(dataset=config.dataset)) not in (None, sources.dataset):
            return "its dataset"
    return None
