"""What tells one algorithm from another. Importing this file does not import torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_training.config.continuous import DDPGSettings, SACSettings, TD3Settings
from rl_training.config.discrete import (
    C51Settings,
    DQNSettings,
    NStepDQNSettings,
    QRDQNSettings,
    RainbowSettings,
)
from rl_training.config.settings import Settings

if TYPE_CHECKING:
    from rl_training.algorithms.learner import Learner


@dataclass(frozen=True)
class Recipe:
    name: str
    settings: type[Settings]
    learner: "type[Learner] | str"  # the class, or its `module:Name` for importing it late
    description: str = ""
    loss_fn: Callable[..., Any] | None = None  # in place of the learner's per-sample loss

    def learner_class(self) -> "type[Learner]":
        return pkgutil.resolve_name(self.learner) if isinstance(self.learner, str) else self.learner


def _built_in(name: str, settings: type[Settings], learner: str, description: str) -> Recipe:
    return Recipe(name, settings, f"rl_training.algorithms:{learner}", description)


BUILT_IN = {
    recipe.name: recipe
    for recipe in (
        _built_in("dqn", DQNSettings, "DQNLearner", "Deep Q-learning"),
        _built_in("n_step_dqn", NStepDQNSettings, "DQNLearner", "DQN with multi-step returns"),
        _built_in("c51", C51Settings, "C51Learner", "Categorical (distributional) DQN"),
        _built_in("rainbow", RainbowSettings, "C51Learner", "C51 with all its extensions on"),
        _built_in("qr_dqn", QRDQNSettings, "QRDQNLearner", "Quantile regression DQN"),
        _built_in("td3", TD3Settings, "TD3Learner", "Twin delayed deterministic policy gradient"),
        _built_in("ddpg", DDPGSettings, "DDPGLearner", "Deep deterministic policy gradient"),
        _built_in("sac", SACSettings, "SACLearner", "Soft actor-critic"),
    )
}
