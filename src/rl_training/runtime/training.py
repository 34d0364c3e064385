"""The one training loop: one call of `learn`."""

import contextlib
import dataclasses
import logging
import math
import os
import platform
import time
from dataclasses import dataclass
from pathlib import Path

from rl_training.envs.episode import EnvironmentFault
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
from rl_training.runtime.callbacks import Callbacks, Metrics
from rl_training.runtime.folder import RunFolder
from rl_training.runtime.run import Origin, Run
from rl_training.runtime.signals import Halt
from rl_training.runtime.tensorboard import TensorBoardLog

CHECKPOINT_SECONDS = 300.0  # unless `checkpoint_interval` is set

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
        self._core, self._halt = run.agent._core, Halt()
        self._folder: RunFolder
        self._tensorboard: TensorBoardLog | None = None
        self._best_in_folder: float | None = None
        self._clock = self._saved_at = time.monotonic()
        self._clock_step = self._core.total_steps
        self._saved: tuple[int, int] | None = None  # the step and the last line, when last saved

    def __call__(self) -> TrainResult:
        run = self._run
        if run.halt is not None:
            raise InputError("learn was called while this model is learning already.")
        with contextlib.ExitStack() as stack:
            self._claim_own_folder(stack)
            finished = self._finished()
            if not finished:
                run.collector.open()
                if run.config.eval_interval:
                    run.evaluator.open()
                run.collector.attach(self._core)
            if run.origin is None:
                run.origin = Origin(RunFolder.create_under(run.config), None)
                stack.enter_context(run.origin.folder.writing())
            self._folder = run.origin.folder
            stack.enter_context(self._halt.on_signals())
            stack.callback(setattr, run, "halt", None)
            run.halt = self._halt
            self._guarded(finished)
        self._halt.raise_if_signalled()
        folder = self._folder
        best = folder.best if folder.best.exists() else None
        return TrainResult(folder.path, folder.latest, best, self._summary())

    def _claim_own_folder(self, stack: contextlib.ExitStack) -> None:
        """Lock the run's folder, or give it up if its history has moved on without this run."""
        origin = self._run.origin
        if origin is None:
            return
        folder = origin.folder
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(folder.writing())
            own = folder.previous if origin.fell_back else folder.latest
            if folder.digest_of(own) == origin.digest:
                stack.enter_context(attempt.pop_all())
                return
        if origin.pinned:
            raise InputError(f"Another process has just changed {folder.path}. Try again.")
        warn(
            f"{folder.path} has moved on from this checkpoint, so training goes on in a new folder."
        )
        self._run.origin = None

    def _finished(self) -> bool:
        run, step = self._run, self._core.total_steps
        if run.progress.reached_goal and self._total <= run.config.total_timesteps:
            warn(f"Nothing to do: the run reached its stop_return at step {step:,}.")
        elif step > self._total or step == self._total == run.progress.reported_step:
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
            except KeyboardInterrupt:
                # Not from our handler, so it was raised in the user's code, between two steps.
                self._run.collector.close()
                if not self._halt.forced:
                    self._checkpoint()
                raise
        except (CheckpointError, NotCompiledError, Warning):
            raise
        except Exception as error:
            step, ours = self._core.total_steps, isinstance(error, TrainingError)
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
            if self._tensorboard is not None:
                self._tensorboard.close()

    def _prepare_folder(self, finished: bool) -> None:
        run, folder = self._run, self._folder
        origin = run.origin
        assert origin is not None
        if origin.fell_back:
            if folder.latest.exists():
                os.replace(folder.latest, folder.damaged)
            origin.fell_back, origin.digest = False, None
        changed = origin.digest is None
        if not finished:
            planned = "total_timesteps" in run.config.model_fields_set
            if self._total > run.config.total_timesteps or not planned:
                run.config, changed = run.config.replace(total_timesteps=self._total), True
            run.progress.reached_goal = False
        elif not changed:
            return
        self._describe()
        folder.cut_metrics(run.progress.reported_step)
        if run.config.tensorboard:
            require_extra("tensorboard: true", "tensorboard", "tensorboard")
            self._tensorboard = TensorBoardLog(folder)
        self._best_in_folder = folder.best_return()
        if changed:
            self._checkpoint()

    def _describe(self) -> None:
        self._placement = placement = self._core.brain.placement
        hardware = {"cpu": cpu_name(), "cores": usable_cores(), "platform": platform.platform()}
        where = {**dataclasses.asdict(placement), "versions": versions(), "hardware": hardware}
        self._folder.describe(self._run.config, where)
        _log.info(
            "Backend: %s (%s). Device: %s. Threads: %d.",
            *(placement.backend, placement.reason, placement.device, placement.threads),
        )

    def _train(self) -> None:
        run, core, halt, now = self._run, self._core, self._halt, time.monotonic
        config, step = run.config, run.collector.step
        intervals = (config.log_interval, config.eval_interval, config.checkpoint_interval)
        patience = CHECKPOINT_SECONDS if config.checkpoint_interval is None else math.inf
        self._clock = now()
        self._notify("on_start", self._summary())
        self._report_if_due()  # a run that was stopped just before a report still owes it
        while core.total_steps < self._total and not (halt.requested or run.progress.reached_goal):
            pause = min(self._total, *(_next_multiple(core.total_steps, n) for n in intervals))
            deadline = self._saved_at + patience
            while True:
                if (episode := step()) is not None:
                    self._notify("on_episode_end", episode)
                if core.total_steps >= pause or halt.requested or now() >= deadline:
                    break
            if core.brain.placement != self._placement:  # the update could not be compiled
                self._describe()
            self._report_if_due()
            if self._on_multiple(config.checkpoint_interval) or now() >= deadline:
                self._checkpoint()
        self._checkpoint()
        if halt.signal is None:
            self._notify("on_end", self._summary())

    def _on_multiple(self, interval: int | None) -> bool:
        return interval is not None and interval > 0 and self._core.total_steps % interval == 0

    def _report_if_due(self) -> None:
        run, config, progress = self._run, self._run.config, self._run.progress
        step = self._core.total_steps
        last = step == self._total
        evaluating = config.eval_interval and (last or self._on_multiple(config.eval_interval))
        due = last or evaluating or self._on_multiple(config.log_interval)
        if not due or step == progress.reported_step:
            return
        speed = (step - self._clock_step) / max(time.monotonic() - self._clock, 1e-9)
        speed = speed or progress.metrics.get("steps_per_second", 0.0)  # a report that was owed
        metrics = self._counters() | {"steps_per_second": round(speed, 1)}
        if evaluating:
            scores = run.evaluator(self._core, config.eval_episodes, None, self._halt)
            if scores is None:
                return
            metrics |= scores
        self._count_time()
        metrics["time_elapsed"] = round(progress.seconds, 3)
        self._folder.append_metrics(step, metrics)
        if self._tensorboard is not None:
            self._tensorboard.add(step, metrics)
        progress.reported_step, progress.metrics = step, metrics
        if evaluating:
            self._judge(metrics["eval_return_mean"])
            self._notify("on_eval", metrics)
        self._notify("on_log", metrics)

    def _judge(self, score: float) -> None:
        progress, goal = self._run.progress, self._run.config.stop_return
        if progress.best_return is None or score > progress.best_return:
            progress.best_return = score
        progress.reached_goal = goal is not None and score >= goal
        if self._best_in_folder is None or score > self._best_in_folder:
            self._run.save(self._folder.best, with_experience=False)
            self._best_in_folder = score

    def _count_time(self) -> None:
        now = time.monotonic()
        self._run.progress.seconds += now - self._clock
        self._clock, self._clock_step = now, self._core.total_steps

    def _checkpoint(self) -> None:
        run, folder = self._run, self._folder
        position = (self._core.total_steps, run.progress.reported_step)
        if position != self._saved:  # or the previous checkpoint would be a copy of the latest
            assert run.origin is not None
            self._count_time()
            folder.sync_metrics()
            run.origin.digest = run.save(folder.latest, keep_as=folder.previous)
        self._saved, self._saved_at = position, time.monotonic()

    def _counters(self) -> Metrics:
        core = self._core
        updates = core.brain.learner.updates
        return {
            "total_steps": core.total_steps,
            "updates": updates,
            **self._run.collector.metrics(),
            **core.explorer.metrics(core.total_steps),
            **(core.brain.losses() if updates else {}),
        }

    def _summary(self) -> Metrics:
        progress = self._run.progress
        best = {} if progress.best_return is None else {"best_eval_return": progress.best_return}
        return progress.metrics | self._counters() | best
