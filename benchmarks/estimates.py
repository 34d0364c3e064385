"""`estimate` on pairs of logs and policy, beside the true gain from playing both.

    python -m benchmarks.estimates --seeds 1
    python -m benchmarks.estimates fifth "heater noisy" --seeds 0

Each set of logs gives two policies: `auto`'s, and that of an algorithm with no caution, which can
learn the logs' noise or leave them. A policy is clearly better if its true gain is over four
standard errors, and over 5% of the logged return's size or 1 standard deviation of the returns.
"""

import argparse
import collections
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import print_header, print_row
from benchmarks.offline_evidence import TASKS
from benchmarks.offline_logs import Choice, Control
from rl_training import ManagedAlgorithm

EPISODES = 40


def logged_returns(task: Choice | Control, rng: np.random.Generator) -> np.ndarray:
    logs = task._replace(rows=30_000).columns(rng)
    ends = np.flatnonzero(logs["terminated"] | logs["truncated"])
    return np.diff(np.cumsum(logs["rewards"], dtype=float)[ends], prepend=0)


def policy_returns(task: Choice | Control, model: Any, rng: np.random.Generator) -> np.ndarray:
    if isinstance(task, Control):
        trace = model.trace(EPISODES, seed=10_000)
        return np.bincount(trace["episode"], trace["reward"])
    obs = rng.uniform(-1, 1, (task.length, 10_000 // task.length, task.features))
    steps = enumerate(obs.astype(np.float32))
    return sum(task.pay(x, np.ravel(model.predict(x, episode_start=not at))) for at, x in steps)


def judged(name: str, algo: str, seed: int, updates: int) -> dict[str, Any]:
    task, rng = TASKS[name], np.random.default_rng([seed, 1])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "logs.npz"), **task.columns(np.random.default_rng(seed)))
        keys = {"env": task.make, "total_timesteps": 0} if isinstance(task, Control) else {}
        keys |= {"seed": seed, "threads": 1, "output_dir": folder, "eval_interval": 0}
        if algo != "auto":
            keys["algo_kwargs"] = {"hidden_sizes": [64, 64], "batch_size": 64}
        model = ManagedAlgorithm(algo=algo, dataset=path, offline_updates=updates, **keys)
        model.agent.update(updates)
        found, own = model.estimate(), policy_returns(task, model, rng)
    theirs = logged_returns(task, rng)
    gain, error = (
        own.mean() - theirs.mean(),
        np.hypot(*(x.std() / len(x) ** 0.5 for x in (own, theirs))),
    )
    is_clear = gain > max(4 * error, min(0.05 * abs(theirs.mean()), theirs.std()))
    return found | {"true_gain": gain, "is_clearly_better": bool(is_clear)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[1])
    parser.add_argument("--updates", type=int, default=4_000)
    options, counts = parser.parse_args(), collections.Counter[str]()
    logging.disable(logging.WARNING)
    print_header(["Logs", "Policy", "True gain", "Verdict", "Low", "High", "Coverage"])
    for name in options.tasks:
        actions = TASKS[name]._replace(rows=100).columns(np.random.default_rng(0))["actions"]
        for algo in ("auto", "td3" if actions.dtype.kind == "f" else "dqn"):
            for seed in options.seeds:
                found = judged(name, algo, seed, options.updates)
                gain, verdict = found["true_gain"], found["verdict"]
                figures = (f"{found[key]:.3g}" for key in ("low", "high", "coverage"))
                print_row(
                    [name, algo, f"{gain:.3g}{'*' * found['is_clearly_better']}", verdict, *figures]
                )
                is_covered = np.isfinite(found["low"])
                is_due = found["is_clearly_better"] and is_covered
                facts = {"pairs": True, "not better": gain <= 0, "covered": is_covered}
                facts["wrongly better"] = verdict == "better" and gain <= 0
                facts["wrongly worse"] = verdict == "worse" and gain >= 0
                facts["interval missed"] = not found["low"] <= gain <= found["high"]
                facts["clearly better"] = found["is_clearly_better"]
                facts["clearly better and covered"] = is_due
                facts["of those, called better"] = is_due and verdict == "better"
                counts.update({key: int(fact) for key, fact in facts.items()})
    print(dict(counts))


if __name__ == "__main__":
    main()
