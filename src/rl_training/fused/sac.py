"""The fused twin of `algorithms/sac.py`."""

import math
from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.config.continuous import LOG_STD_RANGE, SACSettings
from rl_training.fused.actor_critic import (
    ACTOR_LOSS,
    CRITIC_GRADIENTS,
    ActorCritic,
    Clock,
    descend_actor,
    draw_shard,
    fit_critics,
    judge_actions,
    next_task,
    open_update,
    run_actor,
)
from rl_training.fused.adam import Adam, adam_step, make_adam, sum_gradients
from rl_training.fused.batch import samples_in
from rl_training.fused.board import LEADER, NO_STAGE, finish
from rl_training.fused.buffers import aligned
from rl_training.fused.crew import Crew
from rl_training.fused.mlp import Mlp, Weights, make_mlp
from rl_training.fused.simd import (
    LANES,
    absolute,
    clip,
    exp,
    load,
    log,
    splat,
    store,
    tanh,
    total,
    where,
)

ENTROPY, TEMPERATURE = ACTOR_LOSS + 1, ACTOR_LOSS + 2

_LOWEST, _HIGHEST = LOG_STD_RANGE
_LOG_2, _HALF_LOG_2_PI = math.log(2), 0.5 * math.log(2 * math.pi)


class Plan(NamedTuple):
    parts: ActorCritic
    clock: Clock
    log_probs: np.ndarray  # (shards, samples)
    temperature: Mlp  # its one parameter is the logarithm
    temperature_adam: Adam
    learn_temperature: bool
    target_entropy: float


@kernel
def _sample(plan: Plan, field: int, noise: np.ndarray, shard: int) -> tuple[np.ndarray, np.ndarray]:
    """`run_actor`, then actions drawn with `noise`, and their `plan.log_probs`."""
    parts, size, first = plan.parts, len(noise), plan.parts.batch.bounds[shard]
    outputs, actions = run_actor(parts, parts.actor.params, field, shard)
    for column in range(0, samples_in(parts.batch, shard), LANES):
        log_probs = splat(0.0)
        for row in range(size):
            log_std = clip(load(outputs, (size + row, column)), _LOWEST, _HIGHEST)
            drawn = load(noise, (row, first + column))
            raw = load(outputs, (row, column)) + exp(log_std) * drawn
            log_slope = 2 * (_LOG_2 - absolute(raw) - log(1 + exp(-2 * absolute(raw))))
            log_probs -= 0.5 * drawn * drawn + log_std + _HALF_LOG_2_PI + log_slope
            store(actions, (row, column), tanh(raw))
        store(plan.log_probs, (shard, column), log_probs)
    return outputs, actions


@kernel
def _critic_gradients(plan: Plan, shard: int) -> None:
    parts, at, fields = plan.parts, plan.parts.batch.layout, plan.parts.batch.fields[shard]
    temperature = math.exp(plan.temperature.params[0])
    draw_shard(parts, shard)
    _sample(plan, at.next_obs, parts.noise[: len(parts.noise) // 2], shard)
    for column in range(0, samples_in(parts.batch, shard), LANES):
        reward, discount = load(fields, (at.reward, column)), load(fields, (at.discount, column))
        soft_reward = reward - discount * temperature * load(plan.log_probs, (shard, column))
        store(fields, (at.reward, column), soft_reward)
    fit_critics(parts, parts.atoms, shard)


@kernel
def _actor_gradients(plan: Plan, shard: int) -> None:
    parts, batch, size = plan.parts, plan.parts.batch, len(plan.parts.noise) // 2
    noise, deltas = parts.noise[size:], parts.actor.deltas[shard, parts.actor.output :]
    temperature = math.exp(plan.temperature.params[0])
    outputs, actions = _sample(plan, batch.layout.obs, noise, shard)
    loss, entropy = judge_actions(parts, parts.atoms, len(parts.critics.layers), shard), splat(0.0)
    for column in range(0, samples_in(batch, shard), LANES):
        share = load(batch.shares, (shard, column))
        entropy -= share * load(plan.log_probs, (shard, column))
        for row in range(size):
            action, slope = load(actions, (row, column)), load(parts.kept, (shard, row, column))
            of_raw = slope * (1 - action * action) + share * temperature * 2 * action
            store(deltas, (row, column), of_raw)
            log_std = load(outputs, (size + row, column))
            spread = exp(log_std) * load(noise, (row, batch.bounds[shard] + column))
            inside = clip(log_std, _LOWEST, _HIGHEST) == log_std
            store(
                deltas,
                (size + row, column),
                where(inside, of_raw * spread - share * temperature, 0.0),
            )
    batch.stats[shard, ENTROPY] = total(entropy)
    batch.stats[shard, TEMPERATURE] = 0.0 if shard else temperature
    descend_actor(parts, shard, loss - temperature * entropy)


@Entry
def update(plan: Plan, worker: int, number: int) -> None:
    open_update(plan.parts, plan.clock, worker, number)
    while True:
        stage, shard = next_task(plan.parts, plan.clock, worker, number)
        if stage == NO_STAGE:
            break
        if stage == CRITIC_GRADIENTS:
            _critic_gradients(plan, shard)
        else:
            _actor_gradients(plan, shard)
        finish(plan.parts.board)
    if worker == LEADER and plan.learn_temperature and number % plan.clock.policy_delay == 0:
        plan.temperature.grads[0, 0] = plan.parts.stats[ENTROPY] - plan.target_entropy
        sum_gradients(plan.temperature_adam, plan.temperature.grads, 0)
        adam_step(
            plan.temperature_adam, plan.temperature, 0, number // plan.clock.policy_delay, 0.0
        )


def make_update(
    settings: SACSettings, parts: ActorCritic, temperature: Weights, target_entropy: float
) -> Crew:
    plan = Plan(
        parts=parts,
        clock=Clock(settings.policy_delay, settings.tau, 0.0),
        log_probs=aligned(*parts.lowest.shape),
        temperature=make_mlp(temperature, 1, 1),
        temperature_adam=make_adam(temperature, 1),
        learn_temperature=settings.learn_temperature,
        target_entropy=target_entropy,
    )
    return Crew(update, plan, parts.board)
