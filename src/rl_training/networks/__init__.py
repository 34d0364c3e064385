"""Torch modules."""

from rl_training.networks.c51dqn import C51DQN

__all__ = ["C51DQN"]
