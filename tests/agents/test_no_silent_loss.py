"""Input and settings take effect, or something is said."""

import numpy as np
import pytest
import torch

import rl_training
from rl_training import DQNAgent, TD3Agent
from rl_training.backends import choice
from rl_training.errors import ConfigError, InputError
from tests.helpers import parameters

OBS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def make(**settings):
    return DQNAgent(3, 2, hidden_sizes=[4], seed=0, backend="torch", device="cpu", **settings)


def log(agent, obs=OBS):
    rows = len(obs)
    agent.add_transitions(obs, [0] * rows, [1] * rows, obs, [True] * rows, [False] * rows)


def test_logged_steps_that_do_not_fit_are_refused():
    agent = make(buffer_capacity=50)
    log(agent)
    with pytest.raises(InputError, match="buffer_capacity=80"):
        log(agent)
    assert agent.replay.added == 40
    agent.update()
    log(agent)


@pytest.mark.parametrize("scale", [1e-12, 1e-7, 1.0, 1e9])
def test_normalizing_makes_the_units_of_features_irrelevant(scale):
    agents = make(normalize_obs=True), make(normalize_obs=True)
    log(agents[0]), log(agents[1], OBS * scale)
    np.testing.assert_allclose(agents[0].q_values(OBS), agents[1].q_values(OBS * scale), atol=1e-5)


@pytest.mark.parametrize("train_frequency", [None, 1])
def test_schedules_move_under_update(train_frequency):
    schedule = {"lr_schedule": "linear", "schedule_steps": 20, "lr_final_fraction": 0}
    agent = make(learning_rate=1.0e-3, train_frequency=train_frequency, **schedule)
    log(agent)
    agent.update(6)
    agent.save("agent")
    agent = rl_training.load("agent")
    agent.update(5)
    assert agent.executor.learner.q.learning_rate[0] == pytest.approx(0.5e-3)


def test_an_update_for_each_step_does_not_double_the_pace_of_schedules():
    agent = make(train_frequency=None, lr_schedule="linear", schedule_steps=20, lr_final_fraction=0)
    agent.start(OBS[0])
    for obs in OBS[:10]:
        agent.step(0.0, obs)
        agent.update()
    assert agent.executor.learner.q.learning_rate[0] == pytest.approx(0.5e-3)


def test_embeddings_do_not_learn_from_what_follows_the_end():
    def trained(finish):
        sizes = {"hidden_sizes": [4], "embedding_size": 4, "batch_size": 4, "learning_starts": 2}
        agent = TD3Agent(3, 1, seed=0, backend="torch", device="cpu", **sizes)
        for first, second in zip(OBS[:4], OBS[4:], strict=False):
            agent.start(first, deterministic=True)
            agent.step(0.0, second, deterministic=True)
            finish(agent)
        return parameters(agent)

    assert trained(lambda a: a.end(1.0)) == trained(lambda a: a.step(1.0, OBS[9], True, True))


@pytest.mark.parametrize("name", ["learning_rate", "gamma", "epsilon"])
def test_a_setting_cannot_be_assigned(name):
    with pytest.raises(ConfigError, match=f"agent.{name} would have no effect"):
        setattr(make(), name, 0.5)


def test_auto_takes_a_gpu_for_large_networks_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    agent = DQNAgent(3, 2)
    placement, learner = agent.executor.placement, agent.executor.learner
    assert (placement.device, placement.backend) == ("cpu", "fused")
    assert "leaves the GPU unused" in placement.reason
    monkeypatch.setattr(learner, "multiply_adds", lambda: 4_000_000)
    chosen = choice.on_chosen_device(
        agent.options, lambda device: {"cpu": learner}.get(device, device)
    )
    assert chosen == "cuda"
