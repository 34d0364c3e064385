"""The fused twin of `networks/q.py`: convolutions, noisy layers and a dueling head.

Output row `action * atoms + atom` holds a value or a logit. A dueling head's state value follows.
"""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.config.discrete import DQNSettings
from rl_training.data.agent_replay import Draw
from rl_training.fused.batch import Batch, samples_in
from rl_training.fused.buffers import aligned
from rl_training.fused.conv import ConvNet, conv_backward, conv_forward, load_images, make_convnet
from rl_training.fused.mlp import (
    Mlp,
    Weights,
    backward,
    copy_rows,
    forward,
    make_mlp,
    parameter_gradients,
)
from rl_training.fused.simd import LANES, Vector, load, splat, store, where

ONLINE, TARGET = range(2)


class QNet(NamedTuple):
    conv: ConvNet | None  # where it is None, no code for it is compiled
    mlp: Mlp
    actions: int
    atoms: int
    dueling: bool
    noisy_layers: int
    noise: np.ndarray  # (2, numbers): for each noisy layer its inputs' noise, then its outputs'
    perturbed: np.ndarray  # (shards, 2, parameters): with this update's noise in them


def make_qnet(
    settings: DQNSettings, weights: Weights, atoms: int, draw: Draw, batch: Batch
) -> QNet:
    shards, samples = batch.shares.shape
    widest = int(np.diff(batch.bounds).max())
    return QNet(
        conv=make_convnet(weights, draw.images[0], shards, widest)
        if weights.convolutions
        else None,
        mlp=make_mlp(weights, shards, samples),
        actions=weights.sizes[-1] // atoms - settings.dueling,
        atoms=atoms,
        dueling=settings.dueling,
        noisy_layers=weights.noisy_layers,
        noise=draw.layer_noise,
        perturbed=aligned(shards, 2, len(weights.params) if weights.noisy_layers else 0),
    )


@kernel
def _times_noise(q: QNet, role: int, out: np.ndarray, source: np.ndarray) -> None:
    """`out = source * noise` over the noisy layers, where both begin at the first of those."""
    noise, at, start = q.noise[role], 0, 0
    for layer in q.mlp.layers[0, -q.noisy_layers :]:
        outputs = start + layer.n_in
        for unit in range(layer.n_out):
            for column in range(0, layer.n_in, LANES):  # what overruns a row is written again
                factor = load(noise, start + column) * noise[outputs + unit]
                store(out, at + column, load(source, at + column) * factor)
            at += layer.n_in
        for unit in range(layer.n_out):
            out[at + unit] = source[at + unit] * noise[outputs + unit]
        at, start = at + layer.n_out, outputs + layer.n_out
    store(out, at, 0.0)


@kernel
def _noisy_span(q: QNet) -> tuple[int, int]:
    """Where the noisy layers' parameters begin, and where they end and their scales begin."""
    last = q.mlp.layers[0, -1]
    return q.mlp.layers[0, -q.noisy_layers].weight, last.bias + last.n_out


@kernel
def perturb(q: QNet, shard: int) -> None:
    """Put this update's noise into copies of the network and its target."""
    if not q.noisy_layers:
        return
    first, scales = _noisy_span(q)
    for role in range(2):
        params, out = q.mlp.target if role == TARGET else q.mlp.params, q.perturbed[shard, role]
        for at in range(0, first, LANES):
            store(out, at, load(params, at))
        _times_noise(q, role, out[first:], params[scales:])
        for at in range(first, scales, LANES):
            store(out, at, load(out, at) + load(params, at))


@kernel
def q_input(q: QNet, conv: ConvNet | None, batch: Batch, following: bool, shard: int) -> None:
    """Make the batch's `obs`, or its `next_obs`, the input. `conv` is `q.conv`."""
    at, samples = batch.layout, samples_in(batch, shard)
    features = batch.fields[shard, at.next_obs if following else at.obs :]
    copy_rows(q.mlp.values[shard], features, at.action - at.obs, samples)
    if conv is not None:
        load_images(conv, int(following), shard, batch.bounds[shard], samples)


@kernel
def _first_image_row(q: QNet, conv: ConvNet) -> int:
    return q.mlp.layers[0, 0].n_in - conv.layers[-1].filters * conv.layers[-1].positions


@kernel
def q_forward(q: QNet, conv: ConvNet | None, role: int, shard: int, samples: int) -> None:
    params = q.mlp.target if role == TARGET else q.mlp.params
    if conv is not None:
        conv_forward(conv, params, shard, samples, q.mlp.values[shard, _first_image_row(q, conv) :])
    if q.noisy_layers:
        params = q.perturbed[shard, role]
    forward(q.mlp.layers[0], params, q.mlp.values[shard], samples)
    if not q.dueling:
        return
    out, rows = q.mlp.values[shard, q.mlp.output :], q.actions * q.atoms
    for atom in range(q.atoms):
        for column in range(0, samples, LANES):
            shift = load(out, (rows + atom, column))
            for row in range(atom, rows, q.atoms):
                shift -= load(out, (row, column)) * (1 / q.actions)
            for row in range(atom, rows, q.atoms):
                store(out, (row, column), load(out, (row, column)) + shift)


@kernel
def set_gradient(
    q: QNet, shard: int, atom: int, column: int, taken: Vector, gradient: Vector
) -> None:
    """Give the loss's gradient for one atom of the actions taken."""
    out, others = q.mlp.deltas[shard, q.mlp.output :], splat(0.0)
    if q.dueling:
        store(out, (q.actions * q.atoms + atom, column), gradient)
        others -= gradient * (1 / q.actions)
    for action in range(q.actions):
        store(
            out, (action * q.atoms + atom, column), where(taken == action, gradient, 0.0) + others
        )


@kernel
def q_backward(q: QNet, conv: ConvNet | None, shard: int, samples: int) -> None:
    mlp = q.mlp
    params = q.perturbed[shard, ONLINE] if q.noisy_layers else mlp.params
    backward(mlp.layers[0], params, mlp.values[shard], mlp.deltas[shard], samples, conv is not None)
    parameter_gradients(mlp, 0, shard, samples)
    if conv is not None:
        upstream = mlp.deltas[shard, _first_image_row(q, conv) :]
        conv_backward(conv, mlp.params, mlp.grads[shard], shard, samples, upstream)
    if q.noisy_layers:
        first, scales = _noisy_span(q)
        _times_noise(q, ONLINE, mlp.grads[shard, scales:], mlp.grads[shard, first:])
