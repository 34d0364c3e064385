"""What the check against torch adds to a user's first update, in seconds of CPU time.

Each learner makes its first update in new processes, with the check and without it in turn. The
kernels are cached by then. "In the check" is timed around the check itself, so it varies less than
the difference of the two columns before it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PIXELS = {"batch_size": 32, "hidden_sizes": [512]}
SMALL, LARGE = {"hidden_sizes": [64, 64]}, {"hidden_sizes": [256, 256], "batch_size": 256}
# The algorithm, the environment and the settings. A built-in one gets a loss from outside.
LEARNERS = {
    "DQN, 64x64": ("dqn", "CartPole-v1", SMALL),
    "Discrete SAC, 64x64": ("discrete_sac", "CartPole-v1", SMALL),
    "TQC, 256x256": ("tqc", "Pendulum-v1", LARGE),
    "CrossQ, 256x256": ("crossq", "Pendulum-v1", LARGE),
    "LSTM DQN": ("dqn", "CartPole-v1", SMALL | {"recurrent": "lstm", "batch_size": 32}),
    "SAC, Nature CNN": ("sac", "MovingDot", PIXELS),
    "SAC, IMPALA": ("sac", "MovingDot", PIXELS | {"encoder": "impala"}),
}


def first_update(name: str, checked: bool) -> dict[str, float]:
    from benchmarks.moving_dot import MovingDot
    from rl_training import ManagedAlgorithm
    from rl_training.algorithms import dqn_loss, sac_loss
    from rl_training.compiler import function
    from rl_training.experiment.registry import get_algorithm_spec, register_algorithm

    algo, env, settings = LEARNERS[name]
    if algo in ("dqn", "sac"):
        spec = get_algorithm_spec(algo)
        loss = dqn_loss if algo == "dqn" else sac_loss
        register_algorithm(spec.derive(algo := "own", loss_fn=lambda *terms: 2 * loss(*terms)))
    else:
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        __import__(algo)
    run_checked, inside = function.run_checked, []

    def timed(program: Any, recording: Any, *rest: Any) -> None:
        def apart() -> None:
            start = time.process_time()
            program()
            inside.append(start - time.process_time())

        if not checked:
            recording.roll_back()
            return program()
        start = time.process_time()
        run_checked(apart, recording, *rest)
        inside.append(time.process_time() - start)

    function.run_checked = timed
    with tempfile.TemporaryDirectory() as folder:
        task = {"env": MovingDot} if env == "MovingDot" else {"env_id": env}
        fields = {"backend": "fused", "threads": 1, "eval_interval": 0, "output_dir": folder}
        settings = settings | {"learning_starts": 1000, "buffer_capacity": 1000}
        model = ManagedAlgorithm(algo=algo, algo_kwargs=settings, seed=0, **task, **fields)
        model.learn(300)
        inside.clear()
        start = time.process_time()
        model.agent.update(1)
        return {"update": time.process_time() - start, "check": sum(inside)}


def measure(name: str, checked: bool) -> dict[str, float]:
    command = [sys.executable, "-m", __spec__.name, "--one", name, *["--unchecked"] * (not checked)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parser.add_argument("--unchecked", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(first_update(options.one, not options.unchecked)))
        return
    print("| Learner | Without the check (s) | With it (s) | In the check (s) |\n|---|---|---|---|")
    for name in options.learners:
        measure(name, False)
        runs = [(measure(name, False), measure(name, True)) for _ in range(options.repeats)]
        rows = [(plain["update"], held["update"], held["check"]) for plain, held in runs]
        medians = (f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True))
        print("|", " | ".join([name, *medians]), "|", flush=True)


if __name__ == "__main__":
    main()
