"""What tells one algorithm from another. Importing this file does not import torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_training.config.settings import (
    C51Settings,
    DQNSettings,
    NStepDQNSettings,
    RainbowSettings,
    Settings,
    TD3Settings,
)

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


_HOME = "rl_training.algorithms"

DQN = Recipe("dqn", DQNSettings, f"{_HOME}:DQNLearner", "Deep Q-learning")
N_STEP_DQN = Recipe("n_step_dqn", NStepDQNSettings, DQN.learner, "DQN with multi-step returns")
C51 = Recipe("c51", C51Settings, f"{_HOME}:C51Learner", "Categorical (distributional) DQN")
RAINBOW = Recipe("rainbow", RainbowSettings, C51.learner, "C51 with all its extensions on")
TD3 = Recipe(
    "td3", TD3Settings, f"{_HOME}:TD3Learner", "Twin delayed deterministic policy gradient"
)
