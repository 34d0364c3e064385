import itertools

import gymnasium

from benchmarks.libraries.managed import settings_for
from benchmarks.workloads import Watch, Workload
from rl_training import C51Agent, DQNAgent, SACAgent, TD3Agent, TrainConfig
from rl_training.envs.factory import EnvMaker, with_environment_resolved


def train(workload: Workload, watch: Watch, threads: int) -> None:
    settings = {"seed": 0, "device": "cpu", "precision": "float32", "threads": threads or None}
    settings |= settings_for(workload)
    if workload.num_envs > 1:
        envs = watch(gymnasium.make_vec(workload.env_id, workload.num_envs, "vector_entry_point"))
        agent = DQNAgent(envs.single_observation_space, envs.single_action_space.n, **settings)
        chosen = agent.start_batch(envs.reset(seed=0)[0])
        while True:
            states, rewards, terminated, truncated, _ = envs.step(chosen)
            chosen = agent.step_batch(rewards, states, terminated, truncated=truncated)
    config = TrainConfig(algo=workload.algo, env_id=workload.env_id)
    env = watch(EnvMaker(with_environment_resolved(config, may_import=False))())
    observations, actions = env.observation_space, env.action_space
    if workload.continuous:
        bounds = {"action_low": actions.low, "action_high": actions.high}
        kind = TD3Agent if workload.algo == "td3" else SACAgent
        agent = kind(observations.shape, len(actions.low), **bounds, **settings)
    else:
        agent = (C51Agent if workload.algo == "c51" else DQNAgent)(
            observations, actions.n, **settings
        )
    for episode in itertools.count():
        action = agent.start(env.reset(seed=episode)[0])
        while True:
            state, reward, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                agent.end(reward) if terminated else agent.truncate(reward, state)
                break
            action = agent.step(reward, state)
