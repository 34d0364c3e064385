"""The compiled way into replay, against `NStepAccumulator` and a plain list."""

import numpy as np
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
