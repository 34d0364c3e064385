"""Moved to checks.py. This file goes once nothing imports it."""

from rl_training.datasets.checks import check, fit, refuse_action_keys, require_numbers, spaces_in

__all__ = ["check", "fit", "refuse_action_keys", "require_numbers", "spaces_in"]
