"""The fused twin of `algorithms/actor_critic.py`. A critic's input begins with obs and action."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.data.agent_replay import Draw
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import Batch, gather, make_batch, report, samples_in
from rl_training.fused.board import LEADER, NO_STAGE, claim, finish, make_board, open_stages
from rl_training.fused.buffers import aligned
from rl_training.fused.categorical import Atoms, cross_entropy, make_atoms, project, softmax
from rl_training.fused.embeddings import (
    Embeddings,
    add_action_slopes,
    embed,
    fit_embeddings,
    make_embeddings,
    step_embeddings,
    sum_embeddings,
)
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
from rl_training.fused.simd import LANES, Vector, load, splat, store, total, where

CRITIC_GRADIENTS, CRITIC_SUM, CRITIC_STEP, ACTOR_GRADIENTS, ACTOR_SUM, ACTOR_STEP, STAGES = range(7)
CRITIC_LOSS, Q_MEAN, ACTOR_LOSS = range(3)


class ActorCritic(NamedTuple):
    board: np.ndarray
    batch: Batch
    actor: Mlp
    critics: Mlp
    actor_adam: Adam
    critic_adam: Adam
    atoms: Atoms | None  # for scalar critics it is None, and no code for it is compiled
    embeddings: Embeddings | None  # likewise
    noise: np.ndarray  # (numbers, batch), standard normal, with a vector of room after it
    lowest: np.ndarray  # (shards, samples): the lowest of the critics' values
    kept: np.ndarray  # (shards, rows, samples): that critic's outputs, or its slopes
    stats: np.ndarray


class Clock(NamedTuple):
    policy_delay: int  # the actor and the targets move once in this many updates
    critic_tau: float
    actor_tau: float


def make_actor_critic(
    actor: Weights,
    critics: Weights,
    embeddings: list[Weights],
    support: np.ndarray | None,
    draw: Draw,
    stats: np.ndarray,
    shards: int,
) -> ActorCritic:
    batch = make_batch(draw, shards)
    samples = batch.shares.shape[1]
    return ActorCritic(
        board=make_board(shards),
        batch=batch,
        actor=make_mlp(actor, shards, samples),
        critics=make_mlp(critics, shards, samples),
        actor_adam=make_adam(actor, shards),
        critic_adam=make_adam(critics, shards),
        atoms=None if support is None else make_atoms(support, shards, samples),
        embeddings=make_embeddings(embeddings[0], embeddings[1], shards, samples)
        if embeddings
        else None,
        noise=draw.noise,
        lowest=aligned(shards, samples),
        kept=aligned(shards, max(critics.sizes[-1], actor.sizes[-1]), samples),
        stats=stats,
    )


@kernel
def open_update(parts: ActorCritic, clock: Clock, worker: int, number: int) -> None:
    if worker == LEADER:
        open_stages(parts.board, ACTOR_GRADIENTS if number % clock.policy_delay else STAGES, number)


@kernel
def next_task(parts: ActorCritic, clock: Clock, worker: int, number: int) -> tuple[int, int]:
    """Work on the update until a shard needs gradients. Return its stage and it, or NO_STAGE."""
    while True:
        stage, shard, current = claim(parts.board, worker)
        if stage == NO_STAGE and worker == LEADER:
            with_actor = number % clock.policy_delay == 0
            report(parts.batch, parts.stats if with_actor else parts.stats[:ACTOR_LOSS])
        if stage == CRITIC_SUM:
            sum_gradients(parts.critic_adam, parts.critics.grads, shard)
            sum_embeddings(parts.embeddings, shard)
        elif stage == CRITIC_STEP:
            tau = 0.0 if current % clock.policy_delay else clock.critic_tau
            adam_step(parts.critic_adam, parts.critics, shard, current, tau)
            step_embeddings(parts.embeddings, shard, current, clock.critic_tau)
        elif stage == ACTOR_SUM:
            sum_gradients(parts.actor_adam, parts.actor.grads, shard)
        elif stage == ACTOR_STEP:
            step = current // clock.policy_delay
            adam_step(parts.actor_adam, parts.actor, shard, step, clock.actor_tau)
        else:
            return stage, shard
        finish(parts.board)


@kernel
def draw_shard(parts: ActorCritic, shard: int) -> None:
    gather(parts.batch, shard)
    fetch_shared(parts.actor, shard, False)
    fetch_shared(parts.critics, shard, True)


@kernel
def run_actor(
    parts: ActorCritic, params: np.ndarray, field: int, shard: int
) -> tuple[np.ndarray, np.ndarray]:
    """Show both networks the observations at `field`.

    Return the actor's outputs, and the rows of the critics' input that are for the actions.
    """
    actor, samples = parts.actor, samples_in(parts.batch, shard)
    obs, obs_size = parts.batch.fields[shard, field:], actor.layers[0, 0].n_in
    copy_rows(actor.values[shard], obs, obs_size, samples)
    copy_rows(parts.critics.values[shard], obs, obs_size, samples)
    forward(actor.layers[0], params, actor.values[shard], samples)
    return actor.values[shard, actor.output :], parts.critics.values[shard, obs_size:]


@kernel
def _expected(atoms: Atoms | None, outputs: np.ndarray, shard: int, column: int) -> Vector:
    if atoms is None:
        return load(outputs, (0, column))
    return softmax(atoms.probs[shard], outputs, column, atoms.support)[0]


@kernel
def _keep_lowest(
    parts: ActorCritic, member: int, shard: int, column: int, value: Vector, rows: np.ndarray
) -> None:
    """Keep `value` and `rows` for the samples where no earlier critic was as low."""
    lowest = load(parts.lowest, (shard, column)) if member else value
    store(parts.lowest, (shard, column), where(value < lowest, value, lowest))
    for row in range(len(rows)):
        new = load(rows, (row, column))
        old = load(parts.kept, (shard, row, column)) if member else new
        store(parts.kept, (shard, row, column), where(value < lowest, new, old))


@kernel
def fit_critics(parts: ActorCritic, atoms: Atoms | None, shard: int) -> None:
    """The critics' gradients, once their input has the next actions. `atoms` is `parts.atoms`."""
    batch, critics, at = parts.batch, parts.critics, parts.batch.layout
    fields, samples = batch.fields[shard], samples_in(batch, shard)
    values, deltas = critics.values[shard], critics.deltas[shard]
    outputs = values[critics.output :][: critics.layers[0, -1].n_out]

    embed(parts.embeddings, values, shard, samples)
    for member in range(len(critics.layers)):
        forward(critics.layers[member], critics.target, values, samples)
        for column in range(0, samples, LANES):
            _keep_lowest(
                parts, member, shard, column, _expected(atoms, outputs, shard, column), outputs
            )
    for column in range(0, samples, LANES):
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        if atoms is None:
            next_q = load(parts.lowest, (shard, column))
            store(parts.lowest, (shard, column), reward + discount * next_q)
        else:
            softmax(atoms.probs[shard], parts.kept[shard], column, atoms.support)
            project(atoms, shard, column, reward, discount)

    copy_rows(values, fields[at.obs :], at.next_obs - at.obs, samples)
    embed(parts.embeddings, values, shard, samples)
    loss, q_mean = splat(0.0), splat(0.0)
    for member in range(len(critics.layers)):
        forward(critics.layers[member], critics.params, values, samples)
        for column in range(0, samples, LANES):
            weight, sample = load(batch.weighted, (shard, column)), batch.bounds[shard] + column
            if atoms is None:
                q = load(outputs, (0, column))
                error = q - load(parts.lowest, (shard, column))
                losses = error * error
                store(deltas, (critics.output, column), 2 * weight * error)
            else:
                losses, q = cross_entropy(atoms, shard, column, outputs, column)
                for atom in range(len(outputs)):
                    gradient = load(atoms.probs, (shard, atom, 0))
                    store(deltas, (critics.output + atom, column), weight * gradient)
            store(batch.losses, sample, losses + load(batch.losses, sample) if member else losses)
            loss += weight * losses
            q_mean += load(batch.shares, (shard, column)) * q
        backward(critics.layers[member], critics.params, values, deltas, samples, False)
        parameter_gradients(critics, member, shard, samples)
    batch.stats[shard, CRITIC_LOSS] = total(loss)
    batch.stats[shard, Q_MEAN] = total(q_mean) / len(critics.layers)
    fit_embeddings(parts.embeddings, batch, shard)


