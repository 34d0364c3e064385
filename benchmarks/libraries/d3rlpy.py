"""d3rlpy's updates a second: ALGO FILE UPDATES THREADS [SEED POLICY_FILE].

It makes UPDATES twice, and times the second lot.
"""

import sys
import time

import d3rlpy
import numpy as np
import torch

if __name__ == "__main__":
    algo, path, updates, threads, *keeping = sys.argv[1:]
    d3rlpy.seed(int(keeping[0]) if keeping else 0)
    torch.set_num_threads(int(threads))
    with np.load(path) as logs:
        columns = (logs[name] for name in ("obs", "actions", "rewards", "terminated", "truncated"))
        dataset = d3rlpy.dataset.MDPDataset(*columns)
    kind = d3rlpy.algos.TD3PlusBCConfig if algo == "td3_bc" else d3rlpy.algos.IQLConfig
    learner = kind(observation_scaler=d3rlpy.preprocessing.StandardObservationScaler()).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    epochs = learner.fitter(dataset, 2 * int(updates), int(updates), **quiet)
    next(epochs)
    start = time.perf_counter()
    next(epochs)
    speed = int(updates) / (time.perf_counter() - start)
    if keeping:
        learner.save_policy(keeping[1])
    print(speed)
