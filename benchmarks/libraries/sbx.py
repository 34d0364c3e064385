import sbx

from benchmarks.libraries.baselines import learn
from benchmarks.workloads import Watch, Workload


def train(workload: Workload, watch: Watch, threads: int) -> None:
    learn(sbx, workload, watch, cnn={"net_arch": list(workload.hidden_sizes)})
