"""The fused twin of `algorithms/value.py`: all of an update but the loss.

An algorithm's kernel calls `look_ahead`, then `choose_next_actions` with each action's value, and
reads its targets. It then calls `look_here`, gives its gradients and ends with `descend`.
"""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.config.discrete import DQNSettings
from rl_training.data.agent_replay import MASK_BITS, Draw
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, gather, make_batch, report, samples_in
from rl_training.fused.board import LEADER, NO_STAGE, claim, finish, make_board, open_stages
from rl_training.fused.buffers import aligned
from rl_training.fused.mlp import Weights, fetch_shared
from rl_training.fused.qnet import (
    ONLINE,
    TARGET,
    QNet,
    make_qnet,
    perturb,
    q_backward,
    q_forward,
    q_input,
)
from rl_training.fused.simd import LANES, Vector, floor, load, splat, store, total, where

GRADIENTS, SUM, STEP, STAGES = range(4)
LOSS, Q_MEAN = range(2)
NO_SHARD = -1


class Values(NamedTuple):
    board: np.ndarray
    batch: Batch
    q: QNet
    adam: Adam
    next_actions: np.ndarray  # (shards, samples)
    picked: np.ndarray  # (shards, atoms, LANES): one action's outputs, for one vector of samples
    double: bool
    stats: np.ndarray


def make_values(
    settings: DQNSettings, q: Weights, atoms: int, draw: Draw, stats: np.ndarray, shards: int
) -> Values:
    batch = make_batch(draw, shards)
    return Values(
        board=make_board(shards),
        batch=batch,
        q=make_qnet(settings, q, atoms, draw, batch),
        adam=make_adam(q, shards),
        next_actions=aligned(*batch.shares.shape),
        picked=aligned(shards, atoms, LANES),
        double=settings.double,
        stats=stats,
    )


@kernel
def open_update(values: Values, worker: int, number: int) -> None:
    if worker == LEADER:
        open_stages(values.board, STAGES, number)


@kernel
def next_shard(values: Values, worker: int) -> int:
    """Work on the update until a shard needs its gradients. NO_SHARD means that nothing is left."""
    while True:
        stage, shard, number = claim(values.board, worker)
        if stage == GRADIENTS:
            return shard
        if stage == NO_STAGE:
            if worker == LEADER:
                report(values.batch, values.stats)
            return NO_SHARD
        if stage == SUM:
            sum_gradients(values.adam, values.q.mlp.grads, shard)
        else:
            adam_step(values.adam, values.q.mlp, shard, number, 0.0)
        finish(values.board)


@kernel
def look_ahead(values: Values, shard: int) -> None:
    """Put `next_obs` through the network that chooses the next action."""
    batch, q = values.batch, values.q
    gather(batch, shard)
    fetch_shared(q.mlp, shard, True)
    perturb(q, shard)
    q_input(q, q.conv, batch, True, shard)
    q_forward(q, q.conv, ONLINE if values.double else TARGET, shard, samples_in(batch, shard))


@kernel
def _if_allowed(value: Vector, masks: np.ndarray, action: int, column: int) -> Vector:
    """`value`, or minus infinity where the next state's mask forbids `action`."""
    shifted = floor(load(masks, (action // MASK_BITS, column)) * (1 / (1 << action % MASK_BITS)))
    return where(shifted > 2 * floor(shifted * 0.5), -np.inf, value)


@kernel
def choose_next_actions(values: Values, shard: int, expected: np.ndarray) -> None:
    """Take the best allowed by `expected` (actions, samples), and leave the target's outputs."""
    batch, q, samples = values.batch, values.q, samples_in(values.batch, shard)
    masks = batch.fields[shard, batch.layout.mask :]
    for column in range(0, samples, LANES):
        best, best_value = splat(0.0), splat(-np.inf)
        for action in range(q.actions):
            value = _if_allowed(load(expected, (action, column)), masks, action, column)
            best = where(value > best_value, action, best)
            best_value = where(value > best_value, value, best_value)
        store(values.next_actions, (shard, column), best)
    if values.double:
        q_forward(q, q.conv, TARGET, shard, samples)


@kernel
def pick(out: np.ndarray, chosen: Vector, outputs: np.ndarray, actions: int, column: int) -> None:
    """Fill `out` (atoms, LANES) with each sample's outputs for its `chosen` action."""
    for atom in range(len(out)):
        value = splat(0.0)
        for action in range(actions):
            value = where(
                chosen == action, load(outputs, (action * len(out) + atom, column)), value
            )
        store(out, (atom, 0), value)


@kernel
def look_here(values: Values, shard: int) -> None:
    """Put `obs` through the network."""
    q_input(values.q, values.q.conv, values.batch, False, shard)
    q_forward(values.q, values.q.conv, ONLINE, shard, samples_in(values.batch, shard))


@kernel
def descend(values: Values, shard: int, loss: Vector, q_mean: Vector) -> None:
    """From the gradients of the outputs to those of the parameters, which ends the shard's task."""
    values.batch.stats[shard, LOSS] = total(loss)
    values.batch.stats[shard, Q_MEAN] = total(q_mean)
    q_backward(values.q, values.q.conv, shard, samples_in(values.batch, shard))
    finish(values.board)
