"""The one training loop: one call of `learn`."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import platform
import time
from dataclasses import dataclass
from pathlib import Path

from rl_training.agents.diagnostics import diagnostics
from rl_training.envs.faults import EnvironmentFault
from rl_training.errors import (
    CheckpointError,
    InputError,
    NotCompiledError,
    TrainingError,
    describe,
    require_extra,
    warn,
)
from rl_training.machine import cpu_name, usable_cores, versions
from rl_training.run.callbacks import Callbacks, Metrics
from rl_training.run.claiming import claim_own_folder, leave_another_task
from rl_training.run.evaluation import Request
from rl_training.run.folder import MetricsFile, RunFolder
from rl_training.run.run import Location, Run
from rl_training.run.signals import StopRequest
from rl_training.run.tensorboard import TensorBoardLog

CHECKPOINT_SECONDS = 300.0  # unless `checkpoint_interval` is set
_UPDATES_AT_ONCE = 8  # offline, between two looks at the time and at signals
_DIAGNOSTICS_INTERVAL = 50_000  # and at each evaluation

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    checkpoint_path: Path
    best_checkpoint_path: Path | None  # None until there has been an evaluation
    metrics: Metrics


def _next_multiple(step: int, interval: int | None) -> float:
    return (step // interval + 1) * interval if interval else math.inf


class Training:
    def __init__(self, run: Run, total: int, callbacks: Callbacks) -> None:
        self._run, self._total, self._notify = run, total, callbacks
        self._agent, self._stop = run.agent, StopRequest(self._on_forced_stop)
        self._folder: RunFolder
        self._files = contextlib.ExitStack()
        self._tensorboard: TensorBoardLog | None = None
        self._best_in_folder: float | None = None
        self._clock, self._saved_at = time.perf_counter(), 0.0  # until the folder is ready
        self._clock_step, self._end = run.position, run.config.offline_updates + total
        self._saved: tuple[int, int] | None = None  # the step and the last line, when last saved

    def __call__(self) -> TrainResult:
        run = self._run
        if run.stop_request is not None:
            raise InputError("learn was called while this model is learning already.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stop.on_signals())
            stack.callback(setattr, run, "stop_request", None)
            stack.callback(setattr, run.lock, "managed", False)
            with run.lock.mutex:
                run.lock.require_whole()
                run.extend_to(self._total)
                run.stop_request, run.lock.managed = self._stop, True
            run.follow_agent()
            folder_lock = stack.enter_context(contextlib.ExitStack())
            claim_own_folder(run, folder_lock)
            finished = self._finished()
            if not finished:
                leave_another_task(run, folder_lock)
                run.best = None
                if self._total:
                    with run.lock.mutex:
                        run.collector.open()
                    if self._agent.settings.hindsight:
                        self._agent.use_goals_of(run.environments.for_goals())
                if run.config.eval_interval:
                    run.evaluator.open()
            if run.location is None:
                run.location = Location(RunFolder.create_under(run.config), None)
                folder_lock.enter_context(run.location.folder.writing())
            self._folder = run.location.folder
            self._guarded(finished)
        self._stop.raise_if_signalled()
        folder = self._folder
        best = folder.best if folder.best.exists() else None
        return TrainResult(folder.path, folder.latest, best, self._summary())

    def _on_forced_stop(self) -> None:
        self._run.lock.cut_short = True

    def _finished(self) -> bool:
        run, step = self._run, self._agent.total_steps
        if run.progress.reached_goal and self._total <= run.config.total_timesteps:
            warn(f"Nothing to do: the run reached its stop_return at step {step:,}.")
        elif step > self._total or run.position == self._end == run.progress.reported_step:
            warn(
                f"Nothing to do: the run has taken {step:,} steps, and total_timesteps "
                f"({self._total:,}) counts from its start. Give a higher total to go on."
            )
        else:
            return False
        return True

    def _guarded(self, finished: bool) -> None:
        """Train, and turn a fault into an error with the step and the cause."""
        try:
            try:
                self._prepare_folder(finished)
                if not finished:
                    self._train()
            except (KeyboardInterrupt, SystemExit):
                # It was raised in an environment or a callback, and so between two steps.
                self._run.collector.close()
                self._run.evaluator.close()
                if not self._run.lock.cut_short and self._saved_at:
                    self._checkpoint()
                raise
        except (CheckpointError, NotCompiledError, Warning):
            raise
        except Exception as error:
            step, ours = self._agent.total_steps, isinstance(error, TrainingError)
            if isinstance(error, EnvironmentFault):
                self._run.collector.close()
                step += 1
            cause = str(error if ours else describe(error)).rstrip(".")
            latest = self._folder.latest
            kept = f" The last good checkpoint is {latest}." if latest.exists() else ""
            raise TrainingError(f"The run stopped at step {step}: {cause}.{kept}") from (
                error.__cause__ if ours else error
            )
        finally:
            self._files.close()

    def _prepare_folder(self, finished: bool) -> None:
        run, folder = self._run, self._folder
        location = run.location
        assert location is not None
        is_new = location.digest is None
        if location.fell_back:
            if folder.latest.exists():
                os.replace(folder.latest, folder.damaged)
            location.fell_back, location.digest = False, None
        changed = location.digest is None
        if not finished:
            planned = "total_timesteps" in run.config.model_fields_set
            if self._total > run.config.total_timesteps or not planned:
                run.config, changed = run.config.replace(total_timesteps=self._total), True
            run.progress.reached_goal = False
        elif not changed:
            return
        self._describe()
        folder.cut_metrics(run.progress.reported_step, is_new=is_new)
        self._metrics = self._files.enter_context(contextlib.closing(MetricsFile(folder)))
        if run.config.tensorboard:
            require_extra("tensorboard: true", "tensorboard", "tensorboard")
            self._tensorboard = self._files.enter_context(
                contextlib.closing(TensorBoardLog(folder))
            )
        run.keep_baselines()
        self._best_in_folder, self._saved_at = folder.best_merit(run.config), time.perf_counter()
        if changed:
            self._checkpoint()

    def _describe(self) -> None:
        self._placement = placement = self._agent.executor.placement
        hardware = {"cpu": cpu_name(), "cores": usable_cores(), "platform": platform.platform()}
        where = {**dataclasses.asdict(placement), "versions": versions(), "hardware": hardware}
        self._folder.describe(self._run.config, where, self._run.own.recorded)
        _log.info(
            "Backend: %s (%s). Device: %s. Threads: %d.",
            *(placement.backend, placement.reason, placement.device, placement.threads),
        )

    def _train(self) -> None:
        run, agent, stop, config = self._run, self._agent, self._stop, self._run.config
        patience = CHECKPOINT_SECONDS if config.checkpoint_interval is None else math.inf
        self._listener = None
        if self._notify.listen_to("on_episode_end"):
            self._listener = functools.partial(self._notify, "on_episode_end")
        self._each_step = self._notify.listen_to("on_step")
        self._clock = time.perf_counter()
        self._notify("on_start", self._summary())
        self._report_if_due()  # a run that was stopped just before a report still owes it
        while run.position < self._end and not (stop.requested or run.progress.reached_goal):
            deadline = self._saved_at + patience
            offline = run.position < config.offline_updates
            (self._learn_offline if offline else self._collect)(deadline)
            stop.run_deferred_handlers()
            if agent.executor.placement != self._placement:  # the update could not be compiled
                self._describe()
            self._report_if_due()
            if self._on_multiple(config.checkpoint_interval) or time.perf_counter() >= deadline:
                self._checkpoint()
        self._checkpoint()
        if stop.signal is None:
            self._notify("on_end", self._summary())

    def _next_pause(self, done: int, total: int) -> int:
        """In the count of the phase that the run is in, as the intervals are."""
        config = self._run.config
        intervals = (config.log_interval, config.eval_interval, config.checkpoint_interval)
        return int(min(total, *(_next_multiple(done, interval) for interval in intervals)))

    def _learn_offline(self, deadline: float) -> None:
        agent = self._agent
        pause = self._next_pause(agent.updates, self._run.config.offline_updates)
        while (left := pause - agent.updates) > 0:
            agent.update(min(left, _UPDATES_AT_ONCE))
            if self._stop.pausing or time.perf_counter() >= deadline:
                return

    def _collect(self, deadline: float) -> None:
        collector, step = self._run.collector, self._agent.total_steps
        pause = step + 1 if self._each_step else self._next_pause(step, self._total)
        collector.collect(pause, deadline, self._stop, self._listener)
        if self._each_step and self._agent.total_steps > step:
            self._notify("on_step", collector.last_step())

    def _on_multiple(self, interval: int | None) -> bool:
        done = self._agent.total_steps or self._run.position
        return interval is not None and interval > 0 and done % interval == 0

    def _report_if_due(self) -> None:
        run, config, progress = self._run, self._run.config, self._run.progress
        step = run.position
        last = step in (config.offline_updates, self._end)  # of a phase
        evaluating = config.eval_interval and (last or self._on_multiple(config.eval_interval))
        due = last or evaluating or self._on_multiple(config.log_interval)
        if not due or step == progress.reported_step:
            return
        speed = (step - self._clock_step) / max(time.perf_counter() - self._clock, 1e-9)
        speed = speed or progress.metrics.get("steps_per_second", 0.0)  # a report that was owed
        metrics = self._counters() | {"steps_per_second": round(speed, 1)}
        if evaluating:
            scores = run.evaluator(
                config.eval_episodes, None, Request(run.policy, progress.horizon, self._stop)
            )
            if scores is None:
                return
            metrics |= scores
        with run.lock.mutex:
            if evaluating or self._on_multiple(_DIAGNOSTICS_INTERVAL):
                metrics |= diagnostics(self._agent.executor, self._agent.replay)
            metrics, progress.logged = progress.logged | metrics, {}
        self._count_time()
        metrics["time_elapsed"] = round(progress.seconds, 3)
        self._metrics.append(step, metrics)
        if self._tensorboard is not None:
            self._tensorboard.add(step, metrics)
        progress.reported_step, progress.metrics = step, metrics
        if evaluating:
            self._judge(metrics)
            self._notify("on_eval", metrics)
        self._notify("on_log", metrics)

    def _judge(self, metrics: Metrics) -> None:
        config, progress, mean = self._run.config, self._run.progress, metrics["eval_return_mean"]
        if progress.best_return is None or mean > progress.best_return:
            progress.best_return = mean
        progress.reached_goal = config.stop_return is not None and mean >= config.stop_return
        if (score := config.merit(metrics)) is None:
            warn(
                f"best_metric is {config.best_metric}, which no episode has given at step "
                f"{progress.reported_step:,}, so this evaluation cannot make a best checkpoint."
            )
        elif self._best_in_folder is None or score > self._best_in_folder:
            try:
                self._run.save(self._folder.best, with_experience=False)
            except OSError as error:
                warn(
                    f"{self._folder.best} could not be written ({error.strerror or error}), so it "
                    f"does not hold the networks that scored {score:.6g}. Training goes on."
                )
            else:
                self._best_in_folder = score

    def _count_time(self) -> None:
        now = time.perf_counter()
        self._run.progress.seconds += now - self._clock
        self._clock, self._clock_step = now, self._run.position

    def _checkpoint(self) -> None:
        run, folder = self._run, self._folder
        position = (run.position, run.progress.reported_step)
        if position != self._saved:  # or the previous checkpoint would be a copy of the latest
            assert run.location is not None
            self._count_time()
            self._metrics.sync()
            run.location.digest = run.save(folder.latest, keep_as=folder.previous)
        self._saved, self._saved_at = position, time.perf_counter()

    def _counters(self) -> Metrics:
        agent = self._agent
        return {
            "total_steps": agent.total_steps,
            "updates": agent.updates,
            **self._run.collector.metrics(),
            **agent.episodes.explorer.metrics(agent.total_steps),
            **(agent.executor.losses() if agent.updates else {}),
        }

    def _summary(self) -> Metrics:
        progress = self._run.progress
        best = {} if progress.best_return is None else {"best_eval_return": progress.best_return}
        return progress.metrics | self._counters() | best
