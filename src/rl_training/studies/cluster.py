"""Runs on a Ray cluster. The study's folder is on the driver's disk, and on no other."""

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import Any

import ray

from rl_training.cluster import connect, own_sources
from rl_training.errors import describe
from rl_training.run.folder import RunFolder, TensorBoardLog
from rl_training.storage.atomic import replacing
from rl_training.studies.jobs import Job, Outcome
from rl_training.studies.node import CODE, PIECE, RUN, Node, travelling

_SYNC_SECONDS, _LONGEST_SYNC_SECONDS = 0.3, 30.0

_log = logging.getLogger(__name__)


class RayPool:
    """The user's modules under `root` are sent along. All else must be installed on the nodes."""

    def __init__(self, address: str, imports: list[str], root: Path) -> None:
        self._imports, self._sources = imports, own_sources(root)
        connect(address)
        self._node: Any = ray.remote(Node)
        self._said: dict[str, Job] = {}
        _log.info("The Ray cluster has %d cores.", self.cores())

    def cores(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def close(self) -> None:
        ray.shutdown()

    def run(self, job: Job, stop: threading.Event) -> Outcome:
        cpus, gpus = job.config.threads or 1, int(job.config.device.startswith("cuda"))
        self._remark_on(job, {"CPU": cpus, "GPU": gpus})
        node = self._node.options(num_cpus=cpus, num_gpus=gpus).remote(has_gpu=bool(gpus))
        try:
            placed = node.changes.remote()
            while not ray.wait([placed], timeout=_SYNC_SECONDS)[0]:
                if stop.is_set():
                    return Outcome()
            with job.folder.writing():
                outcome = self._run_on(node, job, stop)
                if job.config.tensorboard:
                    TensorBoardLog(job.folder).close()
            return outcome
        except ray.exceptions.RayTaskError as error:
            cause = f"Its node could not run it. {describe(error.cause)}"
            return Outcome(cause, os_error=isinstance(error.cause, OSError))
        except ray.exceptions.RayError as error:
            cause = describe(error).partition("\n")[0]
            return Outcome(f"Its node was lost. {cause}", killed=True)
        finally:
            ray.kill(node)

    def _remark_on(self, job: Job, needs: dict[str, int]) -> None:
        offers, remarks = [node["Resources"] for node in ray.nodes() if node["Alive"]], []
        if not any(all(offer.get(k, 0) >= n for k, n in needs.items()) for offer in offers):
            remarks.append(f"Runs wait for a node that has {needs}.")
        if job.config.device == "auto" and any(offer.get("GPU") for offer in offers):
            remarks.append("With device: auto, runs reserve no GPU and use none. cuda takes one.")
        for remark in remarks:
            if self._said.setdefault(remark, job) is job:
                _log.info("%s", remark)

    def _run_on(self, node: Any, job: Job, stop: threading.Event) -> Outcome:
        try:
            self._send(node, job.folder)
            ray.get(node.start.remote(job.written(), self._imports))
            while True:
                began = time.perf_counter()
                if stop.is_set():
                    ray.get(node.stop.remote())
                if (outcome := self._fetch(node, job.folder)) is not None:
                    return outcome
                rest = min(_SYNC_SECONDS + 5 * (time.perf_counter() - began), _LONGEST_SYNC_SECONDS)
                time.sleep(_SYNC_SECONDS) if stop.is_set() else stop.wait(rest)
        finally:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(node.close.remote())

    def _send(self, node: Any, folder: RunFolder) -> None:
        files = {f"{CODE}/{name}": path for name, path in self._sources.items()}
        for path in (*travelling(folder), folder.previous):
            if path.exists():
                files[f"{RUN}/{path.relative_to(folder.path).as_posix()}"] = path
        for name, path in files.items():
            with path.open("rb") as file:
                while True:
                    ray.get(node.append.remote(name, piece := file.read(PIECE)))
                    if len(piece) < PIECE:
                        break

    def _fetch(self, node: Any, folder: RunFolder) -> Outcome | None:
        outcome, changed = ray.get(node.changes.remote())
        for index in changed:
            path = travelling(folder)[index]
            keep_as = folder.previous if path == folder.latest else None
            with replacing(path, keep_as) as new, new.open("wb") as file:
                while file.write(ray.get(node.read.remote(index))) == PIECE:
                    pass
        return outcome
