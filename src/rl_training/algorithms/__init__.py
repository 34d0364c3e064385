"""Each algorithm's settings, its loss as a pure function, and its learner."""

from rl_training.algorithms.c51 import C51Learner, c51_loss, project_distribution
from rl_training.algorithms.dqn import DQNLearner, dqn_loss
from rl_training.algorithms.td3 import TD3Learner, td3_loss
from rl_training.config.settings import (
    C51Settings,
    DQNSettings,
    NStepDQNSettings,
    RainbowSettings,
    TD3Settings,
)

__all__ = [
    "C51Learner",
    "C51Settings",
    "DQNLearner",
    "DQNSettings",
    "NStepDQNSettings",
    "RainbowSettings",
    "TD3Learner",
    "TD3Settings",
    "c51_loss",
    "dqn_loss",
    "project_distribution",
    "td3_loss",
]
