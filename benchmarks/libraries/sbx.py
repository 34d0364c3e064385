import os

from benchmarks.workloads import Watch, Workload


def train(workload: Workload, watch: Watch, threads: int) -> None:
    if threads == 1:  # XLA reads this when JAX is imported, and otherwise uses every core
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import sbx

    from benchmarks.libraries.baselines import learn

    learn(sbx, workload, watch, cnn={"net_arch": list(workload.hidden_sizes)})
