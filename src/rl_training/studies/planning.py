"""From a study's description to its jobs. Everything is checked before anything is written."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_training.algorithms import registry
from rl_training.config.fields import by_name, reworded
from rl_training.config.reading import ConfigSource, merged, read_config
from rl_training.config.study import MOST_RUNS, StudyConfig
from rl_training.config.train import TrainConfig
from rl_training.envs.factory import EnvMaker, resolve_env_id
from rl_training.errors import ConfigError, InputError, warn
from rl_training.run import spec
from rl_training.run.environments import supported_spaces
from rl_training.run.folder import RunFolder, SavedRun, folder_name, task_name
from rl_training.run.state import require_trainable
from rl_training.spaces.actions import Actions
from rl_training.studies.jobs import Job
from rl_training.studies.tuned import TunedConfigs

Layers = dict[tuple[str, ...], Mapping[str, Any]]  # by their place in the file, the lowest first

_SET_ELSEWHERE = {"seed": "Use seeds.", "output_dir": "Set it at the top of the file."}
_TASK = {"env_id", "env_kwargs", "wrappers", "atari", "vectorized"}


@dataclass(frozen=True)
class Study:
    folder: Path
    jobs: list[Job]
    tuned: TunedConfigs | None = None


class Planner:
    """Makes checked configs from the layers of one file."""

    def __init__(self, source: ConfigSource, tuned: TunedConfigs | None) -> None:
        self._source, self._tuned = source, tuned
        self._actions: dict[str, Actions] = {}
        self._built: set[object] = set()

    def config(self, layers: Layers, what: str, variant: str | None = None) -> TrainConfig:
        with self._locating(layers, what):
            values = merged(*layers.values())
            for key in values.keys() & _SET_ELSEWHERE.keys():
                raise ConfigError(f"{key} cannot be set for one run. {_SET_ELSEWHERE[key]}", (key,))
            start = self._start(values, variant)
            values.pop("config", None)
            return self.checked(spec.config_of(merged(start, values)))

    def _start(self, values: dict[str, Any], variant: str | None) -> dict[str, Any]:
        """The file that `config` names, or else the config that `train ALGO ENV_ID` would take."""
        if values.get("config") is not None:
            return read_config(Path(self._source.name).parent / str(values["config"])).values
        named = TrainConfig(**{key: values[key] for key in ("algo", "env_id") if key in values})
        if self._tuned is None or not named.env_id:
            return {}
        return self._tuned.get(named.algo, resolve_env_id(named.env_id, may_import=True), variant)

    def checked(self, config: TrainConfig) -> TrainConfig:
        """One thread unless it asks for more, so that no result depends on the machine's cores."""
        resolved = spec.resolve(config)
        if registry.own_train_fn(config.algo):
            raise ConfigError(f"algo: {config.algo} has its own train_fn, which cannot resume.")
        if config.dataset is not None or config.init_from is not None:
            require_trainable(config := spec.with_offline_defaults(config))
        else:
            self._require_fit(config, resolved)
        return config.replace(env_id=resolved.env_id, threads=config.threads or 1)

    def _require_fit(self, config: TrainConfig, resolved: TrainConfig) -> None:
        """Each environment is made once, and an agent only where its inputs could be refused."""
        task = resolved.model_dump_json(include=_TASK)
        if task not in self._actions:
            with contextlib.closing(EnvMaker(resolved)()) as env:
                self._actions[task] = supported_spaces(env)[1]
        spec.require_fit(resolved, self._actions[task])
        inputs = tuple(map(resolved.algo_kwargs.get, ("encoder", "normalize_obs")))
        if registry.is_auto(config.algo):  # its keys are checked once it has chosen
            inputs = (json.dumps(config.algo_kwargs, default=str),)
        if inputs not in (("auto", False), ("auto", "auto")) and (task, inputs) not in self._built:
            require_trainable(resolved)
            self._built.add((task, inputs))

    @contextlib.contextmanager
    def _locating(self, layers: Layers, what: str) -> Iterator[None]:
        def located(error: ConfigError) -> ConfigError:
            at = next((at for at in reversed(layers) if _holds(layers[at], error.key)), ())
            whole = (*at, *error.key)
            places = (whole[:length] for length in range(len(whole), 0, -1))
            key = next((place for place in places if place in self._source.lines), error.key)
            return type(error)(f"{what}: {error}", key)

        try:
            yield
        except ConfigError as error:
            raise reworded(error, located) from None


def _holds(layer: Mapping[str, Any], key: tuple[str, ...]) -> bool:
    values: Any = merged(layer)
    for part in key:
        if not isinstance(values, dict) or part not in values:
            return False
        values = values[part]
    return bool(key)


