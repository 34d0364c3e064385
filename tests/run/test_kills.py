import random

import pytest

from benchmarks.kills import trial


@pytest.mark.parametrize(
    "case",
    [
        ("n_step_dqn", "CartPole-v1", "torch", 1),
        ("c51", "CartPole-v1", "fused", 3),
        ("dqn", "CartPole-v1", "fused", 256),
        ("td3", "Pendulum-v1", "fused", 1),
    ],
    ids=str,
)
def test_a_killed_run_resumes_bit_for_bit(case):
    tally = trial(*case, kills=3, rng=random.Random(0))
    assert tally["kills"] > 0
    assert tally["different"] == 0
