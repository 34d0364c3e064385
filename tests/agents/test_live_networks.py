"""An edit of `agent.networks` reaches acting, learning and saving, or is refused."""

import numpy as np
import pytest
import torch
from torch import nn

import rl_training
from rl_training import DQNAgent
from rl_training.algorithms.trainable import Trainable
from rl_training.errors import InputError
from tests.helpers import parameters

OBS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)


def trained(backend):
    agent = DQNAgent(3, 2, hidden_sizes=[9, 7], batch_size=8, seed=0, backend=backend, device="cpu")
    agent.add_transitions(OBS, [0, 1] * 8, OBS[:, 0], OBS, [True] * 16, [False] * 16)
    agent.update(3)
    agent.q_values(OBS)
    return agent


def doubled(network):
    return {name: 2 * value for name, value in network.state_dict().items()}


EDITS = {
    "data": lambda net: [setattr(p, "data", 2 * p.data) for p in net.parameters()],
    "vector": lambda net: nn.utils.vector_to_parameters(
        2 * nn.utils.parameters_to_vector(net.parameters()), net.parameters()
    ),
    "assign": lambda net: net.load_state_dict(doubled(net), assign=True),
    "dtype": lambda net: net.double().float().load_state_dict(doubled(net)),
    "share": lambda net: net.share_memory().load_state_dict(doubled(net)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_the_same_as_one_in_place(backend, edit):
    agent, expected = trained(backend), trained(backend)
    network = agent.networks["q"]
    agent.update(), expected.update()
    EDITS[edit](network)
    expected.networks["q"].load_state_dict(doubled(expected.networks["q"]))
    assert np.array_equal(agent.q_values(OBS), expected.q_values(OBS))
    agent.update(3), expected.update(3)
    agent.save("agent")
    assert parameters(agent) == parameters(expected) == parameters(rl_training.load("agent"))


def test_a_frozen_parameter_stays_as_it_is_even_after_a_load(backend):
    agent = trained(backend)
    first, *_, last = agent.networks["q"].parameters()
    agent.update()
    before = first.requires_grad_(False).clone(), last.clone()
    agent.update(2)
    agent.save("agent")
    loaded = rl_training.load("agent")
    agent.update(2), loaded.update(2)
    assert torch.equal(first, before[0])
    assert not torch.equal(last, before[1])
    assert parameters(loaded) == parameters(agent)
    first.requires_grad_(True)
    agent.update()
    assert not torch.equal(first, before[0])


def test_an_edit_that_cannot_take_effect_is_refused_until_it_is_undone():
    agent = trained("fused")
    values, network = agent.q_values(OBS), agent.networks["q"].double()
    for call in (agent.update, lambda: agent.predict(OBS), lambda: agent.save("agent")):
        with pytest.raises(InputError, match=r"weight .* float32"):
            call()
    network.float()
    assert np.array_equal(agent.q_values(OBS), values)


@pytest.mark.parametrize("move", [Trainable.copy_to_target, lambda part: part.move_target(0.1)])
def test_a_target_follows_the_statistics_of_batch_norm(move):
    part = Trainable(nn.BatchNorm1d(3, momentum=1.0), torch.device("cpu"), 1e-3, None)
    part.online(torch.from_numpy(OBS))
    move(part)
    np.testing.assert_allclose(part.target.running_mean, OBS.mean(0), atol=1e-6)