@kernel
def judge_actions(parts: ActorCritic, atoms: Atoms | None, members: int, shard: int) -> Vector:
    """Minus the mean of the lowest of the first `members` critics' values, in parts to be summed.

    It leaves that loss's gradient for the actions in `parts.kept`.
    """
    batch, critics, at = parts.batch, parts.critics, parts.batch.layout
    values, deltas, samples = critics.values[shard], critics.deltas[shard], samples_in(batch, shard)
    outputs, slopes = values[critics.output :], deltas[at.action - at.obs : at.next_obs - at.obs]
    fetch_shared(parts.actor, shard, True)
    embed(parts.embeddings, values, shard, samples)
    for member in range(members):
        forward(critics.layers[member], critics.params, values, samples)
        for column in range(0, samples, LANES):
            q, share = _expected(atoms, outputs, shard, column), load(batch.shares, (shard, column))
            if atoms is None:
                store(deltas, (critics.output, column), 0 - share)
            else:
                for atom in range(len(atoms.support)):
                    gradient = load(atoms.probs, (shard, atom, 0)) * (q - atoms.support[atom])
                    store(deltas, (critics.output + atom, column), share * gradient)
                store(outputs, (0, column), q)
        backward(critics.layers[member], critics.params, values, deltas, samples, True)
        add_action_slopes(parts.embeddings, deltas, shard, samples)
        for column in range(0, samples, LANES):
            _keep_lowest(parts, member, shard, column, load(outputs, (0, column)), slopes)
    loss = splat(0.0)
    for column in range(0, samples, LANES):
        loss -= load(batch.shares, (shard, column)) * load(parts.lowest, (shard, column))
    return loss


@kernel
def descend_actor(parts: ActorCritic, shard: int, loss: Vector) -> None:
    """From the gradients of the actor's outputs to those of its parameters."""
    actor, samples = parts.actor, samples_in(parts.batch, shard)
    parts.batch.stats[shard, ACTOR_LOSS] = total(loss)
    backward(
        actor.layers[0], actor.params, actor.values[shard], actor.deltas[shard], samples, False
    )
    parameter_gradients(actor, 0, shard, samples)
