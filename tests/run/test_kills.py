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
        ("dqn", "Tensor/CartPole-v1", "fused", 1),
    ],
    ids=str,
)
def test_a_killed_run_resumes_bit_for_bit(case):
    tally = trial(*case, kills=3, rng=random.Random(0))
    assert tally["kills"] > 0
    assert tally["different"] == 0


def test_so_does_one_with_limits_history_and_mixed_actions():
    keys = "limits={cost: 6, action_travel: 5}", "max_action_change=20", "algo_kwargs.history=4"
    tally = trial("sac", "tests.tasks:MixedCostly-v0", "fused", 2, 3, random.Random(0), *keys)
    assert (tally["kills"] > 0, tally["different"]) == (True, 0)
