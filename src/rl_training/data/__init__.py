"""Experience on its way to the learner."""

from rl_training.data.n_step import NStepAccumulator
from rl_training.data.replay import ReplayBuffer

__all__ = ["NStepAccumulator", "ReplayBuffer"]
