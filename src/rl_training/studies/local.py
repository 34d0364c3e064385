"""Runs in processes of their own, on this machine."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from typing import Any, BinaryIO, cast

from rl_training.machine import usable_cores
from rl_training.run.folder import RunFolder
from rl_training.studies.jobs import Job, Outcome


class WorkerProcess:
    """`path` adds to where modules are found."""

    def __init__(self, config: Any, folder: RunFolder, imports: list[str], path: list[str]) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        order = {"config": config, "folder": str(folder.path), "imports": imports, "path": path}
        with folder.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", "from rl_training.studies.worker import main; main()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"},  # for its log
                # Ctrl-C is for the driver, which tells it to stop. The flag is Windows' way.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._input = cast(BinaryIO, self._process.stdin)
        with contextlib.suppress(OSError):  # its early death shows in the outcome
            self._input.write(json.dumps(order).encode() + b"\n")
        self.outcome: Future[Outcome] = Future()
        threading.Thread(target=self._await_answer, daemon=True).start()

    def _await_answer(self) -> None:
        with self._process as process:
            answer = process.stdout.readline()  # type: ignore[union-attr]
            status = process.wait()
        try:
            self.outcome.set_result(Outcome(**json.loads(answer)))
        except ValueError:
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            self.outcome.set_result(Outcome(f"Its process ended {how}.", killed=True))

    def stop(self) -> None:
        """Ask it to save and end."""
        with contextlib.suppress(OSError, ValueError):  # it has ended already
            self._input.write(b"\n")


class LocalPool:
    def __init__(self, imports: list[str]) -> None:
        self._imports = imports

    def cores(self) -> int:
        return usable_cores()

    def run(self, job: Job, stop: threading.Event) -> Outcome:
        path = [os.path.abspath(entry) for entry in sys.path]
        worker = WorkerProcess(job.written(), job.folder, self._imports, path)
        while not worker.outcome.done():
            if stop.wait(0.02):
                worker.stop()
                break
        return worker.outcome.result()

    def close(self) -> None:
        """There is nothing to let go of."""
