"""Statistics for few runs (Agarwal et al., 2021). Scores come as one array of runs per task."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]  # each (..., runs); tasks may differ in their numbers of runs

RESAMPLES = 5_000
ENOUGH_RUNS = 5  # with fewer, bootstrap intervals are far too narrow


class Estimate(NamedTuple):
    value: float
    low: float  # of the 95% interval, which is NaN if there is but one run of each task
    high: float


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of all runs but the lowest and highest quarter, each rounded down."""
    ordered = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    runs = ordered.shape[-1]
    return ordered[..., runs // 4 : runs - runs // 4].mean(-1)


def probability_of_improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """How likely a run of ours is to beat one of theirs on a random task. A tie counts half."""
    signs = (np.sign(a[..., :, None] - b[..., None, :]) for a, b in zip(ours, theirs, strict=True))
    return np.mean([(1 + sign.mean((-1, -2))) / 2 for sign in signs], axis=0)


def estimate(statistic: Callable[..., np.ndarray], *groups: Scores) -> Estimate:
    """With a stratified bootstrap interval: each task's runs are resampled on their own."""
    value, rng = float(statistic(*groups)), np.random.default_rng(0)
    if any(all(len(runs) < 2 for runs in group) for group in groups):
        return Estimate(value, np.nan, np.nan)
    resampled = [[rng.choice(runs, (RESAMPLES, len(runs))) for runs in group] for group in groups]
    return Estimate(value, *np.percentile(statistic(*resampled), [2.5, 97.5]).tolist())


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
