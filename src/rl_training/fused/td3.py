"""The fused twin of `algorithms/td3.py`."""

from typing import NamedTuple

from rl_training.compiling import Entry, kernel
from rl_training.config.continuous import DDPGSettings, TD3Settings
from rl_training.fused.actor_critic import (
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
from rl_training.fused.batch import samples_in
from rl_training.fused.board import NO_STAGE, finish
from rl_training.fused.crew import Crew
from rl_training.fused.simd import (
    LANES,
    clip,
    load,
    store,
    tanh,
)


class Plan(NamedTuple):
    parts: ActorCritic
    clock: Clock
    target_noise_std: float
    target_noise_clip: float


@kernel
def _critic_gradients(plan: Plan, shard: int) -> None:
    parts, batch, limit = plan.parts, plan.parts.batch, plan.target_noise_clip
    draw_shard(parts, shard)
    outputs, next_actions = run_actor(parts, parts.actor.target, batch.layout.next_obs, shard)
    for row in range(parts.actor.layers[0, -1].n_out):
        for column in range(0, samples_in(batch, shard), LANES):
            action = tanh(load(outputs, (row, column)))
            if len(parts.noise):
                noise = load(parts.noise, (row, batch.bounds[shard] + column))
                action = clip(
                    action + clip(noise * plan.target_noise_std, -limit, limit), -1.0, 1.0
                )
            store(next_actions, (row, column), action)
    fit_critics(parts, parts.atoms, shard)


@kernel
def _actor_gradients(plan: Plan, shard: int) -> None:
    parts, actor, samples = plan.parts, plan.parts.actor, samples_in(plan.parts.batch, shard)
    outputs, actions = run_actor(parts, actor.params, parts.batch.layout.obs, shard)
    for row in range(actor.layers[0, -1].n_out):
        for column in range(0, samples, LANES):
            store(actions, (row, column), tanh(load(outputs, (row, column))))
    loss = judge_actions(parts, parts.atoms, 1, shard)
    for row in range(actor.layers[0, -1].n_out):
        for column in range(0, samples, LANES):
            action, slope = load(actions, (row, column)), load(parts.kept, (shard, row, column))
            store(actor.deltas, (shard, actor.output + row, column), slope * (1 - action * action))
    descend_actor(parts, shard, loss)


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


def make_update(settings: TD3Settings | DDPGSettings, parts: ActorCritic) -> Crew:
    clock = Clock(settings.policy_delay, settings.tau, settings.tau)
    plan = Plan(parts, clock, settings.target_noise_std, settings.target_noise_clip)
    return Crew(update, plan, parts.board)
