"""Making environments, and translating between their spaces and the learners' numbers."""

from rl_training.envs.wrappers import register_wrapper

__all__ = ["register_wrapper"]
