"""Torch modules."""

from rl_training.networks.c51dqn import C51DQN
from rl_training.networks.encoders import register_encoder

__all__ = ["C51DQN", "register_encoder"]
