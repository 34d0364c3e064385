import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_training.data.n_step import NStepAccumulator
from rl_training.errors import InputError

KEYS = ("obs", "actions", "rewards", "next_obs", "dones", "discounts")


def feed(accumulator, steps):
    """Steps are (env, reward, ending). Step t goes from state t to t + 1 by action -t."""
    return [
        tuple(transition[key] for key in KEYS)
        for t, (env, reward, end) in enumerate(steps)
        for transition in accumulator.add(
            env, t, -t, reward, t + 1, end in ("done", "both"), truncated=end in ("cut", "both")
        )
    ]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(0, 1, ""), (0, 2, "")], []),
        ([(0, 1, ""), (0, 2, ""), (0, 4, "")], [(0, 0, 3, 3, False, 0.125)]),
        ([(0, 1, ""), (0, 2, "done")], [(0, 0, 2, 2, True, 0.25), (1, -1, 2, 2, True, 0.5)]),
        ([(0, 1, ""), (0, 2, "cut")], [(0, 0, 2, 2, False, 0.25), (1, -1, 2, 2, False, 0.5)]),
        ([(0, 1, "both"), (0, 9, ""), (0, 9, "")], [(0, 0, 1, 1, True, 0.5)]),
        ([(0, 1, ""), (1, 8, "cut"), (0, 2, "")], [(1, -1, 8, 2, False, 0.5)]),
    ],
)
def test_these_steps_give_those_transitions(steps, expected):
    assert feed(NStepAccumulator(num_envs=2, n_step=3, gamma=0.5), steps) == expected


STEP = st.tuples(
    st.integers(0, 2), st.integers(-9, 9), st.sampled_from(["", "", "", "done", "cut", "both"])
)


@given(st.lists(STEP, max_size=40), st.integers(1, 5), st.sampled_from([0, 0.5, 1]))
def test_matches_looking_ahead_from_each_step(steps, n_step, gamma):
    expected = []
    for t, (env, _, _) in enumerate(steps):
        window = []
        for later, (other, reward, end) in list(enumerate(steps))[t:]:
            if other == env:
                window.append(reward)
                if end or len(window) == n_step:
                    total = sum(gamma**k * r for k, r in enumerate(window))
                    done = end in ("done", "both")
                    expected.append((t, -t, total, later + 1, done, gamma ** len(window)))
                    break
    assert sorted(feed(NStepAccumulator(3, n_step, gamma), steps)) == expected


def test_an_array_that_is_reused_does_not_change_the_queue():
    accumulator, obs = NStepAccumulator(1, 2, 0.9), np.zeros(2)
    accumulator.add(0, obs, 0, 1, obs, False)
    obs += 1
    (transition,) = accumulator.add(0, obs, 0, 1, obs, False)
    obs += 1
    assert (transition["obs"].tolist(), transition["next_obs"].tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize(
    ("arguments", "name"), [((0, 1, 1), "num_envs"), ((1, 0, 1), "n_step"), ((1, 1, 2), "gamma")]
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises(InputError, match=name):
        NStepAccumulator(*arguments)
