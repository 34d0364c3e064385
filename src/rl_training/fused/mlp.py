"""Forward and backward passes through a network whose parameters are one flat buffer."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.fused.buffers import LINE, aligned, stride_for
from rl_training.fused.elu import elu_backward, elu_forward
from rl_training.fused.layer_norm import norm_backward, norm_forward, norm_gradients
from rl_training.fused.matmul import matmul, matrix, transpose
from rl_training.fused.simd import LANES, load, padded, prefetch, splat, store, total
from rl_training.fused.tiles import BIAS, BIAS_RELU, GATED, PLAIN

# `weight`, `bias` and `norm` are offsets into the parameters. `input`, `output` and `normalized`
# are rows of `values`. With `elu`, that follows the layer in place of a ReLU.
_FIELDS = ("n_in", "n_out", "weight", "bias", "input", "output", "norm", "normalized", "elu")
LAYER = np.dtype([(name, np.intp) for name in _FIELDS])
NO_NORM = -1
_FITS_IN_CACHE = 40_000  # parameters


class Weights(NamedTuple):
    """A trained network as its owner keeps it: per layer a weight (out, in), then a bias.

    The buffers end in at least one vector of zeros, so a kernel may read past any row.
    """

    sizes: Sequence[int]  # input, hidden layers, output
    members: int  # networks of these sizes, one after another: 2 for twin critics
    noisy_layers: int  # the last ones. Their scales follow the parameters, laid out alike
    layer_norm: bool  # each hidden layer's gains and shifts then come before a network's layers
    params: np.ndarray
    target: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray
    learning_rate: np.ndarray  # (1,)
    max_grad_norm: float | None
    elu: bool = False
    # Convolutions may come first, and give the last of the input's features.
    image_shape: tuple[int, ...] = ()
    convolutions: tuple[tuple[int, int, int], ...] = ()  # filters, size and stride
    offset: int = 0  # the number of their parameters


class Mlp(NamedTuple):
    """Room for one pass at a time on each shard of a batch."""

    layers: np.ndarray  # (members, depth) of LAYER
    params: np.ndarray
    target: np.ndarray
    grads: np.ndarray  # (shards, parameters)
    values: np.ndarray  # (shards, features of all layers, samples), the input first
    deltas: np.ndarray  # the loss's gradient for each of `values`, before the activation
    flipped: np.ndarray  # (shards, samples, features): one layer's input, transposed
    ragged: np.ndarray  # (shards, out, in): a weight's gradient, padded to whole vectors
    output: int  # the output's first row in `values`


def _normed(weights: Weights) -> Sequence[int]:
    return weights.sizes[1:-1] if weights.layer_norm else ()


def layer_table(weights: Weights) -> np.ndarray:
    table = np.zeros((weights.members, len(weights.sizes) - 1), LAYER)
    offset = weights.offset
    for member in table:
        norms, row = [(NO_NORM, 0)] * len(member), sum(weights.sizes)
        for depth, size in enumerate(_normed(weights)):
            norms[depth] = offset, row
            offset, row = offset + 2 * size, row + size + 1
        row = 0
        for depth, (n_in, n_out) in enumerate(itertools.pairwise(weights.sizes)):
            bias = offset + n_out * n_in
            elu = weights.elu and depth < len(member) - 1
            member[depth] = (n_in, n_out, offset, bias, row, row + n_in, *norms[depth], elu)
            offset, row = bias + n_out, row + n_in
    return table


def make_mlp(weights: Weights, shards: int, samples: int) -> Mlp:
    features = sum(weights.sizes) + sum(size + 1 for size in _normed(weights)) + LANES
    widest_input = stride_for(max(weights.sizes[:-1]))
    return Mlp(
        layers=layer_table(weights),
        params=weights.params,
        target=weights.target,
        grads=aligned(shards, len(weights.params)),
        values=aligned(shards, features, stride_for(samples)),
        deltas=aligned(shards, features, stride_for(samples)),
        flipped=aligned(shards, stride_for(samples), widest_input),
        ragged=aligned(shards, max(weights.sizes[1:]), widest_input),
        output=sum(weights.sizes[:-1]),
    )


@kernel
def fetch_shared(mlp: Mlp, shard: int, with_gradients: bool) -> None:
    """Ask for all that other cores have touched. Met line by line, each would be a long wait."""
    if len(mlp.grads) > 1 and len(mlp.params) <= _FITS_IN_CACHE:
        for at in range(0, len(mlp.params), LINE):
            prefetch(mlp.params, at)
            prefetch(mlp.target, at)
        for at in range(0, len(mlp.params) if with_gradients else 0, LINE):
            mlp.grads[shard, at] = 0.0


@kernel
def copy_rows(out: np.ndarray, source: np.ndarray, rows: int, samples: int) -> None:
    for row in range(rows):
        for column in range(0, samples, LANES):
            store(out, (row, column), load(source, (row, column)))


@kernel
def forward(layers: np.ndarray, params: np.ndarray, values: np.ndarray, samples: int) -> None:
    """Fill `values` from its first rows, which hold the input."""
    width, steps = padded(samples), (values.shape[1], 1)
    for depth in range(len(layers)):
        layer = layers[depth]
        normed = layer.norm != NO_NORM
        matmul(
            matrix(values, layer.output * steps[0], (layer.n_out, width), steps),
            matrix(params, layer.weight, (layer.n_out, layer.n_in), (layer.n_in, 1)),
            matrix(values, layer.input * steps[0], (layer.n_in, width), steps),
            matrix(params, layer.bias, (layer.n_out, 1), (1, 1)),
            BIAS if normed or layer.elu or depth == len(layers) - 1 else BIAS_RELU,
        )
        if normed:
            norm_forward(layer, params, values, samples)
        if layer.elu:
            elu_forward(layer, values, samples)


@kernel
def backward(
    layers: np.ndarray,
    params: np.ndarray,
    values: np.ndarray,
    deltas: np.ndarray,
    samples: int,
    to_input: bool,
) -> None:
    """Fill `deltas` from its last rows, down to the first hidden layer or to the input."""
    width, steps = padded(samples), (values.shape[1], 1)
    for depth in range(len(layers) - 1, -1 if to_input else 0, -1):
        layer = layers[depth]
        matmul(
            matrix(deltas, layer.input * steps[0], (layer.n_in, width), steps),
            matrix(params, layer.weight, (layer.n_in, layer.n_out), (1, layer.n_in)),
            matrix(deltas, layer.output * steps[0], (layer.n_out, width), steps),
            matrix(values, layer.input * steps[0], (layer.n_in, width), steps),
            GATED if depth and not layers[depth - 1].elu else PLAIN,
        )
        if depth and layers[depth - 1].elu:
            elu_backward(layers[depth - 1], values, deltas, samples)
        if depth and layers[depth - 1].norm != NO_NORM:
            norm_backward(layers[depth - 1], params, values, deltas, samples)


@kernel
def parameter_gradients(mlp: Mlp, member: int, shard: int, samples: int) -> None:
    """After `backward`, write this shard's share of the gradient of one member's parameters."""
    values, deltas, grads = mlp.values[shard], mlp.deltas[shard], mlp.grads[shard]
    steps, flipped_steps = (values.shape[1], 1), (mlp.flipped.shape[2], 1)
    for layer in mlp.layers[member]:
        n_in, n_out = layer.n_in, layer.n_out
        flipped = matrix(mlp.flipped[shard], 0, (samples, n_in), flipped_steps)
        transpose(flipped, matrix(values, layer.input * steps[0], (n_in, samples), steps))

        whole_vectors = n_in % LANES == 0
        if whole_vectors:
            out = matrix(grads, layer.weight, (n_out, n_in), (n_in, 1))
        else:
            out = matrix(mlp.ragged[shard], 0, (n_out, padded(n_in)), flipped_steps)
        left = matrix(deltas, layer.output * steps[0], (n_out, samples), steps)
        matmul(out, left, flipped, out, PLAIN)

        for row in range(n_out):
            if not whole_vectors:
                for column in range(n_in):
                    grads[layer.weight + row * n_in + column] = out[row, column]
            sums = splat(0.0)
            for column in range(0, samples, LANES):
                sums += load(deltas, (layer.output + row, column))
            grads[layer.bias + row] = total(sums)
        if layer.norm != NO_NORM:
            norm_gradients(layer, grads, values, deltas, samples)
