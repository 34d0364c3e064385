"""With `weight_averaging`, greedy results come from a moving average, and learning is the same."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import rl_training
from rl_training import C51Agent, DQNAgent, TD3Agent, TD7Agent
from rl_training.errors import ConfigError

OBS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
SIZES = {"hidden_sizes": [9, 7], "batch_size": 8, "seed": 0, "device": "cpu"}


def filled(kind, backend="auto", **settings):
    continuous = kind is TD3Agent
    agent = kind(3, 1 if continuous else 2, backend=backend, **SIZES | settings)
    actions = np.tanh(OBS[:, :1]) if continuous else [0, 1] * 8
    agent.add_transitions(OBS, actions, OBS[:, 0], OBS, [True] * 16, [False] * 16)
    return agent


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize(
    ("kind", "network", "result", "every"),
    [
        (DQNAgent, "q", lambda agent: agent.q_values(OBS), 1),
        (C51Agent, "q", lambda agent: agent.return_distribution(OBS)[1], 1),
        (TD3Agent, "actor", lambda agent: agent.predict(OBS), 2),
    ],
    ids=["values", "distributions", "actions"],
)
def test_results_are_those_of_the_weighted_mean(kind, network, result, every, backend):
    agent, plain, history = filled(kind, backend, weight_averaging=4), filled(kind, backend), []
    for _ in range(6):
        result(agent)
        agent.update(every), plain.update(every)
        history.append(parameters_to_vector(plain.networks[network].parameters()).detach())
    torch.testing.assert_close(
        parameters_to_vector(agent.networks[network].parameters()), history[-1], rtol=0, atol=0
    )
    assert np.abs(result(agent) - result(plain)).max() > 1e-5
    weights = 0.75 ** torch.arange(5.0, -1, -1)
    mean = weights @ torch.stack(history) / weights.sum()
    vector_to_parameters(mean, plain.networks[network].parameters())
    np.testing.assert_allclose(result(agent), result(plain), atol=1e-6)


def test_exploring_uses_the_latest_weights():
    settings = {"epsilon_start": 0, "epsilon_end": 0, "learning_rate": 0.05}
    agent, plain = filled(DQNAgent, weight_averaging=50, **settings), filled(DQNAgent, **settings)
    agent.update(30), plain.update(30)
    obs = np.random.default_rng(1).normal(size=(300, 3)).astype(np.float32)
    greedy = agent.start_batch(obs, deterministic=True)
    assert (greedy == agent.predict(obs)).all()
    assert (greedy != plain.predict(obs)).any()
    assert (agent.start_batch(obs) == plain.predict(obs)).all()


def test_an_edit_before_the_first_update_is_seen():
    agent = filled(DQNAgent, weight_averaging=50)
    agent.q_values(OBS)
    for parameter in agent.networks["q"].parameters():
        parameter.data.zero_()
    assert not agent.q_values(OBS).any()


def test_the_average_is_saved_and_copied(tmp_path):
    agent = filled(DQNAgent, weight_averaging=20)
    agent.update(10)
    agent.save(tmp_path / "agent")
    twins = [rl_training.load(tmp_path / "agent"), copy.deepcopy(agent)]
    for _ in range(2):
        for twin in twins:
            np.testing.assert_array_equal(twin.q_values(OBS), agent.q_values(OBS))
        for one in (agent, *twins):
            one.update(3)


def test_td7_refuses_it_beside_its_own_checkpoints():
    with pytest.raises(ConfigError, match=r"weight_averaging.*policy_checkpoints is true"):
        TD7Agent(3, 1, weight_averaging=10)
