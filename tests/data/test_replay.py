import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_training.algorithms import DQNSettings
from rl_training.data import NStepAccumulator, ReplayBuffer
from rl_training.errors import InputError
from rl_training.replay.replay import AgentReplay
from rl_training.replay.sampler import Sampler
from rl_training.spaces.layout import ObsLayout


def transition(t):
    obs = np.full((2, 3), t)
    fields = {"rewards": t / 2, "dones": t % 2 == 1, "discounts": t / 64}
    return {"obs": obs, "actions": t, "next_obs": obs + 1, **fields}


@given(st.integers(1, 9), st.integers(1, 30))
def test_samples_are_whole_and_come_from_the_last_transitions(capacity, added):
    replay = ReplayBuffer(capacity, (2, 3), (), seed=0)
    for t in range(added):
        replay.add(**transition(t))
    batch = replay.sample(300)
    assert len(replay) == min(capacity, added)
    assert set(batch["actions"]) == set(range(added)[-capacity:])
    for row, t in enumerate(batch["actions"][:20]):
        for name, value in transition(t).items():
            np.testing.assert_array_equal(batch[name][row], value)


def test_an_agents_draws_are_uniform_over_the_filled_rows():
    replay = AgentReplay(DQNSettings(buffer_capacity=50), ObsLayout(1), 9, seed=0)
    replay._added[0], draw = 7, Sampler(replay, 70_000)
    draw.sample()
    np.testing.assert_allclose(np.bincount(draw.indices), [10_000] * 7, rtol=0.04)


def test_it_takes_what_the_accumulator_gives():
    replay = ReplayBuffer(4, (1,), (2,))
    for finished in NStepAccumulator(1, 3, 0.5).add(0, [1], [0.5, -0.5], 2, [3], True):
        replay.add(**finished)
    batch = {name: values[0].tolist() for name, values in replay.sample(1).items()}
    assert batch == {
        "obs": [1],
        "actions": [0.5, -0.5],
        "rewards": 2,
        "next_obs": [3],
        "dones": 1,
        "discounts": 0.5,
    }


@pytest.mark.parametrize("change", [{"obs": np.zeros(3)}, {"rewards": np.nan}, {"actions": 0.5}])
def test_a_bad_transition_is_refused_and_overwrites_nothing(change):
    replay = ReplayBuffer(1, (2, 3), ())
    replay.add(**transition(4))
    with pytest.raises(InputError, match=next(iter(change))):
        replay.add(**transition(5) | change)
    assert (replay.sample(1)["obs"] == 4).all()


def test_sampling_nothing_is_refused():
    with pytest.raises(InputError, match="empty"):
        ReplayBuffer(1, 1, ()).sample(1)
