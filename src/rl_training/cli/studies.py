"""What `study`, `tune` and `train --seeds` do."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from rl_training.analysis.comparison import Comparison
from rl_training.analysis.results import load_results
from rl_training.cli.terminal import FAILED, one_line, say, show_run, show_table
from rl_training.config.reading import ConfigSource, read_config
from rl_training.config.study import MOST_RUNS, TuneConfig
from rl_training.errors import InputError, TrainingError, require_extra
from rl_training.run.folder import sole_writer
from rl_training.studies.planning import Study, folder_of, plan_seeds, plan_study
from rl_training.studies.running import jobs_to_run, run_study
from rl_training.studies.scheduler import Scheduler
from rl_training.studies.space import Space
from rl_training.studies.tuned import TunedConfigs


@dataclass(frozen=True)
class Resources:
    imports: list[str] | None
    ray: str | None
    workers: int | None

    @contextlib.contextmanager
    def scheduler_for(self, folder: Path) -> Iterator[Scheduler]:
        scheduler = Scheduler(self.imports or [], self.ray, self.workers)
        try:
            with sole_writer(folder), scheduler:
                yield scheduler
        except (KeyboardInterrupt, SystemExit):
            say("Stopped. The same command goes on from here.")
            raise
        except OSError as error:
            raise TrainingError(
                f"Cannot go on in {folder}: {error.strerror or error}. "
                "Once that is mended, the same command goes on from here."
            ) from None


def seeds_in(text: str) -> tuple[int, ...]:
    seeds: list[int] = []
    for part in text.strip("[] ").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MOST_RUNS - len(seeds):
            raise InputError(f"--seeds: {text!r} is not a list of seeds, like 0,1,2 or 0-4.")
        seeds += span
    if len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds: {text} has a seed twice, which would be the same run.")
    return tuple(seeds)


def train_seeds(
    out: TextIO, source: ConfigSource, seeds: str, folder: Path | None, resources: Resources
) -> None:
    _run(out, plan_seeds(source, seeds_in(seeds), folder), resources)


def study(
    out: TextIO,
    file: Path,
    seeds: str | None,
    parent: Path | None,
    folder: Path | None,
    resources: Resources,
) -> None:
    source = read_config(file)
    if seeds is not None:
        source.set(f"seeds={list(seeds_in(seeds))}")
    _run(out, plan_study(source, parent, folder), resources)


def _run(out: TextIO, study: Study, resources: Resources) -> None:
    jobs_to_run(study)  # a folder with other runs is refused before a cluster is joined
    with resources.scheduler_for(study.folder) as scheduler:
        print(f"study_dir={study.folder}", file=out, flush=True)
        errors = run_study(study, scheduler)
    for job in study.jobs:
        folder = job.folder
        if job in errors:
            print(f"run_dir={folder.path}\nerror={one_line(errors[job])}", file=out)
            continue
        backend = json.loads(folder.metadata.read_bytes())["backend"]
        best = folder.best if folder.best.exists() else None
        show_run(out, backend, folder.path, folder.latest, best, job.finished())
    print(f"finished={len(study.jobs) - len(errors)}\nfailed={len(errors)}", file=out)
    with contextlib.suppress(InputError):  # no run has a score
        finished = [job.folder.path for job in study.jobs if job not in errors]
        show_table(*Comparison(*load_results(finished)).score_table())
    for job, error in errors.items():
        say(f"error: {job.name}: {error} Its log is {job.folder.log}.")
    if errors:
        say(f"{len(errors)} of {len(study.jobs)} runs failed. The same command tries them again.")
        raise SystemExit(FAILED)


def tune(
    out: TextIO, file: Path, parent: Path | None, folder: Path | None, resources: Resources
) -> None:
    require_extra("tune", "tune", "optuna")
    source = read_config(file)
    with source.locating_errors():
        config = TuneConfig(**source.values)
        folder = (folder or folder_of(source, config.name, parent or config.output_dir)).absolute()
        space = Space(source, config, TunedConfigs(folder))

    from rl_training.studies.tuning import Search, database_errors

    with resources.scheduler_for(folder) as scheduler, database_errors(folder):
        search = Search(config, space, folder)
        print(f"study_dir={folder}\ndatabase_path={search.database}", file=out, flush=True)
        search.run(scheduler)
        winner = search.check_winner(scheduler)
    print(f"best_config_path={winner.path}\nbest_settings={json.dumps(winner.point)}", file=out)
    for name in ("search_score", "check_score", "base_score"):
        print(f"{name}={getattr(winner, name)}", file=out)
    say(
        f"The winner scored {winner.search_score:.5g} in the search. On fresh seeds it scores "
        f"{winner.check_score:.5g}, and the base config {winner.base_score:.5g}."
    )
