"""The `rl-training` command."""

from rl_training.cli.app import main

__all__ = ["main"]
