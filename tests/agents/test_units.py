"""Default settings learn in any units, and leave tasks near unit size as the papers have them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training import DQNAgent
from rl_training.errors import InputError, TrainingError
from tests.helpers import parameters, same_run
from tests.tasks import Drift

OFF = {"normalize_obs": False, "normalize_reward": False}
SMALL = {"hidden_sizes": [32, 32], "batch_size": 32, "learning_starts": 300}


class Valve(gym.Env):
    """One step, whose best action is the reading in units from -1 to 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, continuous, offset, span, price):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3, start=-1)
        self.offset, self.span, self.price = offset, span, price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(-1, 1)
        return np.float32([self.offset + self.span * self.level]), {}

    def step(self, action):
        error = abs(float(np.sum(action)) - self.level)
        return np.float32([self.offset]), -self.price * error, True, False, {}


@pytest.mark.parametrize("units", [(101_325, 2_000, 1e5), (0, 1e-4, 1e-4)], ids=["large", "small"])
@pytest.mark.parametrize("algo", ["dqn", "c51", "td3", "sac"])
def test_a_plain_algorithm_learns_in_any_units(algo, units):
    continuous = algo in ("td3", "sac")
    model = rl_training.ManagedAlgorithm(
        algo=algo, env=lambda: Valve(continuous, *units), algo_kwargs=SMALL, eval_interval=0
    )
    model.learn(2_000)
    error = -model.evaluate(num_episodes=200)["eval_return_mean"] / units[2]
    assert error < (0.1 if continuous else 0.28)  # the best of three positions has 0.25
    if not continuous:
        values = model.q_values([units[0] + units[1] / 2]) / units[2]
        np.testing.assert_allclose(values, [-1.5, -0.5, -0.5], atol=0.1)


@pytest.mark.parametrize(
    ("algo", "task"), [("dqn", "CartPole-v1"), ("dqn", "FrozenLake8x8-v1"), ("sac", "Pendulum-v1")]
)
def test_a_task_near_unit_size_is_learned_as_without_scaling(algo, task):
    models = [
        rl_training.ManagedAlgorithm(algo=algo, env_id=task, algo_kwargs=keys, eval_interval=0)
        for keys in (SMALL, SMALL | OFF)
    ]
    for model in models:
        model.learn(1_100)
    assert parameters(models[0]) == parameters(models[1])


def test_scales_that_were_decided_resume_exactly(small):
    def env():
        return Valve(False, 300, 30, 0.01)

    whole, parted = (small("c51", env=env, total_timesteps=320) for _ in "ab")
    for step in (40, 280):  # the rewards count as small only once there have been enough
        parted = rl_training.load(parted.learn(step).run_dir, env=env)
    assert same_run(parted.learn().run_dir, whole.learn().run_dir)
    assert whole.agent.executor.learner.reward_scale > 100


def logged(obs, rewards=1.0, **settings):
    agent = DQNAgent(obs.shape[1], 2, seed=0, backend="torch", hidden_sizes=[8], **settings)
    rows = len(obs)
    flags = np.ones(rows, bool), np.zeros(rows, bool)
    agent.add_transitions(obs, [0] * rows, np.broadcast_to(rewards, rows), obs, *flags)
    return agent


def test_a_large_reward_that_comes_late_is_scaled_when_it_comes():
    agent = logged(np.zeros((300, 1)), 0.0)
    agent.update()
    agent.add_transitions([[0]], [0], [1e6], [[0]], [True], [False])
    assert agent.executor.learner.reward_scale.item() * 1e6 == pytest.approx(3)


def test_a_feature_that_never_varied_makes_no_difference():
    obs = np.c_[np.linspace(-1, 1, 50), np.full(50, 21.0), np.zeros(50)]
    agent = logged(obs, normalize_obs=True)
    np.testing.assert_array_equal(agent.q_values([0.3, 21.001, 1e-9]), agent.q_values([0.3, 21, 0]))


@pytest.mark.parametrize("value", [9.9e37, -9999.0, 1e30])
@pytest.mark.parametrize("row", [0, 30, 700])
def test_a_wild_reading_leaves_the_scale_as_it_was(row, value):
    obs = np.random.default_rng(0).uniform(4, 6, (1_500, 1))
    clean = logged(obs, normalize_obs=True).normalizer.scaling
    obs[row] = value
    np.testing.assert_allclose(logged(obs, normalize_obs=True).normalizer.scaling, clean, rtol=0.01)


def test_a_feature_that_moves_far_and_stays_there_is_followed():
    obs = np.random.default_rng(0).uniform(0, 1, (3_000, 1))
    obs[1_500:] += 1_000
    shift, scale = logged(obs, normalize_obs=True).normalizer.scaling[:, 0]
    assert (shift, 1 / scale) == pytest.approx((500, 500), rel=0.05)


def test_plain_c51_values_cartpole_beyond_10():
    model = rl_training.C51(env_id="CartPole-v1", eval_interval=0)
    model.learn(8_000)
    assert model.q_values([0, 0, 0, 0]).min() > 15


def test_an_overload_in_place_of_a_reward_is_refused(small):
    with pytest.raises(InputError, match=r"reward is 9.9e\+37"):
        logged(np.zeros((3, 1)), [1, 9.9e37, 1])
    model = small("c51", env=lambda: Drift(fault="huge_reward", fault_at=65), eval_interval=0)
    with pytest.raises(TrainingError, match="at step 65: a reward is beyond"):
        model.learn()
