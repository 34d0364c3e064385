import importlib
from typing import Any

import gymnasium
import torch
from tianshou.algorithm.modelfree.c51 import C51, C51Policy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from benchmarks import workloads
from benchmarks.workloads import Watch, Workload


class MinAtarNet(torch.nn.Module):
    def __init__(self, channels: int, hidden_size: int, actions: int) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(channels, 16, 3),
            torch.nn.ReLU(),
            torch.nn.Flatten(),
            torch.nn.Linear(16 * 8 * 8, hidden_size),
            torch.nn.ReLU(),
            torch.nn.Linear(hidden_size, actions * 51),
        )

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, Any]:
        images = torch.as_tensor(obs, dtype=torch.float32).permute(0, 3, 1, 2)
        return self.layers(images).unflatten(1, (-1, 51)).softmax(-1), state


def train(workload: Workload, watch: Watch, threads: int) -> None:
    torch.set_num_threads(threads)
    if workload.encoder == "small":
        importlib.import_module("minatar.gym").register_envs()
    env = watch(gymnasium.make(workload.env_id))
    shape, actions = env.observation_space.shape, env.action_space.n
    if workload.encoder == "small":
        network = MinAtarNet(shape[-1], *workload.hidden_sizes, actions)
    else:
        sizes = {
            "state_shape": shape,
            "action_shape": actions,
            "hidden_sizes": workload.hidden_sizes,
        }
        network = Net(**sizes, softmax=True, num_atoms=51)
    algorithm = C51(
        policy=C51Policy(
            network, env.action_space, v_min=0, v_max=100, eps_training=workloads.EPSILON
        ),
        optim=AdamOptimizerFactory(lr=workloads.LEARNING_RATE),
        gamma=workloads.GAMMA,
        n_step_return_horizon=workload.n_step,
        target_update_freq=workloads.TARGET_INTERVAL,
    )
    replay = VectorReplayBuffer(workloads.BUFFER_CAPACITY, 1)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), replay, exploration_noise=True)
    collector.reset()
    collector.collect(n_step=workloads.LEARNING_STARTS, random=True)
    algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            epoch_num_steps=10**9,
            collection_step_num_env_steps=1,
            update_step_num_gradient_steps_per_sample=1,
            batch_size=workload.batch_size,
            verbose=False,
            show_progress=False,
        )
    )
