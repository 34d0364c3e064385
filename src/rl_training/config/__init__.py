"""What a run is asked to do, and how that is read from a file."""

from rl_training.config.train import TrainConfig

__all__ = ["TrainConfig"]
