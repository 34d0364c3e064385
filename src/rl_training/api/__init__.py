"""Managed algorithms: the library owns the loop. Their public names are in `rl_training`."""

from rl_training.api import algorithms as algorithms  # so that `load` can return any of them
