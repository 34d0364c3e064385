"""The fused twin of `algorithms/dqn.py`."""

from typing import NamedTuple

import numpy as np

from rl_training.config.settings import DQNSettings
from rl_training.data.replay import Draw
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, gather, make_batch, report, samples_in
from rl_training.fused.crew import LEADER, NO_STAGE, Crew, claim, finish, make_board, open_stages
from rl_training.fused.jit import Entry, kernel
from rl_training.fused.mlp import (
    Mlp,
    Weights,
    backward,
    copy_rows,
    forward,
    make_mlp,
    parameter_gradients,
)
from rl_training.fused.simd import LANES, Vector, load, splat, store, total, where

GRADIENTS, SUM, STEP, STAGES = range(4)
LOSS, Q_MEAN = range(2)


class Plan(NamedTuple):
    board: np.ndarray
    batch: Batch
    q: Mlp
    adam: Adam
    next_actions: np.ndarray  # (shards, samples)
    targets: np.ndarray  # (shards, samples)
    double: bool
    stats: np.ndarray


@kernel
def _best_action(q: np.ndarray, actions: int, column: int) -> Vector:
    best, best_value = splat(0.0), load(q, (0, column))
    for action in range(1, actions):
        value = load(q, (action, column))
        best = where(value > best_value, action, best)
        best_value = where(value > best_value, value, best_value)
    return best


@kernel
def _value_of(chosen: Vector, q: np.ndarray, actions: int, column: int) -> Vector:
    value = splat(0.0)
    for action in range(actions):
        value = where(chosen == action, load(q, (action, column)), value)
    return value


@kernel
def _gradients(plan: Plan, shard: int) -> None:
    batch, mlp, at = plan.batch, plan.q, plan.batch.layout
    layers, values, deltas = mlp.layers[0], mlp.values[shard], mlp.deltas[shard]
    fields, samples = batch.fields[shard], samples_in(batch, shard)
    q, obs_size, actions = values[mlp.output :], layers[0].n_in, layers[-1].n_out
    gather(batch, shard)

    copy_rows(values, fields[at.next_obs :], obs_size, samples)
    forward(layers, mlp.params if plan.double else mlp.target, values, samples)
    for column in range(0, samples, LANES):
        store(plan.next_actions, (shard, column), _best_action(q, actions, column))
    if plan.double:
        forward(layers, mlp.target, values, samples)
    for column in range(0, samples, LANES):
        next_value = _value_of(load(plan.next_actions, (shard, column)), q, actions, column)
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        store(plan.targets, (shard, column), reward + discount * next_value)

    copy_rows(values, fields[at.obs :], obs_size, samples)
    forward(layers, mlp.params, values, samples)
    loss, q_mean = splat(0.0), splat(0.0)
    for column in range(0, samples, LANES):
        taken, share = load(fields, (at.action, column)), load(batch.shares, (shard, column))
        value = _value_of(taken, q, actions, column)
        error = value - load(plan.targets, (shard, column))
        for action in range(actions):
            gradient = where(taken == action, 2 * share * error, 0.0)
            store(deltas, (mlp.output + action, column), gradient)
        loss += share * error * error
        q_mean += share * value
    batch.stats[shard, LOSS] = total(loss)
    batch.stats[shard, Q_MEAN] = total(q_mean)

    backward(layers, mlp.params, values, deltas, samples, False)
    parameter_gradients(mlp, 0, shard, samples)


@Entry
def update(plan: Plan, worker: int, number: int) -> None:
    if worker == LEADER:
        open_stages(plan.board, STAGES, number)
    while True:
        stage, shard, number = claim(plan.board, worker)
        if stage == NO_STAGE:
            break
        if stage == GRADIENTS:
            _gradients(plan, shard)
        elif stage == SUM:
            sum_gradients(plan.adam, plan.q.grads, shard)
        else:
            adam_step(plan.adam, plan.q, shard, number, 0.0)
        finish(plan.board)
    if worker == LEADER:
        report(plan.batch, plan.stats)


def make_update(
    settings: DQNSettings, q: Weights, draw: Draw, stats: np.ndarray, shards: int
) -> Crew:
    batch = make_batch(draw, shards)
    plan = Plan(
        board=make_board(shards),
        batch=batch,
        q=make_mlp(q, shards, batch.shares.shape[1]),
        adam=make_adam(q, shards),
        next_actions=np.zeros_like(batch.shares),
        targets=np.zeros_like(batch.shares),
        double=settings.double,
        stats=stats,
    )
    return Crew(update.compile_for(plan, 0, 0), plan, shards)
