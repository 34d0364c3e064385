"""Managed algorithms: the library owns the loop."""

from rl_training.api.algorithms import (
    C51,
    DDPG,
    DQN,
    IQL,
    IQN,
    QRDQN,
    SAC,
    TD3,
    TD3BC,
    TD7,
    Auto,
    NStepDQN,
    Rainbow,
)
from rl_training.api.entry_points import load
from rl_training.api.managed import ManagedAlgorithm
from rl_training.config.train import TrainConfig
from rl_training.run.callbacks import Callback
from rl_training.run.folder import TrainResult

__all__ = [
    "C51",
    "DDPG",
    "DQN",
    "IQL",
    "IQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TD7",
    "Auto",
    "Callback",
    "ManagedAlgorithm",
    "NStepDQN",
    "Rainbow",
    "TrainConfig",
    "TrainResult",
    "load",
]
