"""The keys of a study file and of a tuning file."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from rl_training.config import fields
from rl_training.errors import ConfigError

MOST_RUNS = 10_000


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("needs at least one seed, and none twice")
    return seeds


def _named(value: Any) -> Any:
    """A list of names stands for a mapping that adds nothing to them."""
    names = _listed(value)
    if not isinstance(names, list):
        return value
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("needs a list of different names, or a mapping from names to config keys")
    return dict.fromkeys(names)


Seeds = Annotated[tuple[fields.Count, ...], BeforeValidator(_listed), AfterValidator(_distinct)]
Layers = Annotated[dict[str, fields.Keywords], BeforeValidator(_named)]
Name = Annotated[str | None, BeforeValidator(lambda name: name if name is None else str(name))]


class StudyConfig(fields.Section):
    """Variants x environments x seeds."""

    name: Name = None
    """The name of the output folder. By default, the name of the config file."""
    output_dir: fields.FileName = "runs"
    """The folder in which the output folder is created."""
    algos: Layers = Field(default_factory=dict)
    """A list of algorithms, or a mapping from each algorithm to its config keys."""
    variants: Layers = Field(default_factory=dict)
    """Named sets of config keys. A variant's own `envs` sets keys for one environment."""
    envs: Layers = Field(default_factory=dict)
    """A list of environment ids, or a mapping from each id to its config keys."""
    seeds: Seeds = (0, 1, 2, 3, 4)
    """The seeds to run. `--seeds` replaces them."""
    base: fields.Keywords = Field(default_factory=dict)
    """Config keys for every run."""
    tuned: bool = True
    """Starts from the shipped config, if any. Turn it off to compare at equal settings."""

    def _check(self) -> None:
        if not self.algos and not self.variants:
            raise self.error("algos", "or variants is required, such as `algos: [dqn, c51]`.")
        if not self.envs:
            raise self.error("envs", "is required, such as `envs: [CartPole-v1]`.")
        if twice := self.algos.keys() & self.variants.keys():
            raise self.error("variants", f"has the name of one of the algos: {min(twice)}.")
        runs = (len(self.algos) + len(self.variants)) * len(self.envs) * len(self.seeds)
        if runs > MOST_RUNS:
            raise ConfigError(f"The study has {runs:,} runs. At most {MOST_RUNS:,} are allowed.")


class Range(fields.Section):
    """Numbers to search. They are whole if both ends are written as whole numbers."""

    low: fields.Real
    high: fields.Real
    log: bool = False
    whole: bool = False

    def _check(self) -> None:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise self.error("low", "must be below high, and above 0 if log is true.")


def _space(space: Any) -> Any:
    if not isinstance(space, Mapping) or not space:
        raise ValueError("needs keys to search, such as `algo_kwargs.n_step: [1, 3, 5]`")
    checked: dict[str, Range | list[Any]] = {}
    for key, values in space.items():
        try:
            if isinstance(values, Mapping):
                whole = all(type(values.get(end)) is int for end in ("low", "high"))
                checked[key] = Range(**{"whole": whole, **values})
            elif isinstance(values, list) and 0 < len(values) == len(set(map(json.dumps, values))):
                checked[key] = values
            else:
                raise ConfigError("give a list of different choices, or {low: 1, high: 5}.")
        except ConfigError as error:
            raise ConfigError(f"space: {key}: {error}", ("space", key)) from None
    return checked


class TuneConfig(fields.Section):
    """A search for the settings of one algorithm on one environment."""

    name: Name = None
    """The name of the output folder. By default, the name of the config file."""
    output_dir: fields.FileName = "runs"
    """The folder in which the output folder is created."""
    base: fields.Keywords
    """The config keys that all trials share, or `config: FILE`."""
    tuned: bool = True
    """Starts from the shipped config, if there is one."""
    space: Annotated[dict[str, Any], BeforeValidator(_space)]
    """Dotted keys, each with a list of choices or `{low, high, log}`. Integer ends give
    integers."""
    trials: fields.PositiveCount = 30
    """The number of configs to try."""
    seeds: Seeds = (0, 1)
    """The seeds that each trial trains on. Its score is their mean."""
    check_seeds: Seeds = (100, 101, 102, 103, 104)
    """Fresh seeds on which the best config is trained again, to check its score."""
    objective: Annotated[Literal["mean", "final"], fields.IsName] = "mean"
    """`mean` of a run's evaluations, which favours fast learning, or its `final` evaluation."""
    pruning: bool = True
    """Stops poor trials early."""
    sampler_seed: Annotated[fields.Count, Field(lt=2**31)] = 0
    """The seed of Optuna's sampler."""

    def _check(self) -> None:
        if shared := set(self.seeds) & set(self.check_seeds):
            problem = f"has {min(shared)}, which the search uses too. Choose fresh ones."
            raise self.error("check_seeds", problem)
