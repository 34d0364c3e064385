"""Each algorithm's settings, its loss as a pure function, and its learner."""

from rl_training.algorithms.actor_critic import categorical_critic_loss, critic_loss
from rl_training.algorithms.c51 import C51Learner, c51_loss, project_distribution
from rl_training.algorithms.dqn import DQNLearner, dqn_loss
from rl_training.algorithms.learner import Batch, Learner
from rl_training.algorithms.qr_dqn import QRDQNLearner, qr_dqn_loss
from rl_training.algorithms.sac import SACLearner
from rl_training.algorithms.td3 import TD3Learner
from rl_training.config.continuous import DDPGSettings, SACSettings, TD3Settings
from rl_training.config.discrete import (
    C51Settings,
    DQNSettings,
    NStepDQNSettings,
    QRDQNSettings,
    RainbowSettings,
)

# The three fit their critics alike. They differ in the rewards and next actions that they pass.
td3_loss = ddpg_loss = sac_loss = critic_loss
DDPGLearner = TD3Learner

__all__ = [
    "Batch",
    "C51Learner",
    "C51Settings",
    "DDPGLearner",
    "DDPGSettings",
    "DQNLearner",
    "DQNSettings",
    "Learner",
    "NStepDQNSettings",
    "QRDQNLearner",
    "QRDQNSettings",
    "RainbowSettings",
    "SACLearner",
    "SACSettings",
    "TD3Learner",
    "TD3Settings",
    "c51_loss",
    "categorical_critic_loss",
    "ddpg_loss",
    "dqn_loss",
    "project_distribution",
    "qr_dqn_loss",
    "sac_loss",
    "td3_loss",
]
