"""Off-policy deep reinforcement learning that is fast on a CPU and resumes bit for bit."""

from typing import TYPE_CHECKING

from rl_training._lazy import lazy_exports

if TYPE_CHECKING:
    from rl_training.agents import (
        C51Agent,
        DDPGAgent,
        DQNAgent,
        IQLAgent,
        IQNAgent,
        QRDQNAgent,
        SACAgent,
        TD3Agent,
        TD3BCAgent,
        TD7Agent,
    )
    from rl_training.api import (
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
        Callback,
        ManagedAlgorithm,
        NStepDQN,
        Rainbow,
        TrainConfig,
        TrainResult,
        load,
    )

__version__ = "0.2.0"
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
    "C51Agent",
    "Callback",
    "DDPGAgent",
    "DQNAgent",
    "IQLAgent",
    "IQNAgent",
    "ManagedAlgorithm",
    "NStepDQN",
    "QRDQNAgent",
    "Rainbow",
    "SACAgent",
    "TD3Agent",
    "TD3BCAgent",
    "TD7Agent",
    "TrainConfig",
    "TrainResult",
    "load",
]
__getattr__ = lazy_exports(
    __name__,
    {
        ".config": ["TrainConfig"],
        ".agents": [name for name in __all__ if name.endswith("Agent")],
        ".api": __all__,
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
