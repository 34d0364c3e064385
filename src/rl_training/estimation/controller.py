"""Whether the logged controller or its plant has a memory, and whether its actions ever vary."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_training.estimation.ensemble import Ensemble
from rl_training.estimation.logs import Logs, action_columns
from rl_training.estimation.regression import Whitening, nonlinear_terms, residuals, standardized
from rl_training.spaces.actions import Actions

_MOST_ROWS = 8_000
# The shares of what the present leaves unexplained that the past must explain.
_OF_ACTIONS, _OF_OUTCOMES = 0.5, 0.25
_NEGLIGIBLE = 2e-3  # of a column's variance
_SATURATED = 0.999


class Habits(NamedTuple):
    controller_remembers: bool
    plant_remembers: bool


def _errors(targets: Tensor, present: Tensor, traces: Tensor) -> list[Tensor]:
    """Each target's squared errors, without the past and with it."""
    rows = slice(None, None, -(-len(targets) // _MOST_ROWS))
    targets, present, traces = (standardized(x[rows].double()) for x in (targets, present, traces))
    terms = nonlinear_terms(Whitening(present)(present), min(len(present) // 5, 300))
    both = present, torch.cat([present, traces], dim=1)
    return [residuals(targets, inputs, terms).square() for inputs in both]


def _past_helps(errors: list[Tensor], share: float) -> bool:
    without, with_past = (x.mean(0) for x in errors)
    return bool((without - with_past > share * without + _NEGLIGIBLE).any())


def habits_of(logs: Logs, actions: Actions) -> Habits:
    traces, taken = logs.seen[:, logs.obs.shape[1] :], action_columns(actions, logs.actions)
    of_outcomes = _errors(logs.outcomes, torch.cat([logs.obs, taken], dim=1), traces)
    # An action at a bound hides what the controller asked for. An episode's first has no past.
    rows = (taken.abs() < _SATURATED).all(1).index_fill(0, logs.starts, False)
    rows |= 10 * rows.sum() < len(rows)
    of_actions = _errors(taken[rows], logs.obs[rows], traces[rows])
    return Habits(_past_helps(of_actions, _OF_ACTIONS), _past_helps(of_outcomes, _OF_OUTCOMES))


def action_noise(logs: Logs, with_past: bool) -> float:
    """The share of the continuous actions' variance that a network cannot predict."""
    is_held_out = torch.arange(len(logs.actions)) // 50 % 5 == 4
    inputs, rng = logs.seen if with_past else logs.obs, torch.Generator().manual_seed(0)
    errors = Ensemble(inputs, logs.actions, (~is_held_out).float()[None], rng).residuals[0]
    return float(errors[is_held_out].square().mean() / logs.actions.var(0).mean().clamp(min=1e-12))
