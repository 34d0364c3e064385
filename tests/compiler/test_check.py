"""Programs are held to torch. Planted faults are caught, and rounding raises no alarm."""

import re

import pytest
import torch
from torch import nn

from rl_training.compiler import function
from rl_training.compiler.trace import picks
from tests.compiler.planting import plant as plant
from tests.compiler.stepping import refusal_of

DIFFERS = r"test_check.py:\d+ gives other results compiled than on torch"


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
