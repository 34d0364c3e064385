import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks import workloads
from benchmarks.workloads import Workload


def train(workload: Workload, env: gymnasium.Env, threads: int) -> None:
    torch.set_num_threads(threads)
    shared = {
        "policy_kwargs": {"net_arch": list(workload.hidden_sizes)},
        "batch_size": workload.batch_size,
        "buffer_size": workload.buffer_capacity,
        "learning_starts": workloads.LEARNING_STARTS,
        "learning_rate": workloads.LEARNING_RATE,
        "gamma": workloads.GAMMA,
        "train_freq": 1,
        "gradient_steps": 1,
        "device": "cpu",
        "seed": 0,
    }
    if workload.algo == "td3":
        zeros = np.zeros(env.action_space.shape)
        model = TD3("MlpPolicy", env, action_noise=NormalActionNoise(zeros, zeros + 0.1), **shared)
    else:
        model = DQN(
            "MlpPolicy",
            env,
            exploration_initial_eps=workloads.EPSILON,
            exploration_final_eps=workloads.EPSILON,
            target_update_interval=workloads.TARGET_INTERVAL,
            max_grad_norm=workloads.MAX_GRAD_NORM,
            **shared,
        )
    model.learn(10**9)
