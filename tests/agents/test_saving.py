import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import rl_training
from rl_training import C51Agent, DQNAgent, TD3Agent
from rl_training.errors import CheckpointError, TrainingWarning
from tests.helpers import parameters, stored_arrays

SMALL = {"hidden_sizes": [6], "batch_size": 5, "learning_starts": 9, "buffer_capacity": 40}
KINDS = [TD3Agent, DQNAgent, C51Agent]


def make(kind, **kwargs):
    return kind(3, 2, **SMALL | {"n_step": 3, "seed": 0, "device": "cpu"} | kwargs)


def drive(agent, first, last):
    """Rounds of made-up steps in two environments. Returns the actions."""
    actions = []
    for t in range(first, last):
        rng = np.random.default_rng(t)
        obs, (terminated, truncated) = rng.normal(size=(2, 3)), rng.random((2, 2)) < 0.1
        if t == 0:
            agent.start_batch(obs)
        actions.append(agent.step_batch(obs[:, 0] / 9, obs, terminated, truncated=truncated))
    return np.array(actions).tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["method", "function", "deepcopy"])
def test_training_goes_on_bit_for_bit(kind, backend, way):
    agent = make(kind, backend=backend)
    drive(agent, 0, 31)
    agent.save("folder/agent.ckpt")
    if way == "method":
        twin = make(kind, backend=backend, seed=99)
        twin.load("folder/agent.ckpt", sync_targets=False)
    else:
        twin = rl_training.load("folder/agent.ckpt") if way == "function" else copy.deepcopy(agent)
    assert type(twin) is kind
    assert drive(agent, 31, 60) == drive(twin, 31, 60)
    agent.save("a")
    twin.save("b")
    assert stored_arrays("a") == stored_arrays("b")
    assert [path.name for path in Path("folder").iterdir()] == ["agent.ckpt"]


def test_targets_go_on_getting_shorter_after_a_load():
    agent = make(DQNAgent, n_step=1, n_step_start=6, n_step_interval=20)
    drive(agent, 0, 25)
    agent.save("agent")
    twin = rl_training.load("agent")
    assert drive(agent, 25, 70) == drive(twin, 25, 70)
    agent.save("a")
    twin.save("b")
    assert stored_arrays("a") == stored_arrays("b")


def test_load_copies_the_networks_into_the_targets_by_default():
    agent, twin = make(TD3Agent), make(TD3Agent, seed=1)
    drive(agent, 0, 20)
    agent.save("agent")
    twin.load("agent")
    saved, loaded = parameters(agent), parameters(twin)
    for name in ("actor", "critics"):
        assert loaded[name] == loaded[f"{name}_target"] == saved[name] != saved[f"{name}_target"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_from_one_backend_goes_on_in_the_other(kind):
    fused, reference = make(kind, backend="fused"), make(kind, backend="torch")
    drive(fused, 0, 20)
    fused.save("agent")
    with pytest.warns(TrainingWarning, match="backend fused is now torch"):
        reference.load("agent", sync_targets=False)
    assert reference.update(5) == pytest.approx(fused.update(5), rel=1e-3)


def test_saved_settings_replace_the_agents_own_with_a_warning():
    make(DQNAgent, gamma=0.5).save("agent")
    agent = make(DQNAgent)
    with pytest.warns(TrainingWarning, match=r"gamma=0\.5"):
        agent.load("agent")
    assert agent.settings.gamma == 0.5


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: make(DQNAgent), "holds a dqn agent"),
        (lambda: make(TD3Agent, hidden_sizes=[7]), "hidden_sizes"),
        (lambda: make(TD3Agent, action_high=2), "actions"),
        (lambda: TD3Agent(4, 2, **SMALL), "observations"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(other, cause):
    other().save("other")
    agent = make(TD3Agent)
    before = parameters(agent)
    with pytest.raises(CheckpointError, match=cause):
        agent.load("other")
    assert parameters(agent) == before


@pytest.mark.parametrize("kind", KINDS)
def test_agents_affect_neither_each_other_nor_global_state(kind, backend):
    def global_state():
        numpy_state = np.random.get_state()[1].tobytes()
        torch_state = torch.get_rng_state().numpy().tobytes()
        return random.getstate(), numpy_state, torch_state, torch.get_num_threads()

    before, alone = global_state(), make(kind, backend=backend)
    drive(alone, 0, 25)
    first, second = make(kind, backend=backend), make(kind, backend=backend, seed=1, threads=3)
    for t in range(25):
        drive(first, t, t + 1)
        first.predict(np.zeros(3), deterministic=False)
        drive(second, t, t + 1)
    assert parameters(first) == parameters(alone) != parameters(second)
    assert global_state() == before
