"""`TrainConfig`: everything that describes a run."""

import copy
import enum
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from rl_training.config.constraints import excesses
from rl_training.config.dataset import DatasetSettings, dataset_setting
from rl_training.config.fields import (
    Count,
    FileName,
    Fraction,
    IsName,
    IsWhole,
    Keywords,
    Positive,
    PositiveCount,
    Real,
    Section,
    by_name,
)
from rl_training.config.reading import read_config
from rl_training.config.settings import Settings, owners_of
from rl_training.errors import suggest

_OWN_MEASURES = {"return", "return_mean", "return_std", "length", "length_mean"}
_OWN_MEASURES |= {"episodes", "success_rate", "raw_return_mean"}

Backend = Annotated[Literal["auto", "fused", "torch"], IsName]
Precision = Annotated[Literal["auto", "float32", "bfloat16"], IsName]
Threads = Annotated[
    Annotated[int, Field(ge=1, le=1024), IsWhole] | None,
    BeforeValidator(lambda value: None if str(value).lower() == "auto" else value),
]


def _device(value: Any) -> str:
    name = "auto" if value is None else str(value).strip().lower()
    if not re.fullmatch(r"auto|[a-z]+(:\d+)?", name):
        raise ValueError("is not a device. Use auto, cpu, cuda, cuda:1 or mps")
    return name


Device = Annotated[str, BeforeValidator(_device)]


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy of `value` in JSON's types, which is all that a checkpoint can hold."""
    if depth > 16:
        raise ValueError("is nested too deeply")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    for kind in (bool, int, float, str, type(None)):
        if isinstance(value, kind):
            return None if value is None else kind(value)  # type: ignore[call-arg]
    raise ValueError(
        f"holds a {type(value).__name__}, which cannot be saved with the run. Use numbers, "
        "text, lists and mappings with text keys, or build the environment yourself with env="
    )


def _wrappers(entries: Any) -> Any:
    """Each entry as `{"name": ..., "kwargs": {...}}`."""
    if not isinstance(entries, str | Mapping | list | tuple | None):
        raise ValueError("is not a list")
    wrappers = []
    for entry in [entries] if isinstance(entries, str | Mapping) else entries or []:
        name, kwargs = entry, None
        if isinstance(entry, Mapping) and "name" in entry and set(entry) <= {"name", "kwargs"}:
            name, kwargs = entry["name"], entry.get("kwargs")
        elif isinstance(entry, Mapping) and len(entry) == 1:
            ((name, kwargs),) = entry.items()
        if not isinstance(name, str) or not isinstance(kwargs, Mapping | None):
            raise ValueError("needs entries like `FlattenObservation` or `TimeLimit: {key: value}`")
        wrappers.append({"name": name, "kwargs": _plain(kwargs or {})})
    return wrappers


def _info_keys(keys: Any) -> Any:
    if not isinstance(keys, Mapping | None):
        raise ValueError("needs sum, mean or last for each key, such as {cost: sum}")
    for key, how in (keys or {}).items():
        if not isinstance(key, str) or str(how).strip().lower() not in ("sum", "mean", "last"):
            raise ValueError(f"needs sum, mean or last for the key {key!r}, not {how!r}")
        if key in _OWN_MEASURES:
            raise ValueError(f"has {key}, whose metrics would take the names of built-in ones")
    return {key: how.strip().lower() for key, how in (keys or {}).items()}


def _limits(limits: Any) -> Any:
    if not isinstance(limits, Mapping | None) or len(limits or ()) > 64:
        raise ValueError("needs a bound for each of up to 64 measures, such as {cost: 25}")
    _info_keys(dict.fromkeys(limits or (), "sum"))
    return limits or {}


def _changes(value: Any) -> Any:
    """An array of any shape becomes a list of its numbers."""
    if isinstance(value := _plain(value), dict):
        return {name: _changes(part) for name, part in value.items()}
    if isinstance(value, list):
        parts = map(_changes, value)
        return [x for part in parts for x in (part if isinstance(part, list) else [part])]
    if isinstance(value, int | float) and not value > 0:
        raise ValueError("is out of range. A move must be above 0")
    return value


