"""The fused twin of `algorithms/td3.py`. A critic's input is the observation, then the action."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.settings import TD3Settings
from rl_training.data.agent_replay import Draw
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, gather, make_batch, report, samples_in
from rl_training.fused.board import LEADER, NO_STAGE, claim, finish, make_board, open_stages
from rl_training.fused.buffers import aligned
from rl_training.fused.crew import Crew
from rl_training.fused.mlp import (
    Mlp,
    Weights,
    backward,
    copy_rows,
    fetch_shared,
    forward,
    make_mlp,
    parameter_gradients,
)
from rl_training.fused.simd import LANES, clip, load, splat, store, tanh, total, where

CRITIC_GRADIENTS, CRITIC_SUM, CRITIC_STEP, ACTOR_GRADIENTS, ACTOR_SUM, ACTOR_STEP, STAGES = range(7)
CRITIC_LOSS, Q_MEAN, ACTOR_LOSS = range(3)


class Plan(NamedTuple):
    board: np.ndarray
    batch: Batch
    actor: Mlp
    critics: Mlp
    actor_adam: Adam
    critic_adam: Adam
    noise: np.ndarray  # (action, batch), standard normal, with a vector of room after it
    targets: np.ndarray  # (shards, samples)
    tau: float
    policy_delay: int
    target_noise_std: float
    target_noise_clip: float
    stats: np.ndarray


@kernel
def _critic_gradients(plan: Plan, shard: int) -> None:
    batch, actor, critics, at = plan.batch, plan.actor, plan.critics, plan.batch.layout
    fields, samples = batch.fields[shard], samples_in(batch, shard)
    policy, values, deltas = actor.values[shard], critics.values[shard], critics.deltas[shard]
    obs_size, action_size = actor.layers[0, 0].n_in, actor.layers[0, -1].n_out
    gather(batch, shard)
    fetch_shared(actor, shard)
    fetch_shared(critics, shard)

    copy_rows(policy, fields[at.next_obs :], obs_size, samples)
    copy_rows(values, fields[at.next_obs :], obs_size, samples)
    forward(actor.layers[0], actor.target, policy, samples)
    for row in range(action_size):
        for column in range(0, samples, LANES):
            noise = load(plan.noise, (row, batch.bounds[shard] + column)) * plan.target_noise_std
            noise = clip(noise, -plan.target_noise_clip, plan.target_noise_clip)
            next_action = tanh(load(policy, (actor.output + row, column))) + noise
            store(values, (obs_size + row, column), clip(next_action, -1.0, 1.0))
    for member in range(len(critics.layers)):
        forward(critics.layers[member], critics.target, values, samples)
        for column in range(0, samples, LANES):
            next_q = load(values, (critics.output, column))
            target = (
                load(fields, (at.reward, column)) + load(fields, (at.discount, column)) * next_q
            )
            if member:  # discounts are not negative, so the lower target has the lower value
                other = load(plan.targets, (shard, column))
                target = where(other < target, other, target)
            store(plan.targets, (shard, column), target)

    copy_rows(values, fields[at.obs :], obs_size, samples)
    copy_rows(values[obs_size:], fields[at.action :], action_size, samples)
    loss, q_mean = splat(0.0), splat(0.0)
    for member in range(len(critics.layers)):
        layers = critics.layers[member]
        forward(layers, critics.params, values, samples)
        for column in range(0, samples, LANES):
            q, weight = (
                load(values, (critics.output, column)),
                load(batch.weighted, (shard, column)),
            )
            error = q - load(plan.targets, (shard, column))
            store(deltas, (critics.output, column), 2 * weight * error)
            sample = batch.bounds[shard] + column
            losses = load(batch.losses, sample) if member else splat(0.0)
            store(batch.losses, sample, losses + error * error)
            loss += weight * error * error
            q_mean += load(batch.shares, (shard, column)) * q
        backward(layers, critics.params, values, deltas, samples, False)
        parameter_gradients(critics, member, shard, samples)
    batch.stats[shard, CRITIC_LOSS] = total(loss)
    batch.stats[shard, Q_MEAN] = total(q_mean) / len(critics.layers)


@kernel
def _actor_gradients(plan: Plan, shard: int) -> None:
    """Runs after `_critic_gradients`, which has left the observations in the critics' input."""
    batch, actor, critics = plan.batch, plan.actor, plan.critics
    samples = samples_in(batch, shard)
    policy, policy_deltas = actor.values[shard], actor.deltas[shard]
    values, deltas = critics.values[shard], critics.deltas[shard]
    obs_size, action_size = actor.layers[0, 0].n_in, actor.layers[0, -1].n_out

    copy_rows(policy, values, obs_size, samples)
    forward(actor.layers[0], actor.params, policy, samples)
    for row in range(action_size):
        for column in range(0, samples, LANES):
            action = tanh(load(policy, (actor.output + row, column)))
            store(values, (obs_size + row, column), action)
    forward(critics.layers[0], critics.params, values, samples)
    loss = splat(0.0)
    for column in range(0, samples, LANES):
        share = load(batch.shares, (shard, column))
        loss -= share * load(values, (critics.output, column))
        store(deltas, (critics.output, column), 0 - share)
    batch.stats[shard, ACTOR_LOSS] = total(loss)

    backward(critics.layers[0], critics.params, values, deltas, samples, True)
    for row in range(action_size):
        for column in range(0, samples, LANES):
            action = load(values, (obs_size + row, column))
            gradient = load(deltas, (obs_size + row, column)) * (1 - action * action)
            store(policy_deltas, (actor.output + row, column), gradient)
    backward(actor.layers[0], actor.params, policy, policy_deltas, samples, False)
    parameter_gradients(actor, 0, shard, samples)


