"""Algorithms by name. Importing this file does not import torch."""

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_training.agents import recipe
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError, InputError, suggest

if TYPE_CHECKING:
    from rl_training.runtime.training import TrainResult

__all__ = ["AlgorithmSpec", "get_algorithm_spec", "list_algorithms", "register_algorithm"]


def train(config: TrainConfig) -> "TrainResult":
    from rl_training.experiment.model import Model

    with Model(config) as model:
        return model.learn()


def evaluate(
    checkpoint: str | os.PathLike[str], num_episodes: int | None = None
) -> dict[str, float]:
    from rl_training.experiment.model import Model, best_checkpoint, open_run

    with Model._around(open_run(best_checkpoint(checkpoint))) as model:
        return model.evaluate(num_episodes=num_episodes)


def predict(checkpoint: str | os.PathLike[str], obs: Any) -> Any:
    from rl_training.experiment.model import best_checkpoint, open_run

    return open_run(best_checkpoint(checkpoint)).agent.predict(obs)


@dataclass(frozen=True)
class AlgorithmSpec(recipe.Recipe):
    """An algorithm: its name, settings class and learner, and the functions that run it."""

    train_fn: Callable[[TrainConfig], "TrainResult"] = train
    evaluate_fn: Callable[..., dict[str, float]] = evaluate
    predict_fn: Callable[..., Any] = predict

    def derive(self, name: str, *, loss_fn: Callable[..., Any] | None = None) -> "AlgorithmSpec":
        """The same algorithm under a new name, for `register_algorithm`.

        `loss_fn` has the signature of the algorithm's own loss in `rl_training.algorithms`, and
        returns one loss per sample. It is compiled with the rest of the update.
        """
        return dataclasses.replace(self, name=name, loss_fn=loss_fn or self.loss_fn)


_SPECS = {name: AlgorithmSpec(**vars(built_in)) for name, built_in in recipe.BUILT_IN.items()}


def register_algorithm(spec: AlgorithmSpec) -> None:
    """Make `spec.name` work in configs, checkpoints and on the command line."""
    if not isinstance(spec, AlgorithmSpec):
        raise InputError(f"register_algorithm takes an AlgorithmSpec, not {spec!r}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", spec.name):
        raise InputError(
            f"An algorithm's name has lower-case letters, digits and _, not {spec.name!r}."
        )
    if _SPECS.setdefault(spec.name, spec) != spec:
        raise InputError(f"An algorithm named {spec.name!r} is registered already.")


def get_algorithm_spec(name: str) -> AlgorithmSpec:
    spec = _SPECS.get(str(name).strip().lower().replace("-", "_"))
    if spec is None:
        raise ConfigError(
            f"algo: there is no algorithm {name!r}. {suggest(str(name), _SPECS)} "
            "If a module of yours registers it, add --import MODULE.",
            ("algo",),
        )
    return spec


def list_algorithms() -> list[str]:
    return sorted(_SPECS)
