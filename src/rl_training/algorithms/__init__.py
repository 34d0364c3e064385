"""Each algorithm's settings, its loss as a pure function, and its learner."""

from typing import TYPE_CHECKING

from rl_training._lazy import lazy_exports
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

if TYPE_CHECKING:
    from rl_training.algorithms.actor_critic import categorical_critic_loss
    from rl_training.algorithms.c51 import C51Learner, c51_loss, project_distribution
    from rl_training.algorithms.dqn import DQNLearner, dqn_loss
    from rl_training.algorithms.iql import IQLLearner
    from rl_training.algorithms.iqn import IQNLearner, iqn_loss
    from rl_training.algorithms.learner import Batch, Learner
    from rl_training.algorithms.qr_dqn import QRDQNLearner, qr_dqn_loss
    from rl_training.algorithms.sac import SACLearner, sac_loss
    from rl_training.algorithms.td3 import DDPGLearner, TD3Learner, ddpg_loss, td3_loss
    from rl_training.algorithms.td3_bc import TD3BCLearner
    from rl_training.algorithms.td7 import TD7Learner

__all__ = [
    "Batch",
    "C51Learner",
    "C51Settings",
    "DDPGLearner",
    "DDPGSettings",
    "DQNLearner",
    "DQNSettings",
    "IQLLearner",
    "IQLSettings",
    "IQNLearner",
    "IQNSettings",
    "Learner",
    "NStepDQNSettings",
    "QRDQNLearner",
    "QRDQNSettings",
    "RainbowSettings",
    "SACLearner",
    "SACSettings",
    "TD3BCLearner",
    "TD3BCSettings",
    "TD3Learner",
    "TD3Settings",
    "TD7Learner",
    "TD7Settings",
    "c51_loss",
    "categorical_critic_loss",
    "ddpg_loss",
    "dqn_loss",
    "iqn_loss",
    "project_distribution",
    "qr_dqn_loss",
    "sac_loss",
    "td3_loss",
]
# Learners are imported on first use, so that a config can be checked without torch.
__getattr__ = lazy_exports(
    __name__,
    {
        ".actor_critic": ["categorical_critic_loss", "critic_loss"],
        ".c51": ["C51Learner", "c51_loss", "project_distribution"],
        ".dqn": ["DQNLearner", "dqn_loss"],
        ".iql": ["IQLLearner"],
        ".iqn": ["IQNLearner", "iqn_loss"],
        ".learner": ["Batch", "Learner"],
        ".qr_dqn": ["QRDQNLearner", "qr_dqn_loss"],
        ".sac": ["SACLearner", "sac_loss"],
        ".td3": ["DDPGLearner", "TD3Learner", "ddpg_loss", "td3_loss"],
        ".td3_bc": ["TD3BCLearner"],
        ".td7": ["TD7Learner"],
    },
)
