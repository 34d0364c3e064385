"""Running a study to its end, and the file that lists its runs."""

import json
import logging
from pathlib import Path
from typing import Any

from rl_training.errors import InputError, warn
from rl_training.run.folder import RunFolder, read_json
from rl_training.storage.atomic import write_text
from rl_training.studies.jobs import Job
from rl_training.studies.planning import Study
from rl_training.studies.scheduler import Scheduler

MANIFEST, FORMAT, VERSION = "study.json", "rl-training study", 1

_log = logging.getLogger(__name__)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Each run's `variant` and `error`, by its path inside the study."""

    def parse(manifest: Any) -> dict[str, Any]:
        if manifest["format"] == FORMAT and manifest["format_version"] > VERSION:
            problem = f"{folder / MANIFEST} is from a newer rl-training. Upgrade to open it."
            raise InputError(problem)
        if manifest["format"] != FORMAT or not all(x["variant"] for x in manifest["runs"].values()):
            raise ValueError
        return manifest["runs"]

    advice = ", or is not ours. If it is removed, `study` writes it anew."
    return read_json(folder / MANIFEST, parse, advice) or {}


def jobs_to_run(study: Study) -> list[Job]:
    """The unfinished ones. A folder that holds something else is refused."""
    if RunFolder(study.folder).holds_a_run():
        raise InputError(f"{study.folder} holds a single run, not a study. Choose another folder.")
    read_manifest(study.folder)
    return [job for job in study.jobs if job.finished() is None]


def run_study(study: Study, scheduler: Scheduler) -> dict[Job, str]:
    """Train what is unfinished, and return the errors. The caller is the folder's sole writer."""
    unfinished, runs = jobs_to_run(study), read_manifest(study.folder)
    errors: dict[Job, str] = {}

    def record(jobs: list[Job]) -> None:
        for job in jobs:
            place = job.folder.path.relative_to(study.folder).as_posix()
            runs[place] = {"variant": job.variant, "error": errors.get(job)}
        manifest = {"format": FORMAT, "format_version": VERSION, "runs": runs}
        write_text(study.folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")

    if study.tuned is not None:
        study.tuned.save(study.folder)
    record(study.jobs)
    done, warned = len(study.jobs) - len(unfinished), set()
    _log.info("%d runs in %s. %d are finished already.", len(study.jobs), study.folder, done)
    for job in unfinished:
        scheduler.submit(job)
    while scheduler.busy():
        if (ended := scheduler.next_ended(0.5)) is None:
            continue
        job, outcome = ended
        done += 1
        if outcome.error is not None:
            errors[job] = outcome.error
            try:
                record([job])
            except OSError as error:  # the other runs may still be able to go on
                warn(f"Cannot write {study.folder / MANIFEST}: {error.strerror}.")
        _log.info("[%d/%d] %s: %s", done, len(study.jobs), job.name, _news(job, outcome.error))
        if outcome.warnings and (job.variant, job.config.env_id) not in warned:
            warned.add((job.variant, job.config.env_id))
            warn(f"{job.name}: {' '.join(outcome.warnings)}")
    return errors


def _news(job: Job, error: str | None) -> str:
    if error is not None:
        return f"failed. {error}"
    metrics = job.finished() or {}
    score = metrics.get("eval_return_mean", metrics.get("episode_return_mean"))
    after = f"{metrics['total_steps']:,} steps in {metrics['time_elapsed']:.0f} s"
    return after if score is None else f"{score:.5g} after {after}"
