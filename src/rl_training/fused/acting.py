"""A network's outputs for a few observations, one observation at a time."""

import math
from collections.abc import Callable

import numpy as np

from rl_training.fused.buffers import aligned
from rl_training.fused.jit import Entry
from rl_training.fused.mlp import Weights, layer_table
from rl_training.fused.simd import LANES, load, splat, store, total

# What is made of the last layer.
VALUES = 0  # nothing
SQUASHED = 1  # its tanh
EXPECTED = 2  # for each action, the mean of `support` under the softmax of its atoms


@Entry
def act(
    layers: np.ndarray,
    params: np.ndarray,
    head: int,
    support: np.ndarray,
    room: np.ndarray,
    obs: np.ndarray,
    out: np.ndarray,
) -> None:
    for sample in range(len(obs)):
        x, y = room[0], room[1]
        for feature in range(obs.shape[1]):
            x[feature] = obs[sample, feature]
        for depth in range(len(layers)):
            layer = layers[depth]
            store(x, layer.n_in, 0.0)  # cancels what is read past the end of a weight's row
            for unit in range(layer.n_out):
                sums = splat(0.0)
                for at in range(0, layer.n_in, LANES):
                    sums += load(params, layer.weight + unit * layer.n_in + at) * load(x, at)
                value = total(sums) + params[layer.bias + unit]
                y[unit] = 0.0 if value < 0 and depth < len(layers) - 1 else value
            x, y = y, x

        for action in range(out.shape[1]):
            if head == EXPECTED:
                logits = x[action * len(support) : (action + 1) * len(support)]
                peak = logits[0]
                for logit in logits:
                    peak = max(peak, logit)
                mass = moment = 0.0
                for atom in range(len(support)):
                    weight = math.exp(logits[atom] - peak)
                    mass += weight
                    moment += weight * support[atom]
                out[sample, action] = moment / mass
            else:
                out[sample, action] = math.tanh(x[action]) if head == SQUASHED else x[action]


def make_actor(
    weights: Weights, head: int, support: np.ndarray | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from contiguous float32 observations (N, features) to outputs (N, actions)."""
    support = np.zeros(1, np.float32) if support is None else support
    actions = weights.sizes[-1] // len(support)
    room = aligned(2, max(weights.sizes) + LANES)
    fixed = (layer_table(weights)[0], weights.params, head, support, room)
    compiled = act.compile_for(*fixed, room, room)

    def outputs(obs: np.ndarray) -> np.ndarray:
        out = np.empty((len(obs), actions), np.float32)
        compiled(*fixed, obs, out)
        return out

    return outputs
