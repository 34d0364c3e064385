"""The environment alone, with random actions that were drawn beforehand."""

import itertools

import gymnasium

from benchmarks.workloads import Watch, Workload


def train(workload: Workload, watch: Watch, threads: int) -> None:
    if workload.num_envs > 1:
        env = watch(gymnasium.make_vec(workload.env_id, workload.num_envs, "vector_entry_point"))
    else:
        env = watch(gymnasium.make(workload.env_id, disable_env_checker=True))
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1000)]
    if workload.num_envs > 1:
        for action in itertools.cycle(actions):
            env.step(action)
    for action in itertools.cycle(map(int, actions)):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
