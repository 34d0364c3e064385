"""The compiled way into replay, against `NStepAccumulator` and a plain list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_training import DQNAgent
from rl_training.data import NStepAccumulator
from tests.helpers import stored

ENDINGS = st.sampled_from(["", "", "", "terminated", "truncated"])


@settings(max_examples=40)
@given(st.data(), st.integers(1, 4), st.integers(1, 4), st.integers(1, 30))
def test_replay_holds_what_the_accumulator_gives(data, rows, n_step, capacity):
    sizes = {"n_step": n_step, "buffer_capacity": capacity, "hidden_sizes": []}
    agent = DQNAgent(1, 3, gamma=0.5, train_frequency=None, backend="torch", seed=0, **sizes)
    accumulator, expected = NStepAccumulator(rows, n_step, 0.5), []
    obs, waiting = np.arange(rows, dtype=np.float32)[:, None], np.zeros(rows, bool)
    actions = agent.start_batch(obs)
    for endings in data.draw(
        st.lists(st.lists(ENDINGS, min_size=rows, max_size=rows), max_size=12)
    ):
        terminated, truncated = (np.array(endings) == kind for kind in ("terminated", "truncated"))
        following, rewards = obs + rows, obs[:, 0] % 5
        for row in np.flatnonzero(~waiting):
            step = (obs[row], actions[row], rewards[row], following[row], terminated[row])
            expected += accumulator.add(row, *step, truncated=truncated[row])
        actions = agent.step_batch(rewards, following, terminated, truncated=truncated)
        obs, waiting = following, (terminated | truncated) & ~waiting
    assert agent.replay.added == len(expected)
    replay = stored(agent)
    for number, transition in list(enumerate(expected))[-capacity:]:
        for name, value in transition.items():
            assert replay[name][number % capacity] == value, name


@pytest.mark.parametrize("logged", [False, True])
def test_targets_get_shorter_and_no_step_is_lost(logged):
    """The observation is the step's number, and so is the reward."""
    keys = {"n_step": 2, "n_step_start": 4, "n_step_interval": 6, "gamma": 0.5}
    agent, steps = DQNAgent(1, 2, train_frequency=None, **keys), np.arange(18)
    if logged:
        obs = steps[:, None].astype(float)
        agent.add_transitions(obs, 0 * steps, steps, obs + 1, steps == 17, steps < 0)
    else:
        agent.start([0])
        for step in steps[:-1]:
            agent.step(step, [step + 1])
        agent.end(17)
    replay, lengths = stored(agent), [4] * 4 + [3] * 7 + [2] * 6 + [1]
    assert replay["obs"][:, 0].tolist() == steps.tolist()
    assert replay["rewards"].tolist() == [
        sum(0.5**i * (t + i) for i in range(k)) for t, k in enumerate(lengths)
    ]
    assert replay["next_obs"][:-2, 0].tolist() == (steps + lengths)[:-2].tolist()
    assert replay["discounts"][:-2].tolist() == [0.5**k for k in lengths[:-2]]
