"""Off-policy deep reinforcement learning that is fast on a CPU and resumes bit for bit."""

from typing import TYPE_CHECKING

from rl_training._lazy import lazy_exports

if TYPE_CHECKING:
    from rl_training.agents import C51Agent, DQNAgent, TD3Agent
    from rl_training.api import (
        C51,
        DQN,
        TD3,
        Callback,
        ManagedAlgorithm,
        NStepDQN,
        Rainbow,
        TrainConfig,
        TrainResult,
        load,
    )

__version__ = "0.1.0"
__all__ = [
    "C51",
    "DQN",
    "TD3",
    "C51Agent",
    "Callback",
    "DQNAgent",
    "ManagedAlgorithm",
    "NStepDQN",
    "Rainbow",
    "TD3Agent",
    "TrainConfig",
    "TrainResult",
    "load",
]
__getattr__ = lazy_exports(
    __name__,
    {
        ".config": ["TrainConfig"],
        ".agents": ["C51Agent", "DQNAgent", "TD3Agent"],
        ".api": __all__,
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
