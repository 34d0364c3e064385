import stable_baselines3
import torch

from benchmarks.libraries.baselines import learn
from benchmarks.workloads import Watch, Workload


def train(workload: Workload, watch: Watch, threads: int) -> None:
    torch.set_num_threads(threads)
    learn(stable_baselines3, workload, watch, cnn={})
