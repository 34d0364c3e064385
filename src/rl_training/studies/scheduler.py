"""Keeping a pool's cores busy with jobs."""

import logging
import queue
import threading
from collections import deque
from pathlib import Path
from typing import Protocol

from rl_training.errors import InputError, describe, require_extra
from rl_training.studies.jobs import Job, Outcome
from rl_training.studies.local import LocalPool

_LOSSES = 5  # of its node or its process, after which a run is given up for now
_RAY_BACKLOG = 128  # cores' worth of runs that wait in Ray's queue, where its autoscaler sees them

_log = logging.getLogger(__name__)


class Pool(Protocol):
    def cores(self) -> int: ...

    def run(self, job: Job, stop: threading.Event) -> Outcome:
        """Train until the run ends or `stop` is set, and leave its files in its folder."""

    def close(self) -> None: ...


class Scheduler:
    """Leaving its `with` block stops the running jobs, and waits until they have saved."""

    def __init__(self, imports: list[str], ray: str | None, workers: int | None) -> None:
        self._pool: Pool = LocalPool(imports)
        self._backlog = 0
        if ray is not None:
            require_extra("--ray", "ray", "ray")
            from rl_training.studies.cluster import RayPool

            self._pool, self._backlog = RayPool(ray, imports, Path.cwd()), _RAY_BACKLOG
        self._workers = workers
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, tuple[threading.Thread, threading.Event]] = {}
        self._ended: queue.SimpleQueue[tuple[Job, Outcome]] = queue.SimpleQueue()

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *exception: object) -> None:
        for _, stop in self._running.values():
            stop.set()
        for thread, _ in self._running.values():
            thread.join()
        self._pool.close()

    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def _has_room(self, threads: int, backlog: int) -> bool:
        if self._workers:
            return len(self._running) < self._workers
        used = sum(job.config.threads or 1 for job in self._running)
        return not used or used + threads <= self._pool.cores() + backlog

    def idle(self) -> bool:
        """Whether another job would start at once, or on Ray be the only one to wait."""
        return not self._waiting and self._has_room(1, min(self._backlog, 1))

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._start_what_fits()

    def cancel(self, job: Job) -> None:
        """The job still ends through `next_ended`."""
        if job in self._running:
            self._running[job][1].set()
        elif job in self._waiting:
            self._waiting.remove(job)
            self._ended.put((job, Outcome("It was cancelled.")))

    def next_ended(self, seconds: float) -> tuple[Job, Outcome] | None:
        self._start_what_fits()
        try:
            job, outcome = self._ended.get(timeout=seconds)
        except queue.Empty:
            return None
        self._running.pop(job, None)
        return job, outcome

    def _start_what_fits(self) -> None:
        while self._waiting and self._has_room(self._waiting[0].config.threads or 1, self._backlog):
            job, stop = self._waiting.popleft(), threading.Event()
            thread = threading.Thread(target=self._run, args=(job, stop), daemon=True)
            thread.start()
            self._running[job] = thread, stop

    def _outlasting_losses(self, job: Job, stop: threading.Event) -> Outcome:
        outcome = self._pool.run(job, stop)
        for _ in range(_LOSSES - 1):
            if not outcome.killed or stop.is_set():
                break
            _log.info("%s goes on from its last checkpoint. %s", job.name, outcome.error)
            outcome = self._pool.run(job, stop)
        return outcome

    def _run(self, job: Job, stop: threading.Event) -> None:
        try:
            outcome = self._outlasting_losses(job, stop)
            if outcome.error is None and job.finished() is None:
                outcome = Outcome("It was stopped before its end.", outcome.warnings)
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else describe(error)
            outcome = Outcome(cause, os_error=isinstance(error, OSError))
        self._ended.put((job, outcome))
