"""The fused twin of `algorithms/qr_dqn.py`."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.discrete import QRDQNSettings
from rl_training.data.agent_replay import Draw
from rl_training.fused.batch import samples_in
from rl_training.fused.buffers import aligned
from rl_training.fused.crew import Crew
from rl_training.fused.mlp import Weights
from rl_training.fused.qnet import set_gradient
from rl_training.fused.simd import LANES, Vector, clip, load, splat, store, where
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
    expected: np.ndarray  # (shards, actions, samples)
    targets: np.ndarray  # (shards, quantiles, samples)
    kappa: float


@kernel
def _mean(quantiles: np.ndarray, count: int, column: int) -> Vector:
    mean = splat(0.0)
    for row in range(count):
        mean += load(quantiles, (row, column))
    return mean * (1 / count)


@kernel
def _huber(
    quantile: Vector, level: float, targets: np.ndarray, column: int, kappa: float
) -> tuple[Vector, Vector]:
    """One quantile's loss, averaged over the targets, and its gradient."""
    loss, gradient, steepness = splat(0.0), splat(0.0), 1 / max(kappa, 1e-30)
    for row in range(len(targets)):
        error = load(targets, (row, column)) - quantile
        slope, side = clip(error * steepness, -1.0, 1.0), where(error < 0, 1 - level, level)
        loss += side * slope * (error - slope * (0.5 * kappa))
        gradient -= side * slope
    return loss * (1 / len(targets)), gradient * (1 / len(targets))


@kernel
def _gradients(plan: Plan, shard: int) -> None:
    values, batch, q = plan.values, plan.values.batch, plan.values.q
    at, fields, samples = batch.layout, batch.fields[shard], samples_in(batch, shard)
    outputs, quantiles = q.mlp.values[shard, q.mlp.output :], values.picked[shard]
    targets = plan.targets[shard]

    look_ahead(values, shard)
    for action in range(q.actions):
        for column in range(0, samples, LANES):
            value = _mean(outputs[action * q.atoms :], q.atoms, column)
            store(plan.expected, (shard, action, column), value)
    choose_next_actions(values, shard, plan.expected[shard])
    for column in range(0, samples, LANES):
        pick(quantiles, load(values.next_actions, (shard, column)), outputs, q.actions, column)
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        for row in range(q.atoms):
            store(targets, (row, column), reward + discount * load(quantiles, (row, 0)))

    look_here(values, shard)
    loss, q_mean = splat(0.0), splat(0.0)
    for column in range(0, samples, LANES):
        taken, weight = load(fields, (at.action, column)), load(batch.weighted, (shard, column))
        pick(quantiles, taken, outputs, q.actions, column)
        losses = splat(0.0)
        for row in range(q.atoms):
            level = (row + 0.5) / q.atoms
            part, gradient = _huber(load(quantiles, (row, 0)), level, targets, column, plan.kappa)
            set_gradient(q, shard, row, column, taken, weight * gradient)
            losses += part
        store(batch.losses, batch.bounds[shard] + column, losses)
        loss += weight * losses
        q_mean += load(batch.shares, (shard, column)) * _mean(quantiles, q.atoms, 0)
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
    settings: QRDQNSettings, q: Weights, draw: Draw, stats: np.ndarray, shards: int
) -> Crew:
    values = make_values(settings, q, settings.n_quantiles, draw, stats, shards)
    samples = values.next_actions.shape[1]
    plan = Plan(
        values=values,
        expected=aligned(shards, values.q.actions, samples),
        targets=aligned(shards, settings.n_quantiles, samples),
        kappa=float(settings.kappa),
    )
    return Crew(update, plan, values.board)
