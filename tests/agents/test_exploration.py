import numpy as np
import pytest

from rl_training import DQNAgent, TD3Agent
from rl_training.algorithms import DQNSettings
from rl_training.policy.exploration import EpsilonGreedy

STATES = np.zeros((20_000, 1))


def test_noise_is_in_units_of_half_the_range_and_stays_inside_it():
    low, high = np.array([0, -100]), np.array([0.2, 300])
    calm, wild = (
        TD3Agent(1, 2, (4,), (4,), action_low=low, action_high=high, noise_std=std, seed=0)
        for std in (0.1, 5)
    )
    noise = calm.predict(STATES, deterministic=False) - calm.predict(STATES)
    np.testing.assert_allclose(noise.std(0), [0.01, 20], rtol=0.03)
    actions = wild.predict(STATES, deterministic=False)
    np.testing.assert_array_equal([actions.min(0), actions.max(0)], np.float32([low, high]))


def test_epsilon_is_drawn_for_each_row():
    agent = DQNAgent(1, 4, epsilon_start=0.4, seed=0)
    shares = np.bincount(agent.start_batch(STATES)) / len(STATES)
    np.testing.assert_allclose(shares, 0.1 + 0.6 * (np.arange(4) == agent.predict([0])), atol=0.015)


def test_multinomial_draws_from_the_softmax():
    agent = DQNAgent(1, 3, exploration="multinomial", temperature=0.1, seed=0)
    weights = np.exp(agent.q_values([0]) / 0.1)
    shares = np.bincount(agent.predict(STATES, deterministic=False)) / len(STATES)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.015)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [1, 0.6, 0.2, 0.2]), ("exponential", 0.2 + 0.8 * np.exp([0, -0.5, -1, -3]))],
)
def test_epsilon_schedules(schedule, expected):
    settings = DQNSettings(epsilon_end=0.2, exploration_steps=100, epsilon_schedule=schedule)
    epsilons = [
        EpsilonGreedy(settings, np.zeros((1, 2)), None).epsilon(step) for step in (0, 50, 100, 300)
    ]
    np.testing.assert_allclose(epsilons, expected)
