import itertools
import statistics
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_training.analysis.statistics import (
    estimate,
    interquartile_mean,
    mean_with_band,
    probability_of_improvement,
)

RUNS = st.lists(st.integers(-5, 5), min_size=1, max_size=7)


def slow_iqm(tasks):
    ordered = sorted(itertools.chain(*tasks))
    for _ in range(len(ordered) // 4):
        ordered = ordered[1:-1]
    return statistics.fmean(ordered)


def test_by_hand():
    assert interquartile_mean([np.array([100, 1, 2, 3]), np.array([4, 5, 6, -50])]) == 3.5
    ours, theirs = [np.array([1, 3]), np.array([9])], [np.array([1, 2]), np.array([0, 0, 10])]
    assert probability_of_improvement(ours, theirs) == pytest.approx((2.5 / 4 + 2 / 3) / 2)


@given(st.lists(st.tuples(RUNS, RUNS), min_size=1, max_size=3))
def test_against_slow_versions(tasks):
    ours, theirs = ([np.array(runs) for runs in side] for side in zip(*tasks, strict=True))
    wins = [statistics.fmean((x > y) + (x == y) / 2 for x in a for y in b) for a, b in tasks]
    assert probability_of_improvement(ours, theirs) == pytest.approx(statistics.fmean(wins))
    assert interquartile_mean(ours) == pytest.approx(slow_iqm(ours))


def test_the_interval_is_that_of_every_possible_stratified_resample():
    tasks = [[0.0, 1.3, 2.1, 5.0], [1.0, 3.7, 4.4]]
    resamples = itertools.product(*(itertools.product(runs, repeat=len(runs)) for runs in tasks))
    exact = np.percentile([slow_iqm(resample) for resample in resamples], [2.5, 97.5])
    found = estimate(interquartile_mean, list(map(np.array, tasks)))
    assert found == pytest.approx((slow_iqm(tasks), *exact), abs=0.07)


def test_tasks_are_resampled_apart():
    assert estimate(interquartile_mean, [np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_one_run_has_no_interval():
    assert np.isnan(estimate(interquartile_mean, [np.array([3.0])]).low)


def test_a_band_is_the_normal_one_for_many_runs_and_skips_missing_points():
    curves = np.random.default_rng(0).normal(size=(400, 2))
    curves[1:, 1] = np.nan
    mean, low, high = mean_with_band(curves)
    margin = 1.96 * curves[:, 0].std() / 20
    assert (mean[0] - low[0], high[0] - mean[0]) == pytest.approx((margin, margin), rel=0.15)
    assert mean[1] == low[1] == high[1] == curves[0, 1]


def test_memory_does_not_grow_with_the_pairs_of_runs():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 1, 300))
    tracemalloc.start()
    try:
        found = estimate(probability_of_improvement, list(ours), list(theirs))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.low < found.value == pytest.approx((theirs < ours.T).mean())
    assert peak < 100e6  # all pairs in all resamples would take 3.6 GB
