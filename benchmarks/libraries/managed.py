import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.workloads import Watch, Workload
from rl_training import Callback, ManagedAlgorithm
from rl_training.envs import register_wrapper
from rl_training.experiment.registry import get_algorithm_spec, register_algorithm


def huber_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    return nn.functional.huber_loss(q, rewards + discounts * next_q, reduction="none")


def registered_algo(workload: Workload) -> str:
    """The name of the workload's algorithm, registered first if it is not built in."""
    if workload.own_loss:
        register_algorithm(get_algorithm_spec(workload.algo).derive("huber", loss_fn=huber_loss))
        return "huber"
    if workload.subclass:
        spec = get_algorithm_spec(workload.algo)
        learner = type("Empty", (spec.learner_class(),), {"__module__": __name__})
        register_algorithm(dataclasses.replace(spec, name="subclass", learner=learner))
        return "subclass"
    if workload.algo in workloads.EXAMPLES:
        sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
        importlib.import_module(workload.algo)
    return workload.algo


def settings_for(workload: Workload) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "hidden_sizes": workload.hidden_sizes,
        "batch_size": workload.batch_size,
        "n_step": workload.n_step,
        "buffer_capacity": workload.buffer_capacity,
        "learning_starts": workloads.LEARNING_STARTS,
        "learning_rate": workloads.LEARNING_RATE,
        "gamma": workloads.GAMMA,
        "train_frequency": workload.train_frequency,
        "max_grad_norm": workloads.MAX_GRAD_NORM if workload.algo == "dqn" else None,
        "encoder": workload.encoder,
    }
    if not workload.continuous:
        settings["target_update_interval"] = workloads.TARGET_INTERVAL
        if workload.algo != "discrete_sac":  # which draws from its policy
            settings |= {"epsilon_start": workloads.EPSILON, "epsilon_end": workloads.EPSILON}
    if workload.sequence_length:
        settings |= {"recurrent": "lstm", "sequence_length": workload.sequence_length}
        settings["burn_in"] = workload.burn_in
    if workload.algo == "c51":  # Tianshou's C51 always ranks actions by the online network
        settings |= {"n_atom": 51, "v_min": 0, "v_max": 100, "double": True}
    return settings


def environment_for(workload: Workload) -> dict[str, Any]:
    if workload.tensor:
        return {"env_id": f"Tensor/{workload.env_id}", "num_envs": workload.num_envs}
    vector = {"vectorized": True, "num_envs": workload.num_envs} if workload.num_envs > 1 else {}
    return {"env_id": workload.env_id, **vector}


class _Counting(Callback):
    """A compiled environment cannot be wrapped, so each line of metrics reports its steps."""

    def __init__(self, stopwatch: Any) -> None:
        self._stopwatch, self._steps = stopwatch, 0

    def on_log(self, model: Any, metrics: dict[str, float]) -> None:
        before, self._steps = self._steps, int(metrics["total_steps"])
        self._stopwatch.count(self._steps - before)


def train(workload: Workload, watch: Watch, threads: int, **keys: Any) -> None:
    register_wrapper("Stopwatch", watch)
    ManagedAlgorithm(
        algo=registered_algo(workload),
        **environment_for(workload),
        wrappers=[] if workload.tensor else ["Stopwatch"],
        device="cpu",
        threads=threads or None,
        total_timesteps=10**9,
        eval_interval=0,
        algo_kwargs=settings_for(workload),
        **keys,
    ).learn(callbacks=_Counting(watch) if workload.tensor else None)
