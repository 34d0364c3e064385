from typing import Any

import jax
import rejax

from benchmarks import workloads
from benchmarks.workloads import Workload

_ROUNDS = 200  # in each call of compiled code


def train(workload: Workload, stopwatch: Any, threads: int) -> None:
    """It steps its own copy of the environment, written in JAX."""
    relu, epsilon = {"activation": "relu"}, workloads.EPSILON
    settings: dict[str, Any] = {"polyak": 0.995}
    if workload.algo == "dqn":
        settings = {"agent_kwargs": relu, "eps_start": epsilon, "eps_end": epsilon, "ddqn": False}
        settings |= {"polyak": 0.0, "target_update_freq": workloads.TARGET_INTERVAL}
        settings["max_grad_norm"] = workloads.MAX_GRAD_NORM
    elif workload.algo == "td3":
        settings |= {"actor_kwargs": relu, "critic_kwargs": dict(relu)}
    assert workload.hidden_sizes == (64, 64)  # which its DQN and TD3 always have
    algorithm = getattr(rejax, workload.algo.upper()).create(
        env=workload.env_id,
        num_envs=workload.num_envs,
        buffer_size=workload.buffer_capacity,
        fill_buffer=workloads.LEARNING_STARTS,
        batch_size=workload.batch_size,
        learning_rate=workloads.LEARNING_RATE,
        gamma=workloads.GAMMA,
        **settings,
    )

    def rounds(state: Any) -> Any:
        return jax.lax.fori_loop(0, _ROUNDS, lambda _, s: algorithm.train_iteration(s), state)

    state, steps, run = algorithm.init_state(jax.random.PRNGKey(0)), 0, jax.jit(rounds)
    while True:
        state = run(state)
        before, steps = steps, int(state.global_step)
        stopwatch.count(steps - before)
