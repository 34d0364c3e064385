import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_training import DQNAgent
from rl_training.compiler.scalar.methods import compiled
from rl_training.errors import ConfigError
from rl_training.replay.frames import USED, FrameStore
from rl_training.spaces.layout import Image


def put(store, row, pair, replacing):
    store.reserve(2)
    for side, image in enumerate(pair):
        compiled(store.put, row, side, np.array(image).ravel())(replacing)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("num_envs", [1, 3])
def test_rebuilt_stacks_are_what_the_agent_saw_and_each_frame_is_kept_once(n_step, num_envs):
    rng, seen = np.random.default_rng(0), {}
    agent = DQNAgent(
        (4, 8, 8), 2, n_step=n_step, buffer_capacity=50, train_frequency=None, gamma=0.5
    )
    stacks, labels = np.zeros((num_envs, 4, 8, 8), np.uint8), np.zeros(num_envs, int)
    ended = np.ones(num_envs, bool)
    for t in range(200):
        frames = rng.integers(256, size=(num_envs, 1, 8, 8), dtype=np.uint8)
        stacks = np.concatenate([stacks[:, 1:], frames], axis=1)
        stacks[ended] = frames[ended]  # an episode starts with its first frame four times
        labels = 1000 * np.arange(num_envs) + t
        seen |= {stack.tobytes(): label for stack, label in zip(stacks, labels, strict=True)}
        ended = ~ended & (rng.random(num_envs) < 0.15)
        if t == 0:
            agent.start_batch(stacks)
        else:
            agent.step_batch(np.zeros(num_envs), stacks, ended, truncated=np.zeros(num_envs))
        if len(agent.replay):
            rows = np.arange(len(agent.replay))
            images = (agent.replay.images(rows, following)[0] for following in (False, True))
            discounts = agent.replay.fields.discounts[rows]
            for obs, next_obs, discount in zip(*images, discounts, strict=True):
                assert 0.5 ** (seen[next_obs.tobytes()] - seen[obs.tobytes()]) == discount
    assert agent.replay._stores[0].counts[USED] < 50 * 1.5 + 8 * num_envs


@given(
    st.integers(1, 6), st.lists(st.lists(st.integers(0, 255), min_size=4, max_size=4), max_size=120)
)
def test_any_images_come_back_also_after_a_restore(capacity, transitions):
    image, expected = Image((2, 3, 3), stack=2), {}
    store = FrameStore(capacity, image)
    for number, shades in enumerate(transitions):
        pair = np.broadcast_to(np.uint8(shades).reshape(2, 2, 1, 1), (2, 2, 3, 3))
        put(store, number % capacity, pair, number >= capacity)
        expected[number % capacity] = pair
        if number % 7 == 3:
            state, store = store.state(len(expected)), FrameStore(capacity, image)
            store.restore(state, len(expected))
        for row, pair in expected.items():
            np.testing.assert_array_equal([store.get(row, False), store.get(row, True)], pair)


def test_the_store_grows_for_images_that_share_nothing():
    store, rng = FrameStore(200, Image((4, 2, 2), stack=4)), np.random.default_rng(0)
    pairs = rng.integers(256, size=(200, 2, 4, 2, 2), dtype=np.uint8)
    for row, pair in enumerate(pairs):
        put(store, row, pair, False)
    np.testing.assert_array_equal(store.get(np.arange(200), True), pairs[:, 1])


def test_a_million_atari_steps_take_about_7_gb_and_more_than_fits_is_refused():
    assert 7.05e9 < FrameStore.bytes_for(10**6, Image((4, 84, 84), 4)) < 7.2e9
    with pytest.raises(ConfigError, match=r"needs 71,\d{3}\.\d GB"):
        DQNAgent((4, 84, 84), 2, buffer_capacity=10**10)
