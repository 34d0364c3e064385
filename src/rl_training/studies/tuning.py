"""A search with Optuna. A trial is one config, trained on each of the search's seeds."""

import contextlib
import json
import logging
import shutil
import sqlite3
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState
from sqlalchemy.exc import DBAPIError

from rl_training.config.constraints import breaches
from rl_training.config.reading import read_config, to_yaml
from rl_training.config.study import Range, TuneConfig
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError, InputError, TrainingError, describe, warn
from rl_training.run.spec import resolve, with_defaults
from rl_training.storage.atomic import write_text
from rl_training.storage.file import VERSION as CHECKPOINT_VERSION
from rl_training.storage.migrations import defaults_of
from rl_training.studies.jobs import Job
from rl_training.studies.planning import Study, folder_of, seeded_jobs
from rl_training.studies.running import run_study
from rl_training.studies.scheduler import Scheduler
from rl_training.studies.space import Point, Space
from rl_training.studies.tuned import TunedConfigs

VERSION = 1  # of what the database's attributes mean
_FORMAT = "checkpoint_format"  # the attribute for that of the release which began the search
DATABASE = "optuna.sqlite"
_RANDOM_TRIALS = 8  # before the sampler follows the results
_UNPRUNED_TRIALS = 4

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def database_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, optuna.exceptions.StorageInternalError) as error:
        cause = describe(error.__cause__ or error).partition("\n")[0]
        raise TrainingError(
            f"Cannot write to {folder / DATABASE}. {cause}. "
            "Once that is mended, the same command goes on from here."
        ) from None


def plan_search(
    file: Path, parent: Path | None, folder: Path | None
) -> tuple[TuneConfig, Space, Path]:
    source = read_config(file)
    with source.locating_errors():
        tune = TuneConfig(**source.values)
        folder = (folder or folder_of(source, tune.name, parent or tune.output_dir)).absolute()
        return tune, Space(source, tune, TunedConfigs(folder)), folder


def _storage(path: Path) -> optuna.storages.RDBStorage:
    """The path stays out of the URL, where `?`, `%` and braces have meanings."""
    options = {"creator": lambda: sqlite3.connect(path, check_same_thread=False)}
    return optuna.storages.RDBStorage("sqlite://", engine_kwargs=options)


