"""The fused twin of `algorithms/dqn.py`."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.discrete import DQNSettings
from rl_training.data.agent_replay import Draw
from rl_training.fused.batch import samples_in
from rl_training.fused.buffers import aligned
from rl_training.fused.crew import Crew
from rl_training.fused.mlp import Weights
from rl_training.fused.qnet import set_gradient
from rl_training.fused.simd import LANES, load, splat, store
from rl_training.fused.value import (
    NO_SHARD,
    Values,
    choose_next_actions,
    descend,
    look_ahead,
    look_here,
    make_values,
    next_shard,
    open_update,
    pick,
)


class Plan(NamedTuple):
    values: Values
    targets: np.ndarray  # (shards, samples)


@kernel
def _gradients(plan: Plan, shard: int) -> None:
    values, batch, q = plan.values, plan.values.batch, plan.values.q
    at, fields, samples = batch.layout, batch.fields[shard], samples_in(batch, shard)
    outputs, picked = q.mlp.values[shard, q.mlp.output :], values.picked[shard]

    look_ahead(values, shard)
    choose_next_actions(values, shard, outputs)
    for column in range(0, samples, LANES):
        pick(picked, load(values.next_actions, (shard, column)), outputs, q.actions, column)
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        store(plan.targets, (shard, column), reward + discount * load(picked, (0, 0)))

    look_here(values, shard)
    loss, q_mean = splat(0.0), splat(0.0)
    for column in range(0, samples, LANES):
        taken, weight = load(fields, (at.action, column)), load(batch.weighted, (shard, column))
        pick(picked, taken, outputs, q.actions, column)
        value = load(picked, (0, 0))
        error = value - load(plan.targets, (shard, column))
        set_gradient(q, shard, 0, column, taken, 2 * weight * error)
        store(batch.losses, batch.bounds[shard] + column, error * error)
        loss += weight * error * error
        q_mean += load(batch.shares, (shard, column)) * value
    descend(values, shard, loss, q_mean)


@Entry
def update(plan: Plan, worker: int, number: int) -> None:
    open_update(plan.values, worker, number)
    while True:
        shard = next_shard(plan.values, worker)
        if shard == NO_SHARD:
            break
        _gradients(plan, shard)


def make_update(
    settings: DQNSettings, q: Weights, draw: Draw, stats: np.ndarray, shards: int
) -> Crew:
    values = make_values(settings, q, 1, draw, stats, shards)
    return Crew(update, Plan(values, aligned(*values.next_actions.shape)), values.board)
