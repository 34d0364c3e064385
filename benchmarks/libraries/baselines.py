"""SB3 and SBX share an interface."""

from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from benchmarks import workloads
from benchmarks.workloads import Watch, Workload


def learn(library: ModuleType, workload: Workload, watch: Watch, cnn: dict[str, Any]) -> None:
    """`cnn` is the `policy_kwargs` that give the Nature CNN."""
    own: dict[str, Any] = {}
    if workload.encoder == "nature" and not workload.continuous:
        raw = gymnasium.make(f"ale_py:{workload.env_id}")
        policy, env = "CnnPolicy", VecFrameStack(DummyVecEnv([lambda: watch(AtariWrapper(raw))]), 4)
    else:
        policy = "CnnPolicy" if workload.encoder == "nature" else "MlpPolicy"
        env = watch(gymnasium.make(workload.env_id))
    if workload.algo == "td3":
        zeros = np.zeros(env.action_space.shape)
        own["action_noise"] = NormalActionNoise(zeros, zeros + 0.1)
    elif not workload.continuous:
        own["exploration_initial_eps"] = own["exploration_final_eps"] = workloads.EPSILON
        own["target_update_interval"] = workloads.TARGET_INTERVAL
    getattr(library, workload.algo.upper())(
        policy,
        env,
        policy_kwargs={"net_arch": list(workload.hidden_sizes)} if policy == "MlpPolicy" else cnn,
        batch_size=workload.batch_size,
        buffer_size=workload.buffer_capacity,
        learning_starts=workloads.LEARNING_STARTS,
        learning_rate=workloads.LEARNING_RATE,
        gamma=workloads.GAMMA,
        train_freq=workload.train_frequency,
        gradient_steps=1,
        device="cpu",
        seed=0,
        **own,
    ).learn(10**9)
