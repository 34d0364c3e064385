import gymnasium
import torch
from tianshou.algorithm.modelfree.c51 import C51, C51Policy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from benchmarks import workloads
from benchmarks.workloads import Workload


def train(workload: Workload, env: gymnasium.Env, threads: int) -> None:
    torch.set_num_threads(threads)
    network = Net(
        state_shape=env.observation_space.shape,
        action_shape=env.action_space.n,
        hidden_sizes=workload.hidden_sizes,
        softmax=True,
        num_atoms=51,
    )
    algorithm = C51(
        policy=C51Policy(
            network, env.action_space, v_min=0, v_max=100, eps_training=workloads.EPSILON
        ),
        optim=AdamOptimizerFactory(lr=workloads.LEARNING_RATE),
        gamma=workloads.GAMMA,
        n_step_return_horizon=workload.n_step,
        target_update_freq=workloads.TARGET_INTERVAL,
    )
    replay = VectorReplayBuffer(workload.buffer_capacity, 1)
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
