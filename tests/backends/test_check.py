"""A user's programs are held to torch. Faults are planted in the compiler to see them caught."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import rl_training
from rl_training.algorithms import DQNLearner, DQNSettings, dqn_loss
from rl_training.compiler import function, plan
from rl_training.compiler.rules import RULES
from rl_training.compiler.trace import picks
from rl_training.errors import ConfigError, TrainingWarning
from rl_training.experiment.registry import AlgorithmSpec, get_algorithm_spec, register_algorithm
from tests.backends.updating import refusal_of
from tests.helpers import parameters, stored_arrays

DIFFERS = r"test_check.py:\d+ gives other results compiled than on torch"


@pytest.fixture
def plant(monkeypatch):
    """Replaces a rule's result with `fault(result, *arguments)`."""
    monkeypatch.setattr(plan, "_plans", {})

    def replace(name, fault):
        rule = RULES[name]
        monkeypatch.setitem(RULES, name, lambda cx, *args: fault(rule(cx, *args), *args))

    return replace


def wavy_loss(q, *rest):
    return dqn_loss(q, *rest) + q.cosh()


class Wavy(DQNLearner):
    def outputs(self, obs, noise, memory):
        return super().outputs(obs, noise, memory)[0].cosh(), None


class Noisy(DQNLearner):
    def build(self, obs, action_size):
        super().build(obs, action_size)
        self.mean, self.dropout = self.variable("mean", torch.zeros(1)), nn.Dropout(0.2)

    def learn(self, batch):
        self.mean.lerp_(batch.rewards.mean(), 0.1)
        rewards = self.dropout(batch.rewards - self.mean) + torch.randn(len(batch.rewards))
        self.dropout.train(not self.dropout.training)
        return super().learn(batch._replace(rewards=rewards))


@pytest.fixture(autouse=True)
def algorithms(own_folder_and_registry):
    register_algorithm(get_algorithm_spec("dqn").derive("wavy_loss", loss_fn=wavy_loss))
    register_algorithm(AlgorithmSpec("wavy", DQNSettings, Wavy))
    register_algorithm(AlgorithmSpec("noisy", DQNSettings, Noisy))


def test_a_wrong_gradient_sends_the_run_to_torch_with_no_update_lost(small, plant):
    plant("sinh", lambda y, x: y * 1.1)
    model, reference = small("wavy_loss"), small("wavy_loss", backend="torch")
    with pytest.warns(TrainingWarning, match="other results compiled than on torch") as caught:
        model.learn()
    reference.learn()
    assert (len(caught), model.agent.backend) == (1, "torch")
    assert parameters(model) == parameters(reference)


def test_with_backend_fused_that_is_an_error_and_nothing_is_learned(small, plant):
    plant("sinh", lambda y, x: y * 1.1)
    agent = small("wavy_loss", backend="fused").agent
    obs = np.ones((4, *agent.replay._obs.shape[1:]))
    agent.add_transitions(obs, [0] * 4, [1.0] * 4, obs, [True] * 4, [False] * 4)
    before = parameters(agent)
    with pytest.raises(ConfigError, match="other results"):
        agent.update(1)
    assert (parameters(agent), agent.updates) == (before, 0)


def test_wrong_acting_moves_to_torch_and_stays_there_when_resumed(small, plant):
    plant("cosh", lambda y, x: y + 0.01)
    with pytest.warns(TrainingWarning, match="Actions are chosen.*other results"):
        whole = small("wavy").learn()
    with pytest.warns(TrainingWarning, match="Actions are chosen"):
        part = small("wavy", total_timesteps=80).learn()
    resumed = rl_training.load(part.run_dir)
    ending = resumed.learn(total_timesteps=120)
    assert resumed.agent.backend == "fused"
    assert stored_arrays(ending.checkpoint_path) == stored_arrays(whole.checkpoint_path)


def adds_cosh(self):
    self.kept.add_(self.x[:4].cosh())


