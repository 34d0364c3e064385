"""Statistics for few runs (Agarwal et al., 2021). Scores come as one array of runs per task."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]  # each (..., runs); tasks may differ in their numbers of runs

RESAMPLES = 5_000
ENOUGH_RUNS = 5  # with fewer, bootstrap intervals are far too narrow
_SCORES_AT_ONCE = 2**20  # in the resamples that are in memory


class Estimate(NamedTuple):
    value: float
    low: float  # of the 95% interval, which is NaN if there is but one run of each task
    high: float


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of all runs but the lowest and highest quarter, each rounded down."""
    ordered = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    runs = ordered.shape[-1]
    return ordered[..., runs // 4 : runs - runs // 4].mean(-1)


def _pairs_won(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many pairs have a > b, from the ranks of `a`, which a stable sort puts first in ties."""
    order, runs = np.argsort(np.concatenate([a, b], axis=-1), kind="stable"), a.shape[-1]
    return (order < runs) @ np.arange(order.shape[-1], dtype=float) - runs * (runs - 1) / 2


def probability_of_improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """How likely a run of ours is to beat one of theirs on a random task. A tie counts half."""
    leads = [
        (_pairs_won(a, b) - _pairs_won(b, a)) / (a.shape[-1] * b.shape[-1])
        for a, b in zip(ours, theirs, strict=True)
    ]
    return (1 + np.mean(leads, axis=0)) / 2


def estimate(statistic: Callable[..., np.ndarray], *groups: Scores) -> Estimate:
    """With a stratified bootstrap interval: each task's runs are resampled on their own."""
    value, rng = float(statistic(*groups)), np.random.default_rng(0)
    if any(all(len(runs) < 2 for runs in group) for group in groups):
        return Estimate(value, np.nan, np.nan)
    at_once = max(1, _SCORES_AT_ONCE // sum(len(runs) for group in groups for runs in group))
    values = []
    for done in range(0, RESAMPLES, at_once):
        count = min(at_once, RESAMPLES - done)
        resampled = [[rng.choice(runs, (count, len(runs))) for runs in group] for group in groups]
        values.append(statistic(*resampled))
    return Estimate(value, *np.percentile(np.concatenate(values), [2.5, 97.5]).tolist())


def mean_with_band(curves: np.ndarray) -> np.ndarray:
    """(runs, points) to the mean and its 95% interval, (3, points). NaN marks a missing point."""
    bands, rng = np.full((3, curves.shape[1]), np.nan), np.random.default_rng(0)
    present = ~np.isnan(curves)
    for pattern in np.unique(present, axis=1).T:
        if runs := int(pattern.sum()):
            points = (pattern == present.T).all(1)
            values = curves[pattern][:, points]
            means = rng.multinomial(runs, [1 / runs] * runs, RESAMPLES // 5) @ values / runs
            bands[:, points] = [values.mean(0), *np.percentile(means, [2.5, 97.5], axis=0)]
    return bands
