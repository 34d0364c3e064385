"""A search space over config keys, and the config at each point of it."""

import functools
import json
from typing import Any

from rl_training.config.reading import ConfigSource
from rl_training.config.study import Range, TuneConfig
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError, IgnoredKeyError
from rl_training.studies.planning import Layers, Planner
from rl_training.studies.tuned import TunedConfigs

Point = dict[str, Any]  # a value for each dotted key


def _nested(key: str, value: Any) -> dict[str, Any]:
    return functools.reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)


def _extremes(values: Range | list[Any]) -> list[Any]:
    if isinstance(values, list):
        return values
    return [int(end) if values.whole else end for end in (values.low, values.high)]


class Space:
    def __init__(
        self, source: ConfigSource, tune: TuneConfig, tuned: TunedConfigs | None = None
    ) -> None:
        self.tuned = (tuned or TunedConfigs()) if tune.tuned else None
        self._tune, self._planner = tune, Planner(source, self.tuned)
        self.base = self._config({})
        self._check()

    def adopt(self, base: dict[str, Any]) -> None:
        """Start from the base that a search began with, if its tuned config is not on record."""
        if self.tuned and not self.tuned.recorded:
            self.tuned.adopt(base)
            self.base = self._config({})

    def _check(self) -> None:
        """Try each key's choices or ends, so that a mistake shows before the search."""
        extremes = {key: _extremes(values) for key, values in self._tune.space.items()}
        first = {key: values[0] for key, values in extremes.items()}
        effective: set[str] = set()
        for key, values in extremes.items():
            for value in values:
                effective |= self.at(first | {key: value})[1].keys()
        for key in extremes.keys() - effective:
            self._config({key: first[key]})  # raises, with the reason

    def _config(self, point: Point) -> TrainConfig:
        layers: Layers = {("base",): self._tune.base}
        layers |= {("space", key): _nested(key, value) for key, value in point.items()}
        config = self._planner.config(layers, "space" if point else "base")
        if not config.eval_interval:
            raise ConfigError("eval_interval is 0, but trials are scored by their evaluations.")
        return config

    def at(self, point: Point) -> tuple[TrainConfig, Point]:
        """The config, and the point without the keys that the others make idle."""
        try:
            return self._config(point), point
        except IgnoredKeyError as error:
            if error.key[0] != "space" or error.key[1] not in point:
                raise
            return self.at({key: value for key, value in point.items() if key != error.key[1]})

    def suggested(self, trial: Any) -> Point:
        """The point of an Optuna trial. It is drawn the first time, and the same after that."""
        point = {}
        for key, values in self._tune.space.items():
            if isinstance(values, list):
                texts = [json.dumps(choice) for choice in values]  # Optuna stores no lists
                point[key] = json.loads(trial.suggest_categorical(key, texts))
            else:
                suggest = trial.suggest_int if values.whole else trial.suggest_float
                point[key] = suggest(key, *_extremes(values), log=values.log)
        return point
