"""A network's outputs for a few observations, one observation at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.continuous import LOG_STD_RANGE
from rl_training.fused.buffers import aligned
from rl_training.fused.layer_norm import EPSILON
from rl_training.fused.mlp import NO_NORM, Weights, layer_table
from rl_training.fused.simd import LANES, exp, load, splat, store, total, where

# What is made of the last layer.
MEAN = 0  # for each action, the mean of its outputs: one value, or quantiles
EXPECTED = 1  # for each action, the mean of `support` under the softmax of its atoms
SQUASHED = 2  # its tanh
SAMPLED = 3  # the tanh of a draw: its first half has the means, its second the log deviations


class Actor(NamedTuple):
    layers: np.ndarray
    params: np.ndarray
    noisy_layers: int
    dueling: bool
    head: int
    atoms: int  # outputs for each action
    support: np.ndarray  # if the head is EXPECTED
    room: np.ndarray  # (3, the widest layer and a vector)


@kernel
def _dot(params: np.ndarray, start: int, x: np.ndarray, length: int) -> float:
    """`x` must end in a vector of zeros, which cancels what is read past the row."""
    sums = splat(0.0)
    for at in range(0, length, LANES):
        sums += load(params, start + at) * load(x, at)
    return total(sums)


@kernel
def _normalize(y: np.ndarray, gains_and_shifts: np.ndarray) -> None:
    mean = squares = 0.0
    for value in y:
        mean += value
        squares += float(value) * value
    mean /= len(y)
    scale = 1 / math.sqrt(abs(squares / len(y) - mean * mean) + EPSILON)
    for unit in range(len(y)):
        y[unit] = (y[unit] - mean) * scale * gains_and_shifts[unit] + gains_and_shifts[
            len(y) + unit
        ]


@kernel
def _forward(actor: Actor, noise: np.ndarray) -> None:
    """From `room[0]` to `room[depth % 2]`. `noise` is empty, or as for `networks.mlp.Mlp`."""
    layers, params, noised = actor.layers, actor.params, actor.room[2]
    first_noisy = len(layers) - actor.noisy_layers if len(noise) else len(layers)
    for depth in range(len(layers)):
        layer, x, y = layers[depth], actor.room[depth % 2], actor.room[1 - depth % 2]
        n_in, n_out = layer.n_in, layer.n_out
        store(x, n_in, 0.0)
        for unit in range(n_out):
            y[unit] = _dot(params, layer.weight + unit * n_in, x, n_in) + params[layer.bias + unit]
        if depth >= first_noisy:
            scales = params[layers[-1].bias + layers[-1].n_out - layers[first_noisy].weight :]
            for feature in range(n_in):
                noised[feature] = x[feature] * noise[feature]
            store(noised, n_in, 0.0)
            for unit in range(n_out):
                scale = _dot(scales, layer.weight + unit * n_in, noised, n_in)
                y[unit] += (scale + scales[layer.bias + unit]) * noise[n_in + unit]
            noise = noise[n_in + n_out :]
        if layer.norm != NO_NORM:
            _normalize(y[:n_out], params[layer.norm :])
        if depth < len(layers) - 1:
            for at in range(0, n_out, LANES):
                store(y, at, where(load(y, at) < 0, 0.0, load(y, at)))


@kernel
def _expected(logits: np.ndarray, support: np.ndarray, weights: np.ndarray) -> float:
    top = logits[0]
    for atom in range(len(support)):
        top = max(top, logits[atom])
    for at in range(0, len(support), LANES):
        store(weights, at, exp(load(logits, at) - top))
    mass = moment = 0.0
    for atom in range(len(support)):
        mass += weights[atom]
        moment += weights[atom] * support[atom]
    return moment / mass


@kernel
def _mean(values: np.ndarray) -> float:
    mean = 0.0
    for value in values:
        mean += value / len(values)
    return mean


@Entry
def act(actor: Actor, obs: np.ndarray, noise: np.ndarray, out: np.ndarray) -> None:
    x, actions, atoms = actor.room[len(actor.layers) % 2], out.shape[1], actor.atoms
    for sample in range(len(obs)):
        for feature in range(obs.shape[1]):
            actor.room[0, feature] = obs[sample, feature]
        _forward(actor, noise[sample if noise.shape[1] else 0])
        for atom in range(atoms if actor.dueling else 0):
            shift = x[actions * atoms + atom]
            for action in range(actions):
                shift -= x[action * atoms + atom] / actions
            for action in range(actions):
                x[action * atoms + atom] += shift
        for action in range(actions):
            if actor.head == EXPECTED:
                out[sample, action] = _expected(x[action * atoms :], actor.support, actor.room[2])
            elif actor.head == MEAN:
                out[sample, action] = _mean(x[action * atoms :][:atoms])
            elif actor.head == SAMPLED and noise.shape[1]:
                std = math.exp(min(max(x[actions + action], LOG_STD_RANGE[0]), LOG_STD_RANGE[1]))
                out[sample, action] = math.tanh(x[action] + std * noise[sample, action])
            else:
                out[sample, action] = math.tanh(x[action])


def make_actor(
    weights: Weights,
    head: int,
    atoms: int = 1,
    support: np.ndarray | None = None,
    dueling: bool = False,
) -> Callable[[np.ndarray, np.ndarray | None, Any], tuple[np.ndarray, None]]:
    """A function from contiguous float32 observations (N, features), and the learner's acting noise
    (N, numbers) or None, to outputs (N, actions). It has no memory to take or give.
    """
    support = np.zeros(1, np.float32) if support is None else support
    actions = weights.sizes[-1] // atoms - dueling
    room, quiet = aligned(3, max(weights.sizes) + LANES), np.zeros((1, 0), np.float32)
    layers = layer_table(weights)[0]
    actor = Actor(layers, weights.params, weights.noisy_layers, dueling, head, atoms, support, room)
    compiled = act.compile_for(actor, room, room, room)

    def outputs(obs: np.ndarray, noise: np.ndarray | None, memory: Any) -> tuple[np.ndarray, None]:
        out = np.empty((len(obs), actions), np.float32)
        compiled(actor, obs, quiet if noise is None else noise, out)
        return out, None

    return outputs
