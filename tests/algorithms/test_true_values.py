"""Whole runs on tasks whose answers are known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_training import ManagedAlgorithm
from tests.helpers import ALGORITHMS, has_setting, is_continuous
from tests.tasks import Bandit, Fork, Ring

DISCRETE = [algo for algo in ALGORITHMS if not is_continuous(algo)]
CONTINUOUS = [algo for algo in ALGORITHMS if is_continuous(algo)]


def critic_values(model, states):
    """(states, critics), for the policy's own actions."""
    learner, obs = model.agent.executor.learner, torch.tensor(states, dtype=torch.float32)
    inputs = learner.critic_inputs(obs, learner.outputs(obs, None, None)[0])
    return learner.critics.online(*inputs).detach().numpy().T


def learned(algo, backend, env, steps, num_envs=1, **kwargs):
    settings = {"hidden_sizes": [32], "learning_rate": 4e-3, "learning_starts": 200, "gamma": 0.7}
    if is_continuous(algo):
        settings |= {"tau": 0.1, "batch_size": 64}
    else:
        settings |= {"target_update_interval": 25, "epsilon_start": 1, "epsilon_end": 1}
    if has_setting(algo, "initial_temperature"):  # so low that entropy adds nothing to values
        settings |= {"initial_temperature": 1e-4}
    if has_setting(algo, "n_quantiles"):
        settings |= {"n_quantiles": 5}
    if kwargs.get("critic", not is_continuous(algo)) and has_setting(algo, "v_min"):
        settings |= {"v_min": -1, "v_max": 5, "n_atom": 25, "learning_rate": 1e-2}
    model = ManagedAlgorithm(
        algo=algo,
        env=env,
        backend=backend,
        device="cpu",
        num_envs=num_envs,
        total_timesteps=steps,
        eval_interval=0,
        algo_kwargs=settings | kwargs,
    )
    model.learn()
    return model


@pytest.mark.parametrize(
    ("limit", "n_step", "num_envs"),
    [(None, 1, 1), (None, 3, 4), (2, 1, 1), (2, 3, 1), (5, 3, 3)],
    ids=["ending", "ending in a window", "time limit", "every window cut", "several environments"],
)
def test_values_are_the_true_ones(algo, backend, limit, n_step, num_envs):
    continuous, states = is_continuous(algo), np.eye(4, dtype=np.float32)
    model = learned(algo, backend, lambda: Ring(continuous, limit), 900, num_envs, n_step=n_step)
    values = critic_values(model, states) if continuous else model.q_values(states)
    expected = Ring(limit=limit).true_values(0.7)
    np.testing.assert_allclose(values - expected[:, None], 0, atol=0.06)


@pytest.mark.parametrize("algo", CONTINUOUS)
def test_categorical_critics_learn_the_true_values(algo, backend):
    switches = {"critic": "categorical", "n_step": 3, "prioritized": True, "layer_norm": True}
    model = learned(algo, backend, lambda: Ring(True, 5), 900, **switches)
    support, probabilities = model.return_distribution(np.eye(4))
    np.testing.assert_allclose(probabilities @ support, Ring(limit=5).true_values(0.7), atol=0.06)


@pytest.mark.parametrize("n_step", [1, 3])
def test_critics_with_embeddings_learn_the_true_values(backend, n_step):
    switches = {"embedding_size": 8, "critic_activation": "elu", "n_step": n_step}
    model = learned("td3", backend, lambda: Ring(True, 5), 900, **switches)
    expected = Ring(limit=5).true_values(0.7)
    np.testing.assert_allclose(critic_values(model, np.eye(4)) - expected[:, None], 0, atol=0.06)


def test_a_pairs_embedding_is_that_of_the_next_state(backend):
    model = learned("td3", backend, lambda: Ring(True, 5), 900, embedding_size=8)
    networks = model.agent.networks
    states = networks["state_embedding"](torch.eye(4))
    pairs = networks["pair_embedding"](states, torch.zeros(4, 1))
    assert torch.cdist(pairs, states).argmin(1).tolist() == [1, 2, 3, 0]


def test_sacs_values_count_the_entropy_of_later_actions(backend):
    fixed = {"initial_temperature": 0.5, "learn_temperature": False, "batch_size": 256}
    model = learned("sac", backend, lambda: Ring(True, 5), 900, **fixed)
    widest = 0.684  # the highest entropy of tanh(Gaussian), just below the uniform log(2)
    expected = Ring(limit=5).true_values(0.7) + 0.5 * widest * 0.7 / (1 - 0.7)
    np.testing.assert_allclose(critic_values(model, np.eye(4)) - expected[:, None], 0, atol=0.06)


def test_sacs_temperature_brings_its_entropy_to_the_target(backend):
    def env():
        return Bandit(spaces.Box(-1, 1, (1,)), lambda action, rng: -float(action[0] ** 2))

    model = learned("sac", backend, env, 1500, initial_temperature=0.1, target_entropy=-0.5)
    actions = model.predict(np.ones((4000, 1)), deterministic=False)
    assert 0.5 * np.log(2 * np.pi * np.e * actions.var()) == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize("algo", DISCRETE)
@pytest.mark.parametrize("double", [False, True])
def test_values_are_those_of_the_best_policy_not_the_exploring_one(algo, backend, double):
    model = learned(algo, backend, Fork, 700, n_step=1, double=double)
    np.testing.assert_allclose(model.q_values([0, 1]), [[1, 2.1], [0, 3]], atol=0.06)


def lottery():
    return Bandit(
        spaces.Discrete(2), lambda action, rng: 4.0 * (rng.random() < 0.3) if action else 1
    )


def test_c51_recovers_a_two_peaked_distribution(backend):
    model = learned("c51", backend, lottery, 4000, learning_starts=3400, batch_size=512)
    support, probabilities = model.return_distribution([1])
    expected = np.array([support == 1, 0.7 * (support == 0) + 0.3 * (support == 4)])
    np.testing.assert_allclose(probabilities, expected, atol=0.04)


def test_qr_dqn_recovers_the_quantiles_of_a_two_peaked_distribution(backend):
    exact = {"kappa": 0, "n_quantiles": 4, "batch_size": 512, "lr_schedule": "linear"}
    model = learned("qr_dqn", backend, lottery, 4000, learning_starts=2500, **exact)
    quantiles, probabilities = model.return_distribution([1])
    np.testing.assert_allclose(quantiles, [[1, 1, 1, 1], [0, 0, 0, 4]], atol=0.06)
    assert (probabilities == 0.25).all()


def test_dqn_learns_the_mean_of_a_random_reward(backend):
    model = learned("dqn", backend, lottery, 4000, learning_starts=3400, batch_size=512)
    np.testing.assert_allclose(model.q_values([1]), [1, 1.2], atol=0.15)


@pytest.mark.parametrize("algo", CONTINUOUS)
def test_an_actor_finds_an_optimum_inside_uneven_bounds(algo, backend):
    space = spaces.Box(np.float32([2, -300]), np.float32([10, -100]))
    best, half_range = np.array([7.5, -240]), np.array([4, 100])

    def env():
        return Bandit(space, lambda action, rng: -np.sum(((action - best) / half_range) ** 2))

    noise = {"noise_std": 0.3} if has_setting(algo, "noise_std") else {"initial_temperature": 0.1}
    model = learned(algo, backend, env, 1800, hidden_sizes=[64, 64], actor_lr=5e-4, **noise)
    np.testing.assert_allclose((model.predict([1]) - best) / half_range, 0, atol=0.08)
