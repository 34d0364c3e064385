"""The fused twin of `algorithms/c51.py`."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.discrete import C51Settings
from rl_training.data.agent_replay import Draw
from rl_training.fused.batch import samples_in
from rl_training.fused.buffers import aligned
from rl_training.fused.categorical import Atoms, cross_entropy, make_atoms, project, softmax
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
    atoms: Atoms
    expected: np.ndarray  # (shards, actions, samples)


@kernel
def _gradients(plan: Plan, shard: int) -> None:
    values, batch, q = plan.values, plan.values.batch, plan.values.q
    at, fields, samples = batch.layout, batch.fields[shard], samples_in(batch, shard)
    outputs, logits = q.mlp.values[shard, q.mlp.output :], values.picked[shard]
    atoms, probs, support = plan.atoms, plan.atoms.probs[shard], plan.atoms.support

    look_ahead(values, shard)
    for action in range(q.actions):
        for column in range(0, samples, LANES):
            value, _, _ = softmax(probs, outputs[action * q.atoms :], column, support)
            store(plan.expected, (shard, action, column), value)
    choose_next_actions(values, shard, plan.expected[shard])
    for column in range(0, samples, LANES):
        pick(logits, load(values.next_actions, (shard, column)), outputs, q.actions, column)
        softmax(probs, logits, 0, support)
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        project(atoms, shard, column, reward, discount)

    look_here(values, shard)
    loss, q_mean = splat(0.0), splat(0.0)
    for column in range(0, samples, LANES):
        taken, weight = load(fields, (at.action, column)), load(batch.weighted, (shard, column))
        pick(logits, taken, outputs, q.actions, column)
        losses, value = cross_entropy(atoms, shard, column, logits, 0)
        for atom in range(q.atoms):
            set_gradient(q, shard, atom, column, taken, weight * load(probs, (atom, 0)))
        store(batch.losses, batch.bounds[shard] + column, losses)
        loss += weight * losses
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
    settings: C51Settings,
    q: Weights,
    support: np.ndarray,
    draw: Draw,
    stats: np.ndarray,
    shards: int,
) -> Crew:
    values = make_values(settings, q, len(support), draw, stats, shards)
    samples = values.next_actions.shape[1]
    plan = Plan(
        values, make_atoms(support, shards, samples), aligned(shards, values.q.actions, samples)
    )
    return Crew(update, plan, values.board)
