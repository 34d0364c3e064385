"""The commands for many runs: `study`, `tune` and `train --seeds`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from rl_training.cli import options
from rl_training.cli.options import flag
from rl_training.cli.terminal import FAILED, command, one_line, say, show_run, show_table
from rl_training.errors import InputError, TrainingError, require_extra

if TYPE_CHECKING:
    from rl_training.studies.planning import Study
    from rl_training.studies.scheduler import Scheduler

Resources = tuple[options.Imports, options.Ray, options.Workers]


@contextlib.contextmanager
def _scheduler(folder: Path, resources: Resources) -> Iterator["Scheduler"]:
    from rl_training.run.folder import sole_writer
    from rl_training.studies.scheduler import Scheduler

    scheduler = Scheduler(resources[0] or [], *resources[1:])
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


def study(
    config: Annotated[Path, flag("FILE", "A study file.")],
    seeds: options.Seeds = None,
    output_dir: options.OutputDir = None,
    run_dir: options.RunDir = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    imports: options.Imports = None,
) -> None:
    """Train variants x environments x seeds.

    Repeating the command finishes what is left.
    """
    with command(imports) as out:
        from rl_training.config.reading import read_config
        from rl_training.studies.planning import plan_study, seeds_in

        options.require_one_place(output_dir, run_dir)
        source = read_config(config)
        if seeds is not None:
            source.set(f"seeds={list(seeds_in(seeds))}")
        run_all(out, plan_study(source, output_dir, run_dir), (imports, ray, workers))


def run_all(out: TextIO, study: "Study", resources: Resources) -> None:
    from rl_training.analysis.comparison import Comparison
    from rl_training.analysis.results import load_results
    from rl_training.studies.running import jobs_to_run, run_study

    jobs_to_run(study)  # a folder with other runs is refused before a cluster is joined
    with _scheduler(study.folder, resources) as scheduler:
        print(f"study_dir={study.folder}", file=out, flush=True)
        errors = run_study(study, scheduler)
    for job in study.jobs:
        folder = job.folder
        if job in errors:
            print(f"run_dir={folder.path}\nerror={one_line(errors[job])}", file=out)
        else:
            backend = json.loads(folder.metadata.read_bytes())["backend"]
            show_run(out, folder.result(job.finished() or {}), backend)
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
    config: Annotated[Path, flag("FILE", "A tuning file.")],
    output_dir: options.OutputDir = None,
    run_dir: options.RunDir = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    imports: options.Imports = None,
) -> None:
    """Search for settings, and check the winner on fresh seeds.

    Repeating the command goes on.
    """
    with command(imports) as out:
        options.require_one_place(output_dir, run_dir)
        require_extra("tune", "tune", "optuna")
        from rl_training.studies.tuning import Search, database_errors, plan_search

        keys, space, folder = plan_search(config, output_dir, run_dir)
        with _scheduler(folder, (imports, ray, workers)) as scheduler, database_errors(folder):
            search = Search(keys, space, folder)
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