def _algo_kwargs(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.active()
    return by_name(copy.deepcopy(value), Settings.prefix) if isinstance(value, Mapping) else value


class AtariSettings(Section):
    """The keys under `atari`. Life loss and reward clipping apply to training alone."""

    prefix = ("atari",)

    noop_max: Annotated[int, Field(ge=0, le=10_000), IsWhole] = 30
    """Each game starts with a random number of no-op frames, from 1 to this."""
    frame_skip: Annotated[int, Field(ge=1, le=100), IsWhole] = 4
    """The number of frames that each action is repeated for."""
    crop_top: Count = 0
    """Rows of the screen to leave out at the top, before it is resized."""
    crop_bottom: Count = 0
    """Rows of the screen to leave out at the bottom."""
    screen_size: Annotated[int, Field(ge=8, le=256), IsWhole] = 84
    """The width and height of a resized frame, in pixels."""
    frame_stack: Annotated[int, Field(ge=1, le=32), IsWhole] = 4
    """The number of frames stacked in an observation."""
    subtract_background: bool = False
    """Turns the most common grey of each frame, which is its background, to black."""
    fire_on_reset: bool = True
    """Presses fire at the start, if the game has it."""
    fire_after_life_loss: bool | None = None
    """In evaluation, presses fire after a lost life. By default, as `fire_on_reset`."""
    sticky_actions: Fraction | None = None
    """The probability that a frame repeats the last action. By default, the id decides."""
    terminal_on_life_loss: bool = True
    """In training, treats a lost life as a termination, without resetting the game."""
    clip_rewards: bool = True
    """In training, replaces each reward with its sign."""


def _atari(value: Any) -> Any:
    if isinstance(value, Mapping):
        return AtariSettings(**by_name(value, AtariSettings.prefix))
    return value


def _check_precision(keys: "TrainConfig | AgentOptions") -> None:
    if keys.precision == "bfloat16" and not may_compile(keys.backend, keys.device):
        where = "backend: torch" if keys.backend == "torch" else f"device: {keys.device}"
        problem = f"cannot be bfloat16 with {where}, because only the fused backend has it."
        raise keys.error("precision", f"{problem} Use auto or float32.")


def may_compile(backend: str, device: str) -> bool:
    return backend != "torch" and device.partition(":")[0] in ("auto", "cpu")


class TrainConfig(Section):
    """A run: the algorithm, the environment and the schedule around them.

    Intervals count environment steps summed over `num_envs`. `algo_kwargs` is checked when a
    model is made from the config.

    Examples:
        >>> config = TrainConfig(algo="sac", env_id="Pendulum-v1", total_timesteps=20_000)
        >>> SAC(config.replace(seed=1)).learn()
    """

    algo: Annotated[str, IsName]
    """A name from `rl-training list`."""
    env_id: Annotated[str, AfterValidator(str.strip)] | None = None
    """A Gymnasium id, or `module:Id`. Required unless there is `env=` or a `dataset`."""
    seed: Count = 0
    """Seeds the networks, replay sampling, exploration and the environments."""
    total_timesteps: Count = 100_000
    """Environment steps in the whole run. With 0, the run learns from its `dataset` alone."""
    output_dir: FileName = "runs"
    """The folder in which the run's own folder is created."""
    device: Device = "auto"
    """`cpu`, `cuda` or another torch device. `auto` uses CUDA only for large networks."""
    backend: Backend = "auto"
    """`fused` (compiled, CPU only) or `torch`. `auto` uses `fused` if the code compiles."""
    precision: Precision = "auto"
    """Of large products in an update: `float32`, `bfloat16`, or `auto` for the faster one."""
    threads: Threads = None
    """CPU threads. By default, chosen from the size of the networks and the usable cores."""
    num_envs: Annotated[int, Field(ge=1, le=4096), IsWhole] = 1
    """The number of training environments."""
    eval_episodes: PositiveCount = 10
    """Greedy episodes in each evaluation."""
    eval_interval: Count = 5_000
    """Steps between evaluations. 0 turns off evaluation and the best checkpoint."""
    eval_max_steps: PositiveCount | None = None
    """A step limit for evaluation episodes. By default, only endless episodes are cut."""
    log_interval: Count = 1_000
    """Steps between lines of metrics."""
    tensorboard: bool = False
    """Also writes the metrics for TensorBoard."""
    checkpoint_interval: Count | None = None
    """Steps between checkpoints. By default, every five minutes. 0 saves at start and end."""
    stop_return: Real | None = None
    """Ends the run when the mean return of an evaluation reaches this."""
    info_keys: Annotated[dict[str, str], BeforeValidator(_info_keys)] = Field(default_factory=dict)
    """Keys of `info` to measure in each episode, each with `sum`, `mean` or `last`."""
    limits: Annotated[dict[str, Real], BeforeValidator(_limits)] = Field(default_factory=dict)
    """The most that an episode's measure may be on average, such as `{cost: 25}`."""
    max_action_change: Annotated[
        Positive | list[Positive | None] | dict[str, Positive] | None, BeforeValidator(_changes)
    ] = None
    """The most that a continuous action may move in a step: a number, or one for each."""
    best_metric: Annotated[str, AfterValidator(str.strip)] = "eval_return_mean"
    """The metric that selects the best checkpoint. With a leading `-`, lower is better."""
    init_from: FileName | None = None
    """Starts with the networks of this checkpoint, or of this run folder's best checkpoint."""
    dataset: Annotated[FileName | DatasetSettings | None, BeforeValidator(dataset_setting)] = None
    """Logged steps to fill the replay buffer with: a path, or a mapping of dataset keys."""
    offline_updates: Count = 0
    """Updates on the dataset before the first step. 50,000 for `auto` or a run with no steps."""
    restore_env: bool = True
    """On resume, restores unfinished episodes by repeating their actions."""
    subprocess_envs: bool = False
    """Runs each training environment in its own process."""
    vectorized: bool = False
    """Uses the id's native vector environment, with `num_envs` copies."""
    env_kwargs: Annotated[Keywords, AfterValidator(_plain)] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`."""
    wrappers: Annotated[list[dict[str, Any]], BeforeValidator(_wrappers)] = Field(
        default_factory=list
    )
    """Gymnasium wrappers, innermost first. Each is a name, or a name with its arguments."""
    atari: Annotated[AtariSettings | None, BeforeValidator(_atari)] = None
    """Preprocessing settings. Only for Atari games."""
    algo_kwargs: Annotated[Keywords, BeforeValidator(_algo_kwargs)] = Field(default_factory=dict)
    """The algorithm's settings."""

    @property
    def length(self) -> int:
        """The `step` of the last line of metrics, where each offline update counts as one."""
        return self.offline_updates + self.total_timesteps

    @property
    def starts_trained(self) -> bool:
        """Whether its networks have learned something before its first step."""
        return bool(self.init_from or self.offline_updates)

    @property
    def measures(self) -> dict[str, str]:
        """`info_keys`, and the sum of any other key that has a limit."""
        return self.info_keys | {key: self.info_keys.get(key, "sum") for key in self.limits}

    def keeps_limits(self, metrics: Mapping[str, float]) -> bool:
        """Whether the evaluation in these metrics does."""
        return not excesses(self.limits, metrics)

    def _best_name(self) -> str:
        name = self.best_metric.removeprefix("-")
        return f"eval_{name}" if name in {*self.measures, "success_rate"} else name

    def merit(self, metrics: Mapping[str, float]) -> float | None:
        """`best_metric` in these metrics, with the sign that makes higher better."""
        value = metrics.get(self._best_name())
        return -value if value is not None and self.best_metric.startswith("-") else value

    def _check_best_metric(self) -> None:
        own = ["return_mean", "raw_return_mean", "success_rate", *self.measures]
        names = [f"{kind}_{name}" for kind in ("eval", "episode") for name in own]
        names += ["eval_return_std", "episode_length_mean"]
        if (name := self._best_name()) not in names:
            advice = f"{suggest(name, names)} A key of info must be in info_keys."
            raise self.error("best_metric", f"names {name!r}, which is not measured. {advice}")
        if self.best_metric != "eval_return_mean" and not self.eval_interval:
            raise self.error("best_metric", "would be ignored, because eval_interval is 0.")

    def _check(self) -> None:
        self._check_best_metric()
        _check_precision(self)
        if self.offline_updates and self.dataset is None:
            raise self.error("offline_updates", "needs a dataset to learn from.")
        untold = self.dataset is not None and "offline_updates" not in self.model_fields_set
        if not self.length and not untold:
            raise self.error(
                "total_timesteps",
                "is out of range. It must be at least 1, unless there are offline_updates.",
            )
        if self.stop_return is not None and not self.eval_interval:
            problem = "is compared with evaluations, so it needs an eval_interval above 0."
            raise self.error("stop_return", problem)
        if self.vectorized and self.subprocess_envs:
            problem = "would be ignored, because a vector environment steps itself."
            raise self.error("subprocess_envs", problem)

    def _advice_for(self, unknown_key: str) -> str:
        if owners_of(unknown_key):
            return f"It belongs under algo_kwargs, as algo_kwargs.{unknown_key}."
        return super()._advice_for(unknown_key)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "TrainConfig":
        """Read the config in the YAML or JSON file at `path`. An error names the line."""
        source = read_config(Path(path))
        with source.locating_errors():
            return cls(**source.values)


def _autoreset(value: Any) -> Any:
    """Gymnasium's `AutoresetMode.NEXT_STEP`, or its value `NextStep`, as `next_step`."""
    value = value.value if isinstance(value, enum.Enum) else value
    return re.sub(r"(?<=[a-z])(?=Step)", "_", value) if isinstance(value, str) else value


Autoreset = Annotated[
    Literal["next_step", "same_step", "disabled"], IsName, BeforeValidator(_autoreset)
]


class AgentOptions(Section):
    """How a step-wise agent runs, apart from its algorithm's settings."""

    seed: Count | None = None
    device: Device = "auto"
    backend: Backend = "auto"
    precision: Precision = "auto"
    threads: Threads = None
    autoreset: Autoreset = "next_step"

    def _check(self) -> None:
        _check_precision(self)

    if TYPE_CHECKING:  # it takes values as users write them

        def __init__(self, **values: Any) -> None: ...
