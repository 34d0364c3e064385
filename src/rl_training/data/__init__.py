"""Replay's two building blocks in a plain form, for loops that use no agent."""

from rl_training.data.n_step import NStepAccumulator
from rl_training.data.replay import ReplayBuffer

__all__ = ["NStepAccumulator", "ReplayBuffer"]
