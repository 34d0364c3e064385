"""The code of making.py moves here once nothing imports that file."""

from rl_training.envs.making import *  # noqa: F403
