"""What an environment can do wrong, as errors that say what and where."""

import traceback

from rl_training.errors import InputError, TrainingError, describe

RAISED = (Exception, SystemExit)  # a game may call sys.exit() when its window is closed

_RESULTS = {
    "reset": "(observation, info)",
    "step": "(observation, reward, terminated, truncated, info)",
}
_LIBRARIES = ("gymnasium", "numpy", "rl_training")
_SIGNALLED = 128  # an exit status above this is 128 and a signal's number


class EnvironmentFault(TrainingError):
    """The environment raised an exception or returned something unusable."""


class EnvironmentLost(EnvironmentFault):
    """The machine that it was on has gone, and another can take its place."""


class RemoteError(Exception):
    """What went wrong in the environment's process."""


def located(error: BaseException) -> str:
    """The exception, and the innermost line of the environment's own code that it came through."""
    lines = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    what = describe(error)
    if isinstance(error, SystemExit):
        what = f"SystemExit: it called sys.exit({'' if error.code is None else repr(error.code)})"
    return what + "".join(lines[-1:])


def is_from_signal(error: BaseException) -> bool:
    """A signal's handler exits from inside whatever code is running."""
    return isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > _SIGNALLED


def fault_in(method: str, error: BaseException) -> BaseException:
    if isinstance(error, EnvironmentLost) or is_from_signal(error):
        return error
    if isinstance(error, RemoteError):
        return EnvironmentFault(f"the environment's {method} failed: {error}")
    return EnvironmentFault(f"the environment's {method} raised {located(error)}")


def bad_data(method: str, error: InputError | None = None) -> EnvironmentFault:
    problem = f"gave bad data. {error}" if error else f"must return {_RESULTS[method]}."
    return EnvironmentFault(f"the environment's {method} {problem}")