def _evaluations(config: TrainConfig) -> int:
    phases = config.offline_updates, config.total_timesteps
    return sum(-(-steps // config.eval_interval) for steps in phases)


def _evaluation_lines(job: Job) -> list[dict[str, float]]:
    return [metrics for _, metrics in job.folder.read_metrics() if "eval_return_mean" in metrics]


def _breach(job: Job) -> str:
    """The limits that its last evaluation broke."""
    lines = _evaluation_lines(job)
    return breaches(job.config.limits, lines[-1] if lines else {})


def _curve(job: Job) -> list[float]:
    """`best_metric` at each evaluation. A run that stops at its goal keeps its score to the end."""
    lines = _evaluation_lines(job)
    scores = [score for score in map(job.config.merit, lines) if score is not None]
    goal = job.config.stop_return
    reached = scores and goal is not None and lines[-1]["eval_return_mean"] >= goal
    if reached and job.config.keeps_limits(lines[-1]):
        scores += scores[-1:] * (_evaluations(job.config) - len(scores))
    return scores


def _score(jobs: list[Job], objective: str) -> float:
    curves = map(_curve, jobs)
    return statistics.fmean(c[-1] if objective == "final" else statistics.fmean(c) for c in curves)


@dataclass
class _Trial:
    trial: optuna.Trial
    point: Point
    jobs: list[Job]
    running: set[Job] = field(default_factory=set)
    reported: int = 0
    verdict: TrialState | None = None  # once it is known to end early
    error: str = ""
    interrupted: bool = False  # by kills or a full disk, which say nothing of its settings

    def should_prune(self) -> bool:
        """Report the mean of the evaluations so far, taking the seeds one after another."""
        scores: list[float] = []
        for job in self.jobs:
            scores += (curve := _curve(job))
            if len(curve) < _evaluations(job.config):
                break
        if len(scores) <= self.reported:
            return False
        for step in range(self.reported, len(scores)):
            self.trial.report(statistics.fmean(scores[: step + 1]), step)
        self.reported = len(scores)
        return self.trial.should_prune()

    def end_early(self, verdict: TrialState, scheduler: Scheduler) -> None:
        self.verdict = verdict
        for job in self.running:
            scheduler.cancel(job)


@dataclass(frozen=True)
class Winner:
    path: Path
    point: Point
    search_score: float
    check_score: float
    base_score: float


class Search:
    """The caller is the folder's sole writer."""

    def __init__(self, tune: TuneConfig, space: Space, folder: Path) -> None:
        self._tune, self._space, self._folder = tune, space, folder
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.database = folder / DATABASE
        if (folder / "trials").exists() and not self.database.exists():
            raise InputError(
                f"{folder} has trials, but no {DATABASE}. Put it back, or choose another folder."
            )
        warm_up = _evaluations(space.base) // 2
        try:
            self._storage = _storage(self.database)
            self._study = optuna.create_study(
                storage=self._storage,
                study_name="search",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, warm_up),
                load_if_exists=True,
            )
        except Exception as error:
            cause = describe(error).partition("\n")[0]
            raise InputError(f"Cannot open the search in {self.database}. {cause}") from None
        self._require_same_search()
        if space.tuned is not None:
            space.tuned.save(folder)
        seed = tune.sampler_seed + len(self._study.trials)  # or a resumed one would draw repeats
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        self._active: list[_Trial] = []

    def _require_same_search(self) -> None:
        tune, saved = self._tune, self._study.user_attrs.get("search")
        space = {k: v.model_dump() if isinstance(v, Range) else v for k, v in tune.space.items()}
        saved_base = (saved or {}).get("base", {})
        threads = {"threads": saved_base.get("threads", self._space.base.threads)}
        if saved is not None and saved["base"] != _written(self._space.base) | threads:
            self._space.adopt(saved["base"])
            if saved["base"] == _written(self._space.base) | threads:
                warn("The search began with other tuned settings, and keeps them.")
        search = {"base": _written(self._space.base) | threads}  # another count is no other search
        search |= json.loads(json.dumps({"space": space, "seeds": tune.seeds}))
        search |= {"objective": tune.objective, "format_version": VERSION}  # type: ignore[dict-item]
        if saved is None:
            self._study.set_user_attr(_FORMAT, CHECKPOINT_VERSION)
            self._study.set_user_attr("search", search)
        elif changed := [key for key in search if saved.get(key) != search[key]]:
            raise InputError(
                f"{self._folder} holds a search with another {' and '.join(changed)}. "
                "Give this one another name."
            )

    def _as_begun(self, config: TrainConfig) -> TrainConfig:
        """With the defaults that the search began with, so that all its trials can be compared."""
        version = self._study.user_attrs.get(_FORMAT, 2)
        if version <= 2 and config.precision == "auto":
            config = config.replace(precision="float32")
        return with_defaults(config, defaults_of(version, resolve(config).algo_kwargs))

    def run(self, scheduler: Scheduler) -> None:
        study = self._study
        study_id = self._storage.get_study_id_from_name(study.study_name)
        for broken in study.get_trials(states=[TrialState.RUNNING]):
            found = self._storage.get_trial_id_from_study_id_trial_number(study_id, broken.number)
            self._begin(optuna.Trial(study, found), scheduler, len(broken.intermediate_values))
        begun = len(study.trials)
        while self._active or begun < self._tune.trials:
            if begun < self._tune.trials and scheduler.idle():
                self._begin(study.ask(), scheduler)
                begun += 1
            else:
                self._follow(scheduler)

    def _begin(self, trial: optuna.Trial, scheduler: Scheduler, reported: int = 0) -> None:
        name, point = f"trial{trial.number}", self._space.suggested(trial)
        try:
            config, point = self._space.at(point)
            config = self._as_begun(config)
        except ConfigError as error:  # values that are each allowed, but not together
            self._tell(_Trial(trial, point, [], verdict=TrialState.FAIL, error=str(error)))
            return
        trial.set_user_attr("point", point)
        jobs = seeded_jobs(name, config, self._tune.seeds, self._folder / "trials" / name)
        unfinished = [job for job in jobs if job.finished() is None]
        self._active.append(_Trial(trial, point, jobs, set(unfinished), reported))
        for job in unfinished:
            scheduler.submit(job)

    def _follow(self, scheduler: Scheduler) -> None:
        job, outcome = scheduler.next_ended(0.3) or (None, None)
        for active in list(self._active):
            if outcome is not None and job in active.running:
                active.running.remove(job)
                if outcome.killed or outcome.os_error:
                    active.interrupted, active.error = True, outcome.error or ""
                elif outcome.error is not None and active.verdict is None:
                    active.error = outcome.error
                    active.end_early(TrialState.FAIL, scheduler)
            judged = active.verdict is None and self._tune.pruning
            if judged and active.should_prune() and active.running:
                active.end_early(TrialState.PRUNED, scheduler)
            if not active.running:
                self._active.remove(active)
                if active.interrupted and active.verdict is None:
                    warn(
                        f"Trial {active.trial.number} is left unfinished. {active.error} "
                        "The same command goes on with it from its checkpoints."
                    )
                else:
                    self._tell(active)

    def _tell(self, ended: _Trial) -> None:
        if not ended.verdict and (breach := next(filter(None, map(_breach, ended.jobs)), "")):
            ended.verdict, ended.error = TrialState.FAIL, f"In its last evaluation, {breach}."
        score = None if ended.verdict else _score(ended.jobs, self._tune.objective)
        self._study.tell(ended.trial, score, ended.verdict)
        for job in ended.jobs:  # replay is large, and the winner is trained anew
            shutil.rmtree(job.folder.latest.parent, ignore_errors=True)
        news = f"failed. {ended.error}" if ended.verdict == TrialState.FAIL else "pruned"
        news = news if score is None else f"{score:.5g}"
        _log.info("Trial %d (%s): %s", ended.trial.number, _shown(ended.point), news)

    def check_winner(self, scheduler: Scheduler) -> Winner:
        """Write the best trial's config, and train it beside the base on seeds new to both."""
        if not self._study.get_trials(states=[TrialState.COMPLETE]):
            problem = f"No trial was completed. Their logs are in {self._folder / 'trials'}."
            raise TrainingError(problem)
        best, tune, folder = self._study.best_trial, self._tune, self._folder / "check"
        point: Point = best.user_attrs["point"]
        config, name = self._as_begun(self._space.at(point)[0]), f"trial{best.number}"
        path = self._folder / "best.yaml"
        write_text(path, to_yaml(_written(config)))
        _log.info("Checking trial %d (%s) on fresh seeds.", best.number, _shown(point))
        winner = seeded_jobs(name, config, tune.check_seeds, folder / name)
        config = self._as_begun(self._space.base)
        base = seeded_jobs("base", config, tune.check_seeds, folder / "base")
        folder.mkdir(exist_ok=True)
        for job, error in run_study(Study(folder, winner + base), scheduler).items():
            raise TrainingError(f"The check of {path} failed: {job.name}. {error}")
        assert best.value is not None
        scores = (_score(jobs, tune.objective) for jobs in (winner, base))
        return Winner(path, point, best.value, *scores)


def _shown(point: Point) -> str:
    def text(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else json.dumps(value)

    return ", ".join(f"{key.rpartition('.')[2]}={text(value)}" for key, value in point.items())


def _written(config: TrainConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)
