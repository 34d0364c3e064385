from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Watch, Workload
from rl_training import ManagedAlgorithm
from rl_training.envs import register_wrapper


def settings_for(workload: Workload) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "hidden_sizes": workload.hidden_sizes,
        "batch_size": workload.batch_size,
        "n_step": workload.n_step,
        "buffer_capacity": workloads.BUFFER_CAPACITY,
        "learning_starts": workloads.LEARNING_STARTS,
        "learning_rate": workloads.LEARNING_RATE,
        "gamma": workloads.GAMMA,
        "train_frequency": workload.train_frequency,
        "max_grad_norm": workloads.MAX_GRAD_NORM if workload.algo == "dqn" else None,
    }
    if not workload.continuous:
        settings |= {"epsilon_start": workloads.EPSILON, "epsilon_end": workloads.EPSILON}
        settings |= {
            "target_update_interval": workloads.TARGET_INTERVAL,
            "encoder": workload.encoder,
        }
    if workload.algo == "c51":  # Tianshou's C51 always ranks actions by the online network
        settings |= {"n_atom": 51, "v_min": 0, "v_max": 100, "double": True}
    return settings


def train(workload: Workload, watch: Watch, threads: int) -> None:
    register_wrapper("Stopwatch", watch)
    ManagedAlgorithm(
        algo=workload.algo,
        env_id=workload.env_id,
        wrappers=["Stopwatch"],
        device="cpu",
        threads=threads or None,
        total_timesteps=10**9,
        eval_interval=0,
        algo_kwargs=settings_for(workload),
    ).learn()
