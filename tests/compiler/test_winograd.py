"""Convolutions with fewer products, against torch: values and gradients."""

import pytest
import torch
from torch import nn

from rl_training.compiler.rules import convolutions, winograd
from tests.compiler.compiling import check

# A layer, its image, and the tile along each axis.
CASES = {
    "both axes, with parts of tiles": (lambda: nn.Conv2d(3, 4, 3, padding=1), (3, 7, 10), (4, 3)),
    "strides and an unread edge": (lambda: nn.Conv2d(2, 3, (8, 4), (4, 2)), (2, 27, 9), (5, 2)),
    "groups": (lambda: nn.Conv2d(4, 6, 3, dilation=(2, 1), groups=2), (4, 7, 6), (1, 2)),
    "a stride past the kernel": (lambda: nn.Conv2d(2, 3, (2, 1), (1, 3), 2), (2, 5, 7), (4, 1)),
    "five taps in time": (lambda: nn.Conv1d(3, 2, 5, padding=2), (3, 9), (2,)),
    "three axes": (lambda: nn.Conv3d(2, 2, 2), (2, 3, 4, 5), (2, 1, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 4, 2, 1, 1), (3, 4, 5), (3, 2)),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_tiles_give_the_convolution(name, monkeypatch):
    make, shape, tiles = CASES[name]
    made = []

    def forced(problem, direct, target):
        made.append(winograd.Winograd(problem, tiles, direct))
        return made[-1]

    monkeypatch.setattr(convolutions, "cheapest", forced)
    layer = make()
    check(layer, torch.randn(11, *shape, requires_grad=True), modules=[layer], threads=2)
    assert len(made) == 2


@pytest.mark.parametrize(
    ("layer", "shape", "rewritten"),
    [
        (lambda: nn.Conv2d(64, 64, 3), (16, 64, 10, 10), True),
        (lambda: nn.Conv2d(64, 64, 3), (1, 64, 10, 10), False),
        (lambda: nn.Conv2d(64, 64, 3, 2), (16, 64, 10, 10), False),
        (lambda: nn.Conv2d(2, 16, 3), (32, 2, 20, 20), False),
    ],
    ids=["many channels", "one sample", "an uneven stride", "few channels"],
)
def test_it_is_chosen_only_where_it_applies_and_saves_work(layer, shape, rewritten, monkeypatch):
    chosen = []

    def noted(problem, direct, target):
        chosen.append(winograd.cheapest(problem, direct, target))
        return chosen[-1]

    monkeypatch.setattr(convolutions, "cheapest", noted)
    layer = layer()
    check(layer, torch.randn(shape), modules=[layer])
    assert [isinstance(one, winograd.Winograd) for one in chosen] == [rewritten] * 2
