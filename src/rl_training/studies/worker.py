"""The process that trains one run of a study.

It reads its order as a line of JSON, and answers with one. It saves a checkpoint and ends when
more input comes, which means stop, or when its input closes, which means that the driver has died.
"""

import json
import logging
import os
import platform
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

from rl_training.config.train import TrainConfig
from rl_training.envs.factory import import_module
from rl_training.errors import InputError, TrainingError, TrainingWarning, describe
from rl_training.machine import collect_garbage_less, peak_memory
from rl_training.run.folder import RunFolder

_SECONDS_TO_SAVE = 120  # after that, a run that was told to stop is taken to hang


def _take_pipes() -> tuple[int, int]:
    """The driver's input and output move out of reach of the user's code, whose prints are logged.

    On Windows, a read that waits on the standard input would hold up every DLL that looks at it.
    """
    orders, answers = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return orders, answers


def _stop_on_input(orders: int, runs: list[Any]) -> None:
    os.read(orders, 1)
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while time.monotonic() < deadline:
        for run in runs:
            run.stop()
        time.sleep(0.02)
    os._exit(1)


def _train(order: dict[str, Any], runs: list[Any]) -> None:
    from rl_training.run.run import Run  # after the pipes are safe from what torch may print

    sys.path += [path for path in order["path"] if path not in sys.path]
    for module in order["imports"]:
        import_module(module)
    config, folder = TrainConfig(**order["config"]), RunFolder(Path(order["folder"]))
    with folder.writing(patience=_SECONDS_TO_SAVE):
        pass  # a killed driver's worker may still be saving
    runs.append(run := Run.start(config, folder.path))
    print(f"From step {run.state.agent.total_steps:,}, on {platform.node()}.", file=sys.stderr)
    run.finish(config.total_timesteps)


def main() -> None:
    collect_garbage_less()
    orders, answers = _take_pipes()
    with open(orders, "rb", buffering=0, closefd=False) as unbuffered:  # nothing past the line
        order, answer = json.loads(unbuffered.readline()), os.fdopen(answers, "w")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rl_training").setLevel(logging.INFO)
    runs: list[Any] = []
    error, os_error = None, False
    threading.Thread(target=_stop_on_input, args=(orders, runs), daemon=True).start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrainingWarning)
        try:
            _train(order, runs)
        except Exception as fault:
            traceback.print_exc()
            error = str(fault) if isinstance(fault, InputError | TrainingError) else describe(fault)
            os_error = isinstance(fault.__cause__ or fault, OSError)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    if peak := peak_memory():
        print(f"Peak memory: {peak / 1e9:.2f} GB.", file=sys.stderr)
    ours = [str(warning.message) for warning in caught if warning.category is TrainingWarning]
    outcome = {"error": error, "warnings": ours, "os_error": os_error}
    print(json.dumps(outcome), file=answer, flush=True)
