"""Algorithms by name. The built-in ones, and with them torch, are imported on first use."""

import dataclasses
import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_training.config.fields import spelled
from rl_training.config.settings import Settings
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError, InputError, suggest, warn

if TYPE_CHECKING:
    from rl_training.algorithms.learner import Learner

AUTO = "auto"
# Each of these files of this package lists its algorithms in `SPECS`.
_FILES = ("dqn", "c51", "rainbow", "qr_dqn", "td3", "ddpg", "sac", "td7", "iqn", "td3_bc", "iql")


def _entry_point(name: str) -> Callable[..., Any]:
    """A spec's default functions belong to a higher layer, so they are found when called."""
    where = f"rl_training.api.entry_points:{name}"
    return lambda *args, **kwargs: pkgutil.resolve_name(where)(*args, **kwargs)


train, evaluate, predict = map(_entry_point, ("train", "evaluate", "predict"))


@dataclass(frozen=True)
class AlgorithmSpec:
    """What the registry knows of an algorithm.

    Attributes:
        name: Its name in configs, in checkpoints and on the command line.
        settings: The class that checks its `algo_kwargs`.
        learner: Its `Learner` class, or `module:Name` to import that late.
        description: A line for `rl-training list`.
        loss_fn: Replaces the learner's `default_loss`.
        train_fn: Runs a `TrainConfig`, and returns a `TrainResult`.
        evaluate_fn: From a checkpoint and a number of episodes to metrics.
        predict_fn: From a checkpoint and an observation to an action.
    """

    name: str
    settings: type[Settings]
    learner: "type[Learner] | str"
    description: str = ""
    loss_fn: Callable[..., Any] | None = None
    train_fn: Callable[[TrainConfig], Any] = train
    evaluate_fn: Callable[..., dict[str, float]] = evaluate
    predict_fn: Callable[..., Any] = predict

    def learner_class(self) -> "type[Learner]":
        return pkgutil.resolve_name(self.learner) if isinstance(self.learner, str) else self.learner

    def derive(self, name: str, *, loss_fn: Callable[..., Any] | None = None) -> "AlgorithmSpec":
        """The same algorithm under a new name, for `register_algorithm`.

        Args:
            name: The new name.
            loss_fn: It has the signature of the algorithm's own loss in `rl_training.algorithms`,
                and returns one loss per sample. It is compiled with the rest of the update.
        """
        return dataclasses.replace(self, name=name, loss_fn=loss_fn or self.loss_fn)


_SPECS: dict[str, AlgorithmSpec] = {}  # the users'


@functools.cache
def built_in() -> dict[str, AlgorithmSpec]:
    files = [importlib.import_module(f"rl_training.algorithms.{name}") for name in _FILES]
    return {spec.name: spec for file in files for spec in file.SPECS}


def register_algorithm(spec: AlgorithmSpec) -> None:
    """Make `spec.name`, a new name, work in configs, checkpoints and on the command line."""
    if not isinstance(spec, AlgorithmSpec):
        raise InputError(f"register_algorithm takes an AlgorithmSpec, not {spec!r}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", spec.name):
        problem = f"An algorithm's name has lower-case letters, digits and _, not {spec.name!r}."
        raise InputError(problem)
    if not hasattr(spec.settings, "continuous"):
        raise InputError(
            f"The settings of {spec.name} need a group for its actions: DiscreteActions, "
            "DiscreteExploration, ContinuousActions or ActionNoise."
        )
    if spec.name == AUTO or spec.name in built_in():
        raise InputError(f"{spec.name!r} is a built-in algorithm already. Use another name.")
    if _SPECS.setdefault(spec.name, spec) != spec:
        raise InputError(f"An algorithm named {spec.name!r} is registered already.")


def is_auto(name: str) -> bool:
    """`auto` has no spec: a run replaces it with an algorithm once it has seen the spaces."""
    return spelled(str(name)) == AUTO


def own_train_fn(name: str) -> Callable[[TrainConfig], Any] | None:
    train_fn = train if is_auto(name) else get_algorithm_spec(name).train_fn
    return None if train_fn is train else train_fn


def get_algorithm_spec(name: str) -> AlgorithmSpec:
    """The built-in or registered algorithm of this name."""
    if is_auto(name):
        raise ConfigError("algo: auto stands for whichever algorithm a run chooses.", ("algo",))
    specs = built_in() | _SPECS
    if (spec := specs.get(spelled(str(name)))) is None:
        raise ConfigError(
            f"algo: there is no algorithm {name!r}. {suggest(str(name), [*specs, AUTO])} "
            "If a module of yours registers it, add --import MODULE.",
            ("algo",),
        )
    return spec


def list_algorithms() -> list[str]:
    """The sorted names of the built-in and the registered algorithms."""
    return sorted(built_in() | _SPECS)


def spec_of_stored(name: str, learner: str, settings: Mapping[str, Any]) -> AlgorithmSpec:
    """The algorithm of a checkpoint, given the name of its learner's class and its settings.

    An earlier release let users take a built-in's name. Such a one is found under its new name.
    """

    def fits(spec: AlgorithmSpec) -> bool:
        has_keys = settings.keys() <= spec.settings.model_fields.keys()
        return has_keys and spec.learner_class().__name__ == learner

    if name != AUTO and (name not in built_in() or fits(built_in()[name])):
        return get_algorithm_spec(name)
    found = [*filter(fits, _SPECS.values())]
    if len(found) != 1:
        raise InputError(
            f"Its {name!r} is not the built-in algorithm: its {learner} or its settings differ. If "
            "it is your own, register it under another name, as the only one with that learner."
        )
    warn(f"The checkpoint's {name!r} is not the built-in one. It opens as {found[0].name!r}.")
    return found[0]
