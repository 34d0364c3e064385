"""Managed algorithms: the library owns the loop."""

from rl_training.api.managed import (
    C51,
    DDPG,
    DQN,
    QRDQN,
    SAC,
    TD3,
    TD7,
    Auto,
    ManagedAlgorithm,
    NStepDQN,
    Rainbow,
    load,
)
from rl_training.config.train import TrainConfig
from rl_training.runtime.callbacks import Callback
from rl_training.runtime.training import TrainResult

__all__ = [
    "C51",
    "DDPG",
    "DQN",
    "QRDQN",
    "SAC",
    "TD3",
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
