"""SB3 has no setting for bfloat16, so its updates are put under torch's autocast."""

import stable_baselines3
import torch

from benchmarks.libraries import sb3
from benchmarks.workloads import Watch, Workload


def train(workload: Workload, watch: Watch, threads: int) -> None:
    kind = getattr(stable_baselines3, workload.algo.upper())
    # Kept copies of the weights would miss the optimizer steps that come inside one update.
    kind.train = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(kind.train)
    sb3.train(workload, watch, threads)
