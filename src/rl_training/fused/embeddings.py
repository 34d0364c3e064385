"""The fused twin of `algorithms/embeddings.py`. Given None, its kernels compile to nothing.

A critic's input is obs, the action, the state's embedding and then the pair's.
"""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.config.continuous import SMALLEST_EMBEDDING_SCALE
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, samples_in
from rl_training.fused.buffers import aligned
from rl_training.fused.mlp import (
    Mlp,
    Weights,
    backward,
    copy_rows,
    forward,
    make_mlp,
    parameter_gradients,
)
from rl_training.fused.simd import LANES, absolute, load, splat, store, where


class Embeddings(NamedTuple):
    state_embedding: Mlp
    pair_embedding: Mlp  # its input is the action, then the state's embedding
    state_adam: Adam
    pair_adam: Adam
    obs_size: int
    action_size: int
    size: int
    scales: np.ndarray  # (shards, samples): what each state's outputs were multiplied by
    following: np.ndarray  # (shards, size, samples): the next states' embeddings


def make_embeddings(state: Weights, pair: Weights, shards: int, samples: int) -> Embeddings:
    size = state.sizes[-1]
    return Embeddings(
        state_embedding=make_mlp(state, shards, samples),
        pair_embedding=make_mlp(pair, shards, samples),
        state_adam=make_adam(state, shards),
        pair_adam=make_adam(pair, shards),
        obs_size=state.sizes[0],
        action_size=pair.sizes[0] - size,
        size=size,
        scales=aligned(shards, samples),
        following=aligned(shards, size, samples),
    )


@kernel
def _embed_states(
    own: Embeddings, params: np.ndarray, obs: np.ndarray, shard: int, samples: int
) -> None:
    """Write the embeddings into the pair network's input."""
    state = own.state_embedding
    values, outputs = state.values[shard], state.values[shard, state.output :]
    embedded = own.pair_embedding.values[shard, own.action_size :]
    copy_rows(values, obs, own.obs_size, samples)
    forward(state.layers[0], params, values, samples)
    for column in range(0, samples, LANES):
        mean = splat(0.0)
        for row in range(own.size):
            mean += absolute(load(outputs, (row, column)))
        scale = 1 / (mean * (1 / own.size) + SMALLEST_EMBEDDING_SCALE)
        store(own.scales, (shard, column), scale)
        for row in range(own.size):
            store(embedded, (row, column), scale * load(outputs, (row, column)))


@kernel
def _embed_pairs(
    own: Embeddings, params: np.ndarray, actions: np.ndarray, shard: int, samples: int
) -> None:
    """After `_embed_states`."""
    pair = own.pair_embedding
    copy_rows(pair.values[shard], actions, own.action_size, samples)
    forward(pair.layers[0], params, pair.values[shard], samples)


@kernel
def embed(own: Embeddings | None, inputs: np.ndarray, shard: int, samples: int) -> None:
    """Complete the critics' `inputs`, which begin with observations and actions."""
    if own is not None:
        pair, first = own.pair_embedding, own.obs_size + own.action_size
        _embed_states(own, own.state_embedding.target, inputs, shard, samples)
        _embed_pairs(own, pair.target, inputs[own.obs_size :], shard, samples)
        copy_rows(inputs[first:], pair.values[shard, own.action_size :], own.size, samples)
        copy_rows(inputs[first + own.size :], pair.values[shard, pair.output :], own.size, samples)


@kernel
def add_action_slopes(own: Embeddings | None, slopes: np.ndarray, shard: int, samples: int) -> None:
    """To the `slopes` of a critic's inputs, add those of the actions by way of the embedding."""
    if own is not None:
        pair, first = own.pair_embedding, own.obs_size + own.action_size + own.size
        deltas = pair.deltas[shard]
        copy_rows(deltas[pair.output :], slopes[first:], own.size, samples)
        backward(pair.layers[0], pair.target, pair.values[shard], deltas, samples, True)
        for row in range(own.action_size):
            for column in range(0, samples, LANES):
                at = (own.obs_size + row, column)
                store(slopes, at, load(slopes, at) + load(deltas, (row, column)))


@kernel
def fit_embeddings(own: Embeddings | None, batch: Batch, shard: int) -> None:
    """The gradients of both networks."""
    if own is not None:
        state, pair, at = own.state_embedding, own.pair_embedding, batch.layout
        fields, samples = batch.fields[shard], samples_in(batch, shard)
        states, pairs = pair.values[shard, own.action_size :], pair.values[shard, pair.output :]
        _embed_states(own, state.params, fields[at.next_obs :], shard, samples)
        copy_rows(own.following[shard], states, own.size, samples)
        _embed_states(own, state.params, fields[at.obs :], shard, samples)
        _embed_pairs(own, pair.params, fields[at.action :], shard, samples)
        for row in range(own.size):
            for column in range(0, samples, LANES):
                error = load(pairs, (row, column)) - load(own.following, (shard, row, column))
                weight = load(batch.weighted, (shard, column)) * (2 / own.size)
                store(pair.deltas, (shard, pair.output + row, column), weight * error)
        backward(pair.layers[0], pair.params, pair.values[shard], pair.deltas[shard], samples, True)
        parameter_gradients(pair, 0, shard, samples)

        slopes, deltas = pair.deltas[shard, own.action_size :], state.deltas[shard]
        for column in range(0, samples, LANES):
            tilt = splat(0.0)
            for row in range(own.size):
                tilt += load(slopes, (row, column)) * load(states, (row, column))
            tilt, scale = tilt * (1 / own.size), load(own.scales, (shard, column))
            for row in range(own.size):
                signed = where(load(states, (row, column)) < 0, 0 - tilt, tilt)
                delta = scale * (load(slopes, (row, column)) - signed)
                store(deltas, (state.output + row, column), delta)
        backward(state.layers[0], state.params, state.values[shard], deltas, samples, False)
        parameter_gradients(state, 0, shard, samples)


@kernel
def sum_embeddings(own: Embeddings | None, shard: int) -> None:
    if own is not None:
        sum_gradients(own.state_adam, own.state_embedding.grads, shard)
        sum_gradients(own.pair_adam, own.pair_embedding.grads, shard)


@kernel
def step_embeddings(own: Embeddings | None, shard: int, step: int, tau: float) -> None:
    if own is not None:
        adam_step(own.state_adam, own.state_embedding, shard, step, tau)
        adam_step(own.pair_adam, own.pair_embedding, shard, step, tau)
