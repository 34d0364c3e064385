"""Random networks of the covered operations, at awkward sizes, against autograd."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.compiler.compiling import check

BATCHES = [1, 2, 7, 16, 17, 33, 50]
WIDTHS = [1, 2, 3, 5, 12, 16, 17, 31, 48, 65]
ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.LeakyReLU, nn.Sigmoid]


def on_images(rng, x):
    channels, side = x.shape[1], min(x.shape[2:])
    size, stride = rng.randint(1, min(side, 4)), rng.randint(1, 3)
    padding = rng.randint(0, size // 2)
    residual = nn.Conv2d(channels, channels, 3, padding=1)
    return rng.choice(
        [
            (nn.Conv2d(channels, rng.choice([1, 3, 8]), size, stride, padding),),
            (residual, lambda x, earlier: x + residual(x.relu())),
            (nn.MaxPool2d(size, stride, padding),),
            (nn.AvgPool2d(size, stride, padding),),
            (rng.choice(ACTIVATIONS)(),),
        ]
    )


def on_features(rng, x):
    """A module, or a module or None with a function of the last value and an earlier one."""
    (rows, width), other = x.shape, rng.choice(WIDTHS)
    count, axis = rng.randint(1, width), rng.randint(0, 1)
    linear, table = nn.Linear(width, other), nn.Embedding(width, other)
    cell = rng.choice([nn.LSTM, nn.GRU])(width, rng.choice(WIDTHS[:5]))
    ensemble = nn.ParameterList([torch.randn(2, width, other) / width**0.5])
    uneven = torch.arange(width) * 1e-3  # so that no two are equal, whose order would be arbitrary

    def order(x):
        return torch.rand(x.shape).argsort(1)

    functions = [
        lambda x, earlier: torch.cat([x, earlier], 1),
        lambda x, earlier: x * earlier.mean(1, True) + earlier[:, -1:],
        lambda x, earlier: x.softmax(axis) + x.log_softmax(1),
        lambda x, earlier: (x + uneven).sort(1).values[:, ::2],
        lambda x, earlier: (x + uneven).topk(count).values,
        lambda x, earlier: x.gather(1, order(x)[:, :count]),
        lambda x, earlier: x.scatter_add(1, order(x) // 2, x.tanh()),
        lambda x, earlier: x[torch.randperm(rows)] - x.mean(0),
        lambda x, earlier: x / (x.abs().mean() + 1),
        lambda x, earlier: (x[:, :, None] - earlier[:, None, :5]).square().mean(2).log1p(),
        lambda x, earlier: x.reshape(width, rows).t(),
        lambda x, earlier: torch.distributions.Normal(x, x.sigmoid() + 0.1).rsample(),
        lambda x, earlier: functional.pad(x.cumsum(1) / width, (1, 2)),
    ]
    return rng.choice(
        [
            *[(linear,), (rng.choice(ACTIVATIONS)(),)] * 4,
            *[(nn.LayerNorm(width, 0.1),), (nn.RMSNorm(width, 0.1),), (nn.Dropout(0.25),)],
            (nn.BatchNorm1d(width, 0.1).train(rows > 1),),
            (table, lambda x, earlier: table(order(x)[:, 0]) * x[:, :1]),
            (cell, lambda x, earlier: cell(torch.stack([x, -x]))[0].sum(0)),
            (ensemble, lambda x, earlier: (x @ ensemble[0]).logsumexp(0)),
            *[(None, function) for function in functions],
        ]
    )


def random_graph(seed):
    rng, steps, values = random.Random(seed), [], []
    torch.manual_seed(seed)
    image = [rng.randint(1, 4), rng.randint(3, 11), rng.randint(3, 11)]
    shape = image if seed % 3 == 0 else [rng.choice(WIDTHS)]
    start = torch.randn(rng.choice(BATCHES), *shape, requires_grad=True)

    def apply(step, values):
        module, function, earlier = step
        return module(values[-1]) if function is None else function(values[-1], values[earlier])

    values.append(start)
    for depth in range(7):
        if values[-1].ndim == 2:
            module, *function = on_features(rng, values[-1])
        else:
            module, *function = on_images(rng, values[-1]) if depth < 3 else (nn.Flatten(),)
        flat = [at for at, value in enumerate(values) if value.ndim == 2] or [0]
        steps.append((module, function[0] if function else None, rng.choice(flat)))
        values.append(apply(steps[-1], values))

    def network(x):
        values = [x]
        for step in steps:
            values.append(apply(step, values))
        return values[-1], values[-3].mean()

    return network, start, [module for module, *_ in steps if module is not None]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_match_autograd(seed, threads):
    network, x, modules = random_graph(seed)
    check(network, x, modules=modules, threads=threads, batched=seed % 8 != 7, tolerance=1e-4)
