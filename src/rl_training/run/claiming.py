"""Whether a run that goes on may still write to the folder that it came from."""

import contextlib
import logging

from rl_training.errors import InputError, warn
from rl_training.run.run import Run

_log = logging.getLogger(__name__)


def leave_another_task(run: Run, folder_lock: contextlib.ExitStack) -> None:
    """Scores on other environments must not stand in the way of a new best checkpoint."""
    location = run.location
    if substitution := run.own.substitution(run.config, training=True):
        # Where nothing has been scored yet, no record is made untrue.
        (_log.warning if run.progress.best_return is None else warn)(substitution)
    if run.own.may_differ() and run.progress.best_return is not None:
        if location is None or not location.folder.best.exists():
            if run.own.recorded is not None:
                run.progress.best_return = None
        elif scores := run.changed_scores(location.folder.best):
            change = (
                f"The environment is not the one that {location.folder.path} was scored on: "
                f"its best checkpoint scored {scores[0]:.6g} there, and {scores[1]:.6g} here."
            )
            if location.pinned:
                raise InputError(f"{change} Go on from Python, with the run's env=.")
            warn(f"{change} Training goes on in a new folder, with a new best checkpoint.")
            folder_lock.close()
            run.location, run.progress.best_return = None, None
    run.own.record()


def claim_own_folder(run: Run, stack: contextlib.ExitStack) -> None:
    """Lock the run's folder, or give it up if its history has moved on without this run."""
    location = run.location
    if location is None:
        return
    folder = location.folder
    with contextlib.ExitStack() as attempt:
        attempt.enter_context(folder.writing())
        own = folder.previous if location.fell_back else folder.latest
        if folder.digest_of(own) == location.digest:
            stack.enter_context(attempt.pop_all())
            return
    if location.pinned:
        raise InputError(f"Another process has just changed {folder.path}. Try again.")
    warn(f"{folder.path} has moved on from this checkpoint, so training goes on in a new folder.")
    run.location = None