def seeds_in(text: str) -> tuple[int, ...]:
    seeds: list[int] = []
    for part in text.strip("[] ").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MOST_RUNS - len(seeds):
            raise InputError(f"--seeds: {text!r} is not a list of seeds, like 0,1,2 or 0-4.")
        seeds += span
    if len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds: {text} has a seed twice, which would be the same run.")
    return tuple(seeds)


def seeded_jobs(variant: str, config: TrainConfig, seeds: tuple[int, ...], at: Path) -> list[Job]:
    """New seeds get the defaults of those that have begun, so that they can be compared."""
    if run := _first_run(at):
        config = spec.with_precision_of(run.config, config)
    if run and run.config.algo == config.algo:
        config = spec.with_defaults(config, run.progress.defaults)
    return [Job(variant, config.replace(seed=s), RunFolder(at / f"seed{s}")) for s in seeds]


def folder_of(source: ConfigSource, name: str | None, parent: str | Path) -> Path:
    return Path(parent).expanduser().absolute() / folder_name(name or Path(source.name).stem)


def plan_study(source: ConfigSource, parent: Path | None, folder: Path | None) -> Study:
    with source.locating_errors():
        study = StudyConfig(**source.values)
        folder = folder or folder_of(source, study.name, parent or study.output_dir)
        tuned = TunedConfigs(folder) if study.tuned else None
        planner, jobs = Planner(source, tuned), []
        variants = {("algos", name): {"algo": name, **keys} for name, keys in study.algos.items()}
        variants |= {("variants", name): keys for name, keys in study.variants.items()}
        for (section, name), keys in variants.items():
            keys = by_name(keys)
            by_env = _by_env(keys.pop("envs", None), study, (section, name, "envs"))
            for env, env_keys in study.envs.items():
                layers: Layers = {("base",): study.base, ("envs", env): {"env_id": env, **env_keys}}
                layers |= {(section, name): keys, (section, name, "envs", env): by_env.get(env, {})}
                what, at = f"{name} on {env}", folder / folder_name(name) / task_name(env)
                config = planner.config(layers, what, name)
                if tuned and not tuned.recorded and (begun := _other_run(at, config)):
                    tuned.adopt(begun.model_dump(mode="json"), name)
                    config = planner.config(layers, what, name)
                    if not _other_run(at, config):
                        warn(f"{what} began with other tuned settings, and keeps them.")
                jobs += seeded_jobs(name, config, study.seeds, at)
    taken: dict[str, Job] = {}
    for job in jobs:
        if (other := taken.setdefault(str(job.folder.path).lower(), job)) is not job:
            raise ConfigError(f"{other.name} and {job.name} would share a folder. Rename one.")
    return Study(folder.absolute(), jobs, tuned)


def _first_run(at: Path) -> SavedRun | None:
    return next(filter(None, (RunFolder(p).saved_run() for p in sorted(at.glob("seed*")))), None)


def _other_run(at: Path, config: TrainConfig) -> TrainConfig | None:
    """The config of the seeds under `at`, if they have begun with another than `config`."""
    if run := _first_run(at):
        try:
            spec.require_same_run(at, *run, config.replace(seed=run.config.seed))
        except InputError:
            return run.config
    return None


def _by_env(layers: Any, study: StudyConfig, key: tuple[str, ...]) -> dict[str, Any]:
    layers = layers or {}
    if not isinstance(layers, dict) or not all(
        env in study.envs and isinstance(keys, dict) for env, keys in layers.items()
    ):
        problem = f"{'.'.join(key)} must map some of {', '.join(study.envs)} to config keys."
        raise ConfigError(problem, key)
    return layers


def plan_seeds(source: ConfigSource, seeds: tuple[int, ...], folder: Path | None) -> Study:
    """Without a `folder`, its name follows from the config, so the same command finds it again."""
    with source.locating_errors():
        config = Planner(source, None).checked(spec.config_of(source.values))
    if folder is None:
        values = spec.resolve(config).model_dump(mode="json", exclude={"seed", "output_dir"})
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
        name = f"{config.algo}-{task_name(config.env_id)}-"
        folder = folder_of(source, name + digest, config.output_dir)
        if not folder.exists():  # a release with other keys gave the same config another digest
            namesakes = sorted(folder.parent.glob(name + "?" * len(digest)))
            folder = next((other for other in namesakes if _is_for(other, config)), folder)
    return Study(folder.absolute(), seeded_jobs(config.algo, config, seeds, folder))


def _is_for(folder: Path, config: TrainConfig) -> bool:
    run = _first_run(folder)
    same_length = run is not None and run.config.total_timesteps == config.total_timesteps
    return same_length and not _other_run(folder, config)
