import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rl_training.experiment.registry import get_algorithm_spec, list_algorithms
from rl_training.storage.file import read_checkpoint
from rl_training.storage.tree import read
from tests.processes import ROOT, python  # noqa: F401 (most tests take them from here)

ALGORITHMS = list_algorithms()
BACKENDS = ["fused", "torch"]
TIMES = {"steps_per_second", "time_elapsed"}
SENDS_SIGNALS = pytest.mark.skipif(sys.platform == "win32", reason="signals another process")


def is_continuous(algo):
    return get_algorithm_spec(algo).settings.continuous


def has_setting(algo, name):
    return name in get_algorithm_spec(algo).settings.model_fields


def parameters(model_or_agent):
    """Every network's parameters, targets included, as bytes."""
    networks = getattr(model_or_agent, "agent", model_or_agent).networks
    return {
        name: b"".join(p.detach().numpy().tobytes() for p in module.parameters())
        for name, module in networks.items()
    }


def stored_arrays(path):
    """Every array of a checkpoint as bytes: networks, optimizers, replay, queues and episodes."""

    def arrays(node, name):
        if isinstance(node, dict | list):
            for key, item in node.items() if isinstance(node, dict) else enumerate(node):
                yield from arrays(item, f"{name}/{key}")
        elif hasattr(node, "dtype"):
            yield name[1:], read(node, node.shape, node.dtype).tobytes()

    return dict(arrays(read_checkpoint(Path(path)).tree, ""))


def stored(agent):
    """An agent's replay, oldest first while it is not full."""
    replay, size = agent.replay, len(agent.replay)
    replay.open()
    names = ("obs", "actions", "rewards", "next_obs", "terminated", "discounts")
    found = {name: np.array(getattr(replay.fields, name)[:size]) for name in names}
    found["actions"] = found["actions"] if agent.actions.continuous else found["actions"][:, 0]
    found["dones"] = found.pop("terminated")
    return found


def append_metrics(folder, step, metrics):
    with folder.metrics.open("a") as file:
        print(json.dumps({"step": step, "metrics": metrics}), file=file)


def metric_lines(run_dir):
    """(step, metrics) for each line, times aside."""
    lines = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text().splitlines())
    return [
        (line["step"], {k: v for k, v in line["metrics"].items() if k not in TIMES})
        for line in lines
    ]


def same_run(folder, other):
    """Whether two run folders hold the same checkpoints and metrics, bit for bit."""

    def content(path):
        names = ("latest", "best")
        return [
            stored_arrays(Path(path, f"checkpoints/{n}.safetensors")) for n in names
        ], metric_lines(path)

    return content(folder) == content(other)


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
