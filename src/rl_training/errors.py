"""The errors and the warning that the library raises."""

import difflib
import importlib.util
import warnings
from collections.abc import Iterable

__all__ = ["CheckpointError", "ConfigError", "InputError", "NotCompiledError"]
__all__ += ["TrainingError", "TrainingWarning"]


class InputError(ValueError):
    """Input was refused, and nothing was changed. The command line exits with status 2."""


class ConfigError(InputError):
    """A setting is unknown, out of range or does not fit the others.

    Attributes:
        key: The setting's place in a config, such as `("algo_kwargs", "gamma")`, or `()`.
    """

    def __init__(self, message: str, key: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class IgnoredKeyError(ConfigError):
    """A setting would have no effect beside the others."""


class CheckpointError(InputError):
    """A checkpoint is missing, damaged or of a newer format, or the file is not a checkpoint."""


class DamagedCheckpointError(CheckpointError):
    """The file's bytes are not what was written, so an earlier copy is the way back."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is no file at the path."""


class CallOrderError(InputError, RuntimeError):
    """A step-wise method was called at the wrong point of an episode."""


class TrainingError(RuntimeError):
    """A run failed after it had begun. The command line exits with status 1."""


class NotCompiledError(ConfigError, TrainingError):
    """`backend: fused` is set, but the update cannot be compiled. The first updates raise it."""

    def __init__(self, cause: str) -> None:
        problem = f"backend: fused cannot be used: {cause}. Use auto or torch."
        super().__init__(problem, ("backend",))


class TrainingWarning(UserWarning):
    """Training continues, but perhaps not as you intended. The message says why."""


def warn(message: str) -> None:
    warnings.warn(message, TrainingWarning, stacklevel=3)


def describe(error: BaseException) -> str:
    """An exception from other people's code, as one phrase."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def missing_extra(name: str, extra: str) -> ConfigError:
    return ConfigError(
        f'{name} needs the {extra} extra. In a clone of rl-training, run: pip install ".[{extra}]"'
    )


def require_extra(name: str, extra: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in modules):
        raise missing_extra(name, extra)


def _resembles(name: str, choice: str) -> bool:
    """Whether `name` could be `choice` mistyped, cut short or added to. One shared word is not."""
    shorter, longer = sorted((name, choice), key=len)
    least = 0.75 if len(longer) > 3 else 0.6  # which allows one wrong letter in three
    return (
        difflib.SequenceMatcher(None, name, choice).ratio() >= least
        or sorted(name) == sorted(choice)
        or (len(shorter) > 2 and shorter in longer)
    )


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence with the choice that resembles `name`, and with all choices if they are few."""
    by_case = {choice.lower(): choice for choice in choices}
    alike = [choice for choice in by_case if _resembles(name.lower(), choice)]
    nearest = difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0)
    sentences = [f"Did you mean '{by_case[match]}'?" for match in nearest]
    if len(by_case) <= 12 or (not nearest and len(by_case) <= 40):
        sentences.append(f"Choices: {', '.join(sorted(by_case.values()))}.")
    return " ".join(sentences)
