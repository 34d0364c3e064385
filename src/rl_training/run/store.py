"""What a run writes to its folder while it trains. The caller holds the folder's lock."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import platform
import time

from rl_training.envs.traces import Trace
from rl_training.errors import require_extra, warn
from rl_training.estimation.estimate import NoLogsError, estimate
from rl_training.machine import cpu_name, usable_cores, versions
from rl_training.run.callbacks import Metrics
from rl_training.run.folder import Location, TensorBoardLog
from rl_training.run.state import RunState
from rl_training.storage.atomic import write_text

_log = logging.getLogger(__name__)


class Store:
    """It brings the folder into line with the run, and `files` closes what it opens.

    It keeps the run's time too, because every line and every checkpoint records that.
    """

    def __init__(self, state: RunState, location: Location, files: contextlib.ExitStack) -> None:
        self._state, self._location, self._folder = state, location, location.folder
        folder, is_new = location.folder, location.digest is None
        if location.fell_back:
            if folder.latest.exists():
                os.replace(folder.latest, folder.damaged)
            location.fell_back, location.digest = False, None
        self._described: tuple[object, int] | None = None
        self.describe()
        folder.cut_metrics(state.progress.reported_step, is_new=is_new)
        self._metrics = files.enter_context(folder.metrics.open("ab", buffering=0))
        self._tensorboard: TensorBoardLog | None = None
        if state.config.tensorboard:
            require_extra("tensorboard: true", "tensorboard", "tensorboard")
            self._tensorboard = files.enter_context(contextlib.closing(TensorBoardLog(folder)))
        state.keep_baselines()
        self._best_merit = folder.best_merit(state.config)
        self._saved: tuple[int, int] | None = None  # the step and the last line, when last saved
        self.saved_at = self._clock = time.perf_counter()
        self._clock_step = state.position

    def describe(self) -> None:
        """Write the config and the metadata, and again after a change of backend or a finding."""
        state, placement = self._state, self._state.agent.executor.placement
        progress, before = state.progress, self._described
        self._described = placement, len(progress.findings)
        if before == self._described:
            return
        hardware = {"cpu": cpu_name(), "cores": usable_cores(), "platform": platform.platform()}
        where = {**dataclasses.asdict(placement), "versions": versions(), "hardware": hardware}
        where["precision"] = state.agent.precision
        if progress.given_to_auto is not None:
            where["auto"] = {"given": progress.given_to_auto, "findings": progress.findings}
            where["auto"]["before_findings"] = progress.before_findings
        self._folder.describe(state.config, where, state.environments.own.recorded)
        if before is None or before[0] != placement:
            _log.info(
                "Backend: %s (%s). Device: %s. Threads: %d. Precision: %s.",
                *(placement.backend, placement.reason, placement.device, placement.threads),
                state.agent.precision,
            )

    def speed(self) -> float:
        """Steps a second since the last line or checkpoint."""
        seconds = max(time.perf_counter() - self._clock, 1e-9)
        return (self._state.position - self._clock_step) / seconds

    def _count_time(self) -> None:
        now = time.perf_counter()
        self._state.progress.seconds += now - self._clock
        self._clock, self._clock_step = now, self._state.position

    def append(self, step: int, metrics: Metrics) -> None:
        """Add `time_elapsed` to a line of metrics, and hand the line to the system at once."""
        progress = self._state.progress
        self._count_time()
        metrics["time_elapsed"] = round(progress.seconds, 3)
        line = json.dumps({"step": step, "metrics": metrics}).encode() + b"\n"
        while line:  # a disk that is nearly full takes a part, and refuses the rest
            line = line[self._metrics.write(line) :]
        if self._tensorboard is not None:
            self._tensorboard.add(step, metrics)
        progress.reported_step, progress.metrics = step, metrics

    def _keep_episode(self, traces: list[Trace]) -> None:
        if traces:
            with contextlib.suppress(OSError):  # only a plot is lost
                write_text(self._folder.episode, json.dumps(traces[0].for_plots()))

    def save_if_best(self, merit: float | None, traces: list[Trace]) -> None:
        """Keep the evaluation's episode too, also while no evaluation has had a `merit`."""
        if merit is None:
            self._keep_episode(traces * (self._best_merit is None))
        elif self._best_merit is None or merit > self._best_merit:
            try:
                self._state.save(self._folder.best, with_experience=False)
            except OSError as error:
                warn(
                    f"{self._folder.best} could not be written ({error.strerror or error}), so it "
                    f"does not hold the networks that scored {merit:.6g}. Training goes on."
                )
            else:
                self._best_merit = merit
                self._keep_episode(traces)

    def judge_on_logs(self) -> None:
        """Say and keep the verdict on a policy that has learned from its logs alone."""
        state = self._state
        with state.lock.mutex, contextlib.suppress(NoLogsError):
            found = estimate(state.agent, state.policy())
            _log.warning("%s", found)  # so that Python shows it too
            known = {
                k: x for k, x in found._asdict().items() if isinstance(x, str) or math.isfinite(x)
            }
            write_text(self._folder.estimate, json.dumps(known, indent=2) + "\n")

    def save(self) -> None:
        """Write the latest checkpoint. The one that was the latest becomes the previous one."""
        state, folder = self._state, self._folder
        position = (state.position, state.progress.reported_step)
        if position != self._saved:  # or the previous checkpoint would be a copy of the latest
            self._count_time()
            os.fsync(self._metrics.fileno())
            self._location.digest = state.save(folder.latest, keep_as=folder.previous)
        self._saved, self.saved_at = position, time.perf_counter()
