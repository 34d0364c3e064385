"""Algorithms by name. Importing this file does not import torch."""

import dataclasses
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_training.config.continuous import (
    DDPGSettings,
    IQLSettings,
    SACSettings,
    TD3BCSettings,
    TD3Settings,
    TD7Settings,
)
from rl_training.config.discrete import (
    C51Settings,
    DQNSettings,
    IQNSettings,
    NStepDQNSettings,
    QRDQNSettings,
    RainbowSettings,
)
from rl_training.config.settings import Settings
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError, InputError, suggest

if TYPE_CHECKING:
    from rl_training.algorithms.learner import Learner

# A spec's own functions are entry points of the managed classes, found by name as learners are.
_ENTRY_POINTS = "rl_training.api.entry_points"


def train(config: TrainConfig) -> Any:
    return pkgutil.resolve_name(f"{_ENTRY_POINTS}:train")(config)


def evaluate(
    checkpoint: str | os.PathLike[str], num_episodes: int | None = None
) -> dict[str, float]:
    return pkgutil.resolve_name(f"{_ENTRY_POINTS}:evaluate")(checkpoint, num_episodes)


def predict(checkpoint: str | os.PathLike[str], obs: Any) -> Any:
    return pkgutil.resolve_name(f"{_ENTRY_POINTS}:predict")(checkpoint, obs)


@dataclass(frozen=True)
class AlgorithmSpec:
    """An algorithm: its name, settings class and learner, and the functions that run it."""

    name: str
    settings: type[Settings]
    learner: "type[Learner] | str"  # the class, or its `module:Name` for importing it late
    description: str = ""
    loss_fn: Callable[..., Any] | None = None  # in place of the learner's per-sample loss
    train_fn: Callable[[TrainConfig], Any] = train  # it returns a `TrainResult`
    evaluate_fn: Callable[..., dict[str, float]] = evaluate
    predict_fn: Callable[..., Any] = predict

    def learner_class(self) -> "type[Learner]":
        return pkgutil.resolve_name(self.learner) if isinstance(self.learner, str) else self.learner

    def checked_settings(self, keys: Mapping[str, Any]) -> Settings:
        """The settings for a new run."""
        return self.settings(**keys)

    def derive(self, name: str, *, loss_fn: Callable[..., Any] | None = None) -> "AlgorithmSpec":
        """The same algorithm under a new name, for `register_algorithm`.

        `loss_fn` has the signature of the algorithm's own loss in `rl_training.algorithms`, and
        returns one loss per sample. It is compiled with the rest of the update.
        """
        return dataclasses.replace(self, name=name, loss_fn=loss_fn or self.loss_fn)


BUILT_IN = {
    name: AlgorithmSpec(name, settings, f"rl_training.algorithms:{learner}", description)
    for name, settings, learner, description in (
        ("dqn", DQNSettings, "DQNLearner", "Deep Q-learning"),
        ("n_step_dqn", NStepDQNSettings, "DQNLearner", "DQN with multi-step returns"),
        ("c51", C51Settings, "C51Learner", "Categorical (distributional) DQN"),
        ("rainbow", RainbowSettings, "C51Learner", "C51 with all its extensions on"),
        ("qr_dqn", QRDQNSettings, "QRDQNLearner", "Quantile regression DQN"),
        ("td3", TD3Settings, "TD3Learner", "Twin delayed deterministic policy gradient"),
        ("ddpg", DDPGSettings, "DDPGLearner", "Deep deterministic policy gradient"),
        ("sac", SACSettings, "SACLearner", "Soft actor-critic"),
        ("td7", TD7Settings, "TD7Learner", "TD3 with embeddings, priorities and checkpoints"),
        ("iqn", IQNSettings, "IQNLearner", "Implicit quantile networks"),
        ("td3_bc", TD3BCSettings, "TD3BCLearner", "TD3 with behaviour cloning, for logs"),
        ("iql", IQLSettings, "IQLLearner", "Implicit Q-learning, for logs"),
    )
}
_SPECS = dict(BUILT_IN)
# Users' programs may have registered any other name before we did, and theirs then counts.
RESERVED = {"dqn", "n_step_dqn", "c51", "rainbow", "qr_dqn", "td3", "ddpg", "sac"}
AUTO = "auto"


def built_in() -> dict[str, AlgorithmSpec]:
    return BUILT_IN


def spec_of_stored(name: str, learner: str, settings: Mapping[str, Any]) -> AlgorithmSpec:
    return get_algorithm_spec(name)


def register_algorithm(spec: AlgorithmSpec) -> None:
    """Make `spec.name` work in configs, checkpoints and on the command line."""
    if not isinstance(spec, AlgorithmSpec):
        raise InputError(f"register_algorithm takes an AlgorithmSpec, not {spec!r}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", spec.name):
        raise InputError(
            f"An algorithm's name has lower-case letters, digits and _, not {spec.name!r}."
        )
    if spec.name not in RESERVED and _SPECS.get(spec.name) is BUILT_IN.get(spec.name):
        _SPECS[spec.name] = spec
    if _SPECS.setdefault(spec.name, spec) != spec:
        raise InputError(f"An algorithm named {spec.name!r} is registered already.")


def _spelled(name: str) -> str:
    return str(name).strip().lower().replace("-", "_")


def is_auto(name: str) -> bool:
    """`auto` has no spec: a run replaces it with an algorithm once it has seen the spaces."""
    return _spelled(name) == AUTO and AUTO not in _SPECS


def own_train_fn(name: str) -> Callable[[TrainConfig], Any] | None:
    train_fn = train if is_auto(name) else get_algorithm_spec(name).train_fn
    return None if train_fn is train else train_fn


def get_algorithm_spec(name: str) -> AlgorithmSpec:
    if is_auto(name):
        raise ConfigError("algo: auto stands for whichever algorithm a run chooses.", ("algo",))
    spec = _SPECS.get(_spelled(name))
    if spec is None:
        raise ConfigError(
            f"algo: there is no algorithm {name!r}. {suggest(str(name), [*_SPECS, AUTO])} "
            "If a module of yours registers it, add --import MODULE.",
            ("algo",),
        )
    return spec


def list_algorithms() -> list[str]:
    return sorted(_SPECS)
