"""The fused twin of `algorithms/c51.py`."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.settings import C51Settings
from rl_training.data.agent_replay import Draw
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, gather, make_batch, report, samples_in
from rl_training.fused.board import LEADER, NO_STAGE, claim, finish, make_board, open_stages
from rl_training.fused.buffers import aligned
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
from rl_training.fused.simd import LANES, Vector, exp, floor, load, log, splat, store, total, where

GRADIENTS, SUM, STEP, STAGES = range(4)
LOSS, Q_MEAN = range(2)


class Plan(NamedTuple):
    board: np.ndarray
    batch: Batch
    q: QNet
    adam: Adam
    support: np.ndarray  # (n_atom,)
    next_actions: np.ndarray  # (shards, samples)
    targets: np.ndarray  # (shards, n_atom, samples): the projected distributions
    logits: np.ndarray  # (shards, n_atom, LANES): one action's, for one vector of samples
    probs: np.ndarray  # the softmax of `logits`
    moved: np.ndarray  # (shards, 3, LANES): where one atom lands, and the two parts of its mass
    double: bool
    stats: np.ndarray


@kernel
def _softmax(
    probs: np.ndarray, logits: np.ndarray, column: int, support: np.ndarray
) -> tuple[Vector, Vector, Vector]:
    """Fill `probs`. Return the expected value, the top logit and the sum of exp(logit - top)."""
    top = load(logits, (0, column))
    for atom in range(1, len(support)):
        logit = load(logits, (atom, column))
        top = where(logit > top, logit, top)
    mass, moment = splat(0.0), splat(0.0)
    for atom in range(len(support)):
        weight = exp(load(logits, (atom, column)) - top)
        store(probs, (atom, 0), weight)
        mass += weight
        moment += weight * support[atom]
    scale = 1 / mass
    for atom in range(len(support)):
        store(probs, (atom, 0), load(probs, (atom, 0)) * scale)
    return moment * scale, top, mass


@kernel
def _logits_of(
    out: np.ndarray, chosen: Vector, logits: np.ndarray, actions: int, column: int
) -> None:
    for atom in range(len(out)):
        logit = splat(0.0)
        for action in range(actions):
            logit = where(chosen == action, load(logits, (action * len(out) + atom, column)), logit)
        store(out, (atom, 0), logit)


@kernel
def _project(plan: Plan, shard: int, column: int) -> None:
    """`project_distribution`, from `plan.probs` to one vector of samples in `plan.targets`."""
    support, at, fields = plan.support, plan.batch.layout, plan.batch.fields[shard]
    probs, targets, moved = plan.probs[shard], plan.targets[shard], plan.moved[shard]
    reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
    last = len(support) - 1
    atoms_per_unit = last / (support[last] - support[0])
    for atom in range(len(support)):
        store(targets, (atom, column), 0.0)
    for atom in range(len(support)):
        position = (reward + discount * support[atom] - support[0]) * atoms_per_unit
        position = where(position > 0, position, 0.0)  # also makes NaN a valid index
        position = where(position < last, position, last)
        lower = where(position < last, floor(position), last - 1)
        mass = load(probs, (atom, 0))
        store(moved, (0, 0), lower)
        store(moved, (1, 0), mass * (lower + 1 - position))
        store(moved, (2, 0), mass * (position - lower))
        for lane in range(LANES):
            row, sample = np.uint32(moved[0, lane]), np.uintp(column + lane)
            targets[row, sample] += moved[1, lane]
            targets[row + np.uint32(1), sample] += moved[2, lane]


@kernel
def _gradients(plan: Plan, shard: int) -> None:
    batch, q, at, samples = plan.batch, plan.q, plan.batch.layout, samples_in(plan.batch, shard)
    fields, outputs = batch.fields[shard], q.mlp.values[shard, q.mlp.output :]
    logits, probs, targets = plan.logits[shard], plan.probs[shard], plan.targets[shard]
    support = plan.support
    gather(batch, shard)
    fetch_shared(q.mlp, shard)
    perturb(q, shard)

    q_input(q, q.conv, batch, True, shard)
    q_forward(q, q.conv, ONLINE if plan.double else TARGET, shard, samples)
    for column in range(0, samples, LANES):
        best, best_value = splat(0.0), splat(-np.inf)
        for action in range(q.actions):
            value, _, _ = _softmax(probs, outputs[action * q.atoms :], column, support)
            value = if_allowed(value, fields[at.mask :], action, column)
            best = where(value > best_value, action, best)
            best_value = where(value > best_value, value, best_value)
        store(plan.next_actions, (shard, column), best)
    if plan.double:
        q_forward(q, q.conv, TARGET, shard, samples)
    for column in range(0, samples, LANES):
        _logits_of(logits, load(plan.next_actions, (shard, column)), outputs, q.actions, column)
        _softmax(probs, logits, 0, support)
        _project(plan, shard, column)

    q_input(q, q.conv, batch, False, shard)
    q_forward(q, q.conv, ONLINE, shard, samples)
    loss, q_mean = splat(0.0), splat(0.0)
    for column in range(0, samples, LANES):
        taken, weight = load(fields, (at.action, column)), load(batch.weighted, (shard, column))
        _logits_of(logits, taken, outputs, q.actions, column)
        value, top, mass = _softmax(probs, logits, 0, support)
        log_mass, losses = log(mass), splat(0.0)
        for atom in range(q.atoms):
            target = load(targets, (atom, column))
            losses -= target * (load(logits, (atom, 0)) - top - log_mass)
            set_gradient(q, shard, atom, column, taken, weight * (load(probs, (atom, 0)) - target))
        store(batch.losses, batch.bounds[shard] + column, losses)
        loss += weight * losses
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
    settings: C51Settings,
    q: Weights,
    support: np.ndarray,
    draw: Draw,
    stats: np.ndarray,
    shards: int,
) -> Crew:
    batch = make_batch(draw, shards)
    samples = batch.shares.shape[1]
    plan = Plan(
        board=make_board(shards),
        batch=batch,
        q=make_qnet(settings, q, len(support), draw, batch),
        adam=make_adam(q, shards),
        support=support,
        next_actions=aligned(shards, samples),
        targets=aligned(shards, len(support), samples),
        logits=aligned(shards, len(support), LANES),
        probs=aligned(shards, len(support), LANES),
        moved=aligned(shards, 3, LANES),
        double=settings.double,
        stats=stats,
    )
    return Crew(update.compile_for(plan, 0, 0), plan, shards)
