"""Whole runs on tasks whose answers are known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward

from rl_training import ManagedAlgorithm
from tests.helpers import ALGORITHMS, has_setting, is_continuous
from tests.tasks import Bandit, Cue, Fork, Ring

DISCRETE = [algo for algo in ALGORITHMS if not is_continuous(algo)]
CONTINUOUS = [algo for algo in ALGORITHMS if is_continuous(algo)]
IMITATING = ["iql", "td3_bc"]


def critic_values(model, states):
    """(states, critics), for the policy's own actions."""
    learner, obs = model.agent.executor.learner, torch.tensor(states, dtype=torch.float32)
    actions = learner.outputs(obs, None, None)[0]
    if model.config.algo == "td7":
        q = learner.critics.online(obs, actions, *learner.embedder.target(obs, actions))
    else:
        q = learner.online_q(obs, actions)
    return learner.unscaled(q).detach().numpy().T


def learned(algo, backend, env, steps, num_envs=1, precision="auto", **kwargs):
    settings = {"hidden_sizes": [32], "learning_rate": 4e-3, "learning_starts": 200, "gamma": 0.7}
    if algo == "td7":
        settings |= {"target_update_interval": 25, "batch_size": 64, "embedding_size": 8}
        settings |= {"policy_checkpoints": False, "lr_schedule": "linear"}
    elif is_continuous(algo):
        settings |= {"tau": 0.1, "batch_size": 64, "normalize_obs": False}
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
        precision=precision,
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


@pytest.mark.parametrize("algo", ["ddpg", "sac", "td3"])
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


@pytest.mark.parametrize("algo", [algo for algo in CONTINUOUS if algo not in IMITATING])
def test_an_actor_finds_an_optimum_inside_uneven_bounds(algo, backend):
    space = spaces.Box(np.float32([2, -300]), np.float32([10, -100]))
    best, half_range = np.array([7.5, -240]), np.array([4, 100])

    def env():
        return Bandit(space, lambda action, rng: -np.sum(((action - best) / half_range) ** 2))

    noise = {"noise_std": 0.3} if has_setting(algo, "noise_std") else {"initial_temperature": 0.1}
    model = learned(algo, backend, env, 1800, hidden_sizes=[64, 64], actor_lr=5e-4, **noise)
    np.testing.assert_allclose((model.predict([1]) - best) / half_range, 0, atol=0.08)


@pytest.mark.parametrize("factor", [1e-4, 1e4])
@pytest.mark.parametrize("algo", ["dqn", "c51", "td3"])
def test_scaled_rewards_give_values_in_the_environments_units(algo, factor):
    def env():
        return TransformReward(Ring(is_continuous(algo), 5), lambda reward: factor * reward)

    keys = {"normalize_reward": True, "lr_schedule": "linear"}
    keys |= {"v_min": "auto", "v_max": "auto"} if algo == "c51" else {}
    model = learned(algo, "fused", env, 1200, **keys)
    values = critic_values(model, np.eye(4)) if algo == "td3" else model.q_values(np.eye(4))
    expected = Ring(limit=5).true_values(0.7)
    np.testing.assert_allclose(values / factor - expected[:, None], 0, atol=0.06)


@pytest.mark.parametrize(
    "switches",
    [{"residual": True, "hidden_sizes": [16, 32]}, {"loss": "huber"}, {"noise_repeat": 9}],
)
def test_switches_leave_the_values_true(switches):
    model = learned("dqn", "fused", Fork, 1200, lr_schedule="linear", **switches)
    np.testing.assert_allclose(model.q_values([0, 1]), [[1, 2.1], [0, 3]], atol=0.06)


@pytest.mark.parametrize("algo", ["dqn", "c51", "qr_dqn", "iqn"])
def test_munchausen_values_are_its_fixed_point(algo, backend):
    temperature, scale, q = 1.0, 0.3, np.zeros((2, 2))
    for _ in range(200):
        soft = temperature * np.log(np.exp(q / temperature).sum(1))
        bonus = scale * (q - soft[:, None]).clip(-1, 0)
        q = np.array([[1, 0.7 * soft[1]], [0, 3]]) + bonus
    keys = {"munchausen_temperature": temperature, "munchausen_scale": scale}
    model = learned(algo, backend, Fork, 1200, munchausen=True, lr_schedule="linear", **keys)
    np.testing.assert_allclose(model.q_values([0, 1]), q, atol=0.06)


def test_iqn_recovers_the_quantiles_of_a_uniform_reward(backend):
    def env():
        return Bandit(spaces.Discrete(2), lambda action, rng: 4 * rng.random() if action else 1)

    exact = {"kappa": 0, "n_quantiles": 4, "batch_size": 256, "lr_schedule": "linear"}
    model = learned("iqn", backend, env, 4000, learning_starts=2500, **exact)
    quantiles = model.return_distribution([1])[0]
    np.testing.assert_allclose(quantiles, [[1, 1, 1, 1], [0.5, 1.5, 2.5, 3.5]], atol=0.15)


def test_impala_learns_values_from_pixels():
    def env():
        def drawn(state):
            return np.kron(255 * state.reshape(2, 2, 1), np.ones((4, 4, 1))).astype(np.uint8)

        return TransformObservation(Ring(), drawn, spaces.Box(0, 255, (8, 8, 1), np.uint8))

    keys = {"encoder": "impala", "encoder_width": 0.5, "lr_schedule": "linear", "batch_size": 32}
    model = learned("dqn", "fused", env, 900, **keys)
    images = np.array([env().observation(state) for state in np.eye(4)])
    np.testing.assert_allclose(
        model.q_values(images) - Ring().true_values(0.7)[:, None], 0, atol=0.06
    )


def test_a_recurrent_actor_remembers_a_cue_and_a_plain_one_cannot():
    def env():
        return TransformAction(Cue(), lambda action: int(action[0] > 0), spaces.Box(-1, 1, (1,)))

    keys = {"sequence_length": 4, "burn_in": 0, "batch_size": 16, "initial_temperature": 0.05}
    recurrent = learned("sac", "fused", env, 1500, recurrent="gru", **keys)
    assert recurrent.evaluate(num_episodes=40)["eval_return_mean"] == 1
    assert learned("sac", "fused", env, 1500).evaluate(num_episodes=40)["eval_return_mean"] < 0.75
