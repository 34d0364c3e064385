"""Kill runs with SIGKILL, resume them, and compare each with a run that was never killed."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import safetensors.numpy

from rl_training.cli.app import app
from rl_training.experiment.registry import get_algorithm_spec, list_algorithms

TASKS = [
    (algo, env_id)
    for algo in list_algorithms()
    for env_id in (
        ("Pendulum-v1", "HalfCheetah-v5")
        if get_algorithm_spec(algo).settings.continuous
        else ("CartPole-v1",)
    )
]
VECTOR = 64  # from this many environments on, they are the id's own vector environment
_TIMES = ("steps_per_second", "time_elapsed")

# Children are forked from a process that has imported torch, which saves seconds on every start.
if sys.platform == "win32":
    _processes = multiprocessing.get_context("spawn")
else:
    _processes = multiprocessing.get_context("forkserver")
    _processes.set_forkserver_preload(["rl_training.run.run", "torch._dynamo"])


def _command(arguments: list[str], log: Path) -> None:
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    app(arguments)


def outcome(folder: Path) -> tuple[list, list]:
    """Every array of the latest and the best checkpoint, and the metrics without their times."""
    arrays = [
        {name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()}
        for path in (folder / "checkpoints" / f"{stem}.safetensors" for stem in ("latest", "best"))
    ]
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for line, name in itertools.product(lines, _TIMES):
        del line["metrics"][name]
    return arrays, lines


def _lines(folder: Path) -> int:
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def _writing(folder: Path) -> bool:
    return any(name.startswith(".partial") for name in os.listdir(folder / "checkpoints"))


def trial(
    algo: str, env_id: str, backend: str, num_envs: int, kills: int, rng: random.Random, *more: str
) -> Counter[str]:
    """Count the kills that landed, those during a write, and the runs that came out different.

    `more` are further settings, as `key=value`.
    """
    steps, lines = 400 * (kills + 1), 8 * (kills + 1)
    settings = {"backend": backend, "num_envs": num_envs, "device": "cpu", "eval_episodes": 1}
    settings |= {"total_timesteps": steps, "log_interval": steps // lines, "eval_interval": 400}
    settings |= {"checkpoint_interval": 70, "stop_return": "null"}
    if num_envs >= VECTOR:
        settings["vectorized"] = True
    small = {"learning_starts": 100, "buffer_capacity": 500, "hidden_sizes": [32], "batch_size": 32}
    settings |= {f"algo_kwargs.{key}": value for key, value in small.items()}
    train = ["train", algo, env_id, *(f"--set={key}={value}" for key, value in settings.items())]
    train += [f"--set={assignment}" for assignment in more]
    resume = ["resume", *[f"--import={env_id.partition(':')[0]}"] * (":" in env_id)]
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken, log = (Path(scratch, name) for name in ("whole", "broken", "log"))

        def start(arguments: list[str]) -> multiprocessing.Process:
            process = _processes.Process(target=_command, args=(arguments, log))
            process.start()
            return process

        start([*train, "--run-dir", str(whole)]).join()
        again = [*train, "--run-dir", str(broken)]
        for kill, line in enumerate(sorted(rng.sample(range(1, lines - 4), kills))):
            process, due = start(again), max(line, _lines(broken) + 1)
            while process.is_alive() and _lines(broken) < due:
                time.sleep(0.0005)
            if kill % 2:
                time.sleep(rng.uniform(0, 0.005))
            else:
                while process.is_alive() and not _writing(broken):
                    pass
            process.kill()
            process.join()
            tally.update(kills=int(process.exitcode < 0), during_a_write=int(_writing(broken)))
            again = rng.choice([again, [*resume, "--checkpoint", str(broken)]])
        process = start(again)
        process.join()
        if process.exitcode or outcome(whole) != outcome(broken):
            tally["different"] += 1
            print(log.read_text(), file=sys.stderr)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4, help="for each run")
    options, rng, total = parser.parse_args(), random.Random(0), Counter(different=0)
    cases = [*itertools.product(TASKS, ("fused", "torch"), (1, 3))]
    for task, backend, num_envs in [*cases, (("dqn", "CartPole-v1"), "fused", 256)]:
        tally = trial(*task, backend, num_envs, options.kills, rng)
        print(*task, backend, f"num_envs={num_envs}", dict(tally), flush=True)
        total.update(tally)
    print("All runs:", dict(total))
    sys.exit(total["different"] > 0)


if __name__ == "__main__":
    main()
