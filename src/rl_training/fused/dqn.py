"""The fused twin of `algorithms/dqn.py`."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.settings import DQNSettings
from rl_training.data.agent_replay import Draw
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, gather, make_batch, report, samples_in
from rl_training.fused.board import LEADER, NO_STAGE, claim, finish, make_board, open_stages
from rl_training.fused.crew import Crew
from rl_training.fused.mlp import Weights, fetch_shared
from rl_training.fused.qnet import (
    ONLINE,
    TARGET,
    QNet,
    if_allowed,
    make_qnet,
    perturb,
    q_backward,
    q_forward,
    q_input,
    set_gradient,
)
from rl_training.fused.simd import LANES, Vector, load, splat, store, total, where

GRADIENTS, SUM, STEP, STAGES = range(4)
LOSS, Q_MEAN = range(2)


class Plan(NamedTuple):
    board: np.ndarray
    batch: Batch
    q: QNet
    adam: Adam
    next_actions: np.ndarray  # (shards, samples)
    targets: np.ndarray  # (shards, samples)
    double: bool
    stats: np.ndarray


@kernel
def _value_of(chosen: Vector, q: np.ndarray, actions: int, column: int) -> Vector:
    value = splat(0.0)
    for action in range(actions):
        value = where(chosen == action, load(q, (action, column)), value)
    return value


@kernel
def _gradients(plan: Plan, shard: int) -> None:
    batch, q, at, samples = plan.batch, plan.q, plan.batch.layout, samples_in(plan.batch, shard)
    fields, outputs = batch.fields[shard], q.mlp.values[shard, q.mlp.output :]
    gather(batch, shard)
    fetch_shared(q.mlp, shard)
    perturb(q, shard)

    q_input(q, q.conv, batch, True, shard)
    q_forward(q, q.conv, ONLINE if plan.double else TARGET, shard, samples)
    for column in range(0, samples, LANES):
        best, best_value = splat(0.0), splat(-np.inf)
        for action in range(q.actions):
            value = if_allowed(load(outputs, (action, column)), fields[at.mask :], action, column)
            best = where(value > best_value, action, best)
            best_value = where(value > best_value, value, best_value)
        store(plan.next_actions, (shard, column), best)
    if plan.double:
        q_forward(q, q.conv, TARGET, shard, samples)
    for column in range(0, samples, LANES):
        next_q = _value_of(load(plan.next_actions, (shard, column)), outputs, q.actions, column)
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        store(plan.targets, (shard, column), reward + discount * next_q)

    q_input(q, q.conv, batch, False, shard)
    q_forward(q, q.conv, ONLINE, shard, samples)
    loss, q_mean = splat(0.0), splat(0.0)
    for column in range(0, samples, LANES):
        taken, weight = load(fields, (at.action, column)), load(batch.weighted, (shard, column))
        value = _value_of(taken, outputs, q.actions, column)
        error = value - load(plan.targets, (shard, column))
        set_gradient(q, shard, 0, column, taken, 2 * weight * error)
        store(batch.losses, batch.bounds[shard] + column, error * error)
        loss += weight * error * error
        q_mean += load(batch.shares, (shard, column)) * value
    batch.stats[shard, LOSS] = total(loss)
    batch.stats[shard, Q_MEAN] = total(q_mean)
    q_backward(q, q.conv, shard, samples)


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
            sum_gradients(plan.adam, plan.q.mlp.grads, shard)
        else:
            adam_step(plan.adam, plan.q.mlp, shard, number, 0.0)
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
        q=make_qnet(settings, q, 1, draw, batch),
        adam=make_adam(q, shards),
        next_actions=np.zeros_like(batch.shares),
        targets=np.zeros_like(batch.shares),
        double=settings.double,
        stats=stats,
    )
    return Crew(update.compile_for(plan, 0, 0), plan, shards)