@pytest.mark.parametrize(
    "fault", [lambda y, x: y * 1.002, lambda y, x: (x > 0).where(y, float("nan"))]
)
def test_a_wrong_value_is_found_with_its_line(plant, fault):
    plant("cosh", fault)
    assert re.search(DIFFERS, refusal_of(adds_cosh))


def test_a_fault_in_a_branch_is_found_when_it_is_first_taken(plant):
    plant("cosh", lambda y, x: y + 1)
    assert re.search(DIFFERS, refusal_of(lambda self: self.updates > 7 and adds_cosh(self)))


def test_a_fault_in_the_recording_itself_is_found(monkeypatch):
    monkeypatch.setattr(picks.Picks, "after_write", lambda *arguments: None)
    assert re.search(DIFFERS, refusal_of(lambda self: self.kept[self.at].add_(1)))


def test_code_that_can_tell_that_it_is_recorded_is_found():
    refusal = refusal_of(lambda self: self.kept.add_(1 + (type(self.updates) is int)))
    assert re.search(DIFFERS, refusal)


def test_the_check_changes_nothing_in_a_run(small, monkeypatch):
    checked = small("noisy", {"prioritized": True}, backend="fused").learn()
    calls = []

    def unchecked(program, recording, *rest):
        calls.append(recording.roll_back())
        program()

    monkeypatch.setattr(function, "run_checked", unchecked)
    plain = small("noisy", {"prioritized": True}, backend="fused").learn()
    assert len(calls) >= 6
    assert stored_arrays(checked.checkpoint_path) == stored_arrays(plain.checkpoint_path)


def test_a_built_in_learner_is_not_checked(small, monkeypatch):
    calls = []
    monkeypatch.setattr(function, "run_checked", lambda *arguments: calls.append(1))
    assert small("td3", backend="fused").learn().metrics["updates"]
    assert not calls


def adam_on_rounding_errors(self):
    """A bias before batch norm has a gradient of 0, so Adam's step is the sign of an error."""
    network, moments, step = self.built
    parameters = list(network.parameters())
    grads = torch.autograd.grad(100 * network(self.x).cos().sum(), parameters)
    with torch.no_grad():
        for parameter, grad, moment in zip(parameters, grads, moments, strict=True):
            parameter.sub_(1e-3 * grad / (moment.lerp_(grad * grad, step).sqrt() + 1e-8))
    self.kept.add_(1)


def normalised():
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    return network, [torch.zeros_like(p) for p in network.parameters()], 0.5


def near_ties(self):
    """The same sums in two orders, so that only rounding says which is larger."""
    sums = torch.stack([(self.x * 0.1).sum(1), self.x.flip(1).sum(1) * 0.1])
    self.built.copy_(sums.argmax(0))
    self.kept.add_(1)


def equal_elements(self):
    self.built.copy_(self.x.flatten().repeat(9).sign().topk(6).indices)
    self.kept.add_(1)


def cancelling(self):
    self.built.copy_((self.x - self.x.mean(0)).sum(0)[:1] / (self.x * 0 + 0.3).std().add(1e-8))
    self.kept.add_(1)


def winograd(self):
    images = self.x.repeat(16, 96).view(16, 16, 12, 12).sin().cumsum(1)
    layers, grads = self.built
    found = torch.autograd.grad(layers(images).square().mean(), layers[0].weight)[0]
    grads.copy_(found.sign())
    self.kept.add_(1)


def convolutions():
    layers = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3))
    return layers, torch.zeros(32, 16, 3, 3)


@pytest.mark.parametrize(
    ("update", "build"),
    [
        (adam_on_rounding_errors, normalised),
        (near_ties, lambda: torch.zeros(6)),
        (equal_elements, lambda: torch.zeros(6)),
        (cancelling, lambda: torch.zeros(1)),
        (winograd, convolutions),
    ],
)
def test_rounding_raises_no_alarm(update, build, monkeypatch):
    monkeypatch.setattr(function, "_CHECK_GROWTH", 2)
    assert refusal_of(update, build, count=16) is None
