"""The groups of settings that are public. config/ defines them, because it needs no torch."""

from rl_training.config.groups import *  # noqa: F403
from rl_training.config.settings import *  # noqa: F403
