"""Step-wise agents: you own the loop."""

from typing import TYPE_CHECKING

from rl_training._lazy import lazy_exports

if TYPE_CHECKING:
    from rl_training.agents.builtin import (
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

__all__ = [
    "C51Agent",
    "DDPGAgent",
    "DQNAgent",
    "IQLAgent",
    "IQNAgent",
    "QRDQNAgent",
    "SACAgent",
    "TD3Agent",
    "TD3BCAgent",
    "TD7Agent",
]
__getattr__ = lazy_exports(__name__, {".builtin": __all__})