@Entry
def update(plan: Plan, worker: int, number: int) -> None:
    with_actor = number % plan.policy_delay == 0
    if worker == LEADER:
        open_stages(plan.board, STAGES if with_actor else ACTOR_GRADIENTS, number)
    while True:
        stage, shard, number = claim(plan.board, worker)
        if stage == NO_STAGE:
            break
        if stage == CRITIC_GRADIENTS:
            _critic_gradients(plan, shard)
        elif stage == CRITIC_SUM:
            sum_gradients(plan.critic_adam, plan.critics.grads, shard)
        elif stage == CRITIC_STEP:
            tau = 0.0 if number % plan.policy_delay else plan.tau
            adam_step(plan.critic_adam, plan.critics, shard, number, tau)
        elif stage == ACTOR_GRADIENTS:
            _actor_gradients(plan, shard)
        elif stage == ACTOR_SUM:
            sum_gradients(plan.actor_adam, plan.actor.grads, shard)
        else:
            adam_step(plan.actor_adam, plan.actor, shard, number // plan.policy_delay, plan.tau)
        finish(plan.board)
    if worker == LEADER:
        report(plan.batch, plan.stats if with_actor else plan.stats[:ACTOR_LOSS])


def make_update(
    settings: TD3Settings,
    actor: Weights,
    critics: Weights,
    draw: Draw,
    stats: np.ndarray,
    shards: int,
) -> Crew:
    batch = make_batch(draw, shards)
    samples = batch.shares.shape[1]
    plan = Plan(
        board=make_board(shards),
        batch=batch,
        actor=make_mlp(actor, shards, samples),
        critics=make_mlp(critics, shards, samples),
        actor_adam=make_adam(actor, shards),
        critic_adam=make_adam(critics, shards),
        noise=draw.noise,
        targets=aligned(shards, samples),
        tau=settings.tau,
        policy_delay=settings.policy_delay,
        target_noise_std=settings.target_noise_std,
        target_noise_clip=settings.target_noise_clip,
        stats=stats,
    )
    return Crew(update.compile_for(plan, 0, 0), plan, shards)
