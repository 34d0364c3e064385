"""The base of all settings classes, and field types that take values as people write them."""

import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from rl_training.errors import ConfigError, suggest

COMMA_NUMBER = re.compile(r"[-+]?\d+(\.\d{3})*(,\d+)+(\.\d+)?([eE][-+]?\d+)?")
COMMA_ADVICE = (
    "has a comma, which could mark decimals, thousands or a list. "
    "Write a number like 0.99 or 50_000, and a list like [64, 64]"
)
DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


class DottedThousands(float):
    """A number written like `50.000`: fine as a fraction, but ambiguous as a count."""


def _number(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if COMMA_NUMBER.fullmatch(text):
            raise ValueError(COMMA_ADVICE)
        for parse in (int, DottedThousands if DOTTED_THOUSANDS.fullmatch(text) else float):
            try:
                return parse(text)
            except ValueError:
                continue
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError("is not a number")
    return value


def _real(value: Any) -> float:
    number = _number(value)
    if not abs(number) < 1e30:
        raise ValueError("is not a finite number below 1e30")
    return float(number)


def _whole(value: Any) -> int:
    number = _number(value)
    if isinstance(number, DottedThousands):
        raise ValueError(
            f"was written {number:.3f}, where the point could mark decimals or thousands. "
            f"Write {number:.0f} or {number * 1000:_.0f}"
        )
    if not abs(number) < 2**64 or number != math.floor(number):
        raise ValueError("is not a whole number below 2**64")
    return int(number)


def _real_or_auto(value: Any) -> float | str:
    return "auto" if spelled(value) == "auto" else _real(value)


def _flag_or_auto(value: Any) -> bool | str:
    if isinstance(name := spelled(value), bool) or name == "auto":
        return name
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("is not true, false or auto") from None


def _sizes(value: Any) -> Any:
    if (isinstance(value, str) and "," in value) or isinstance(value, Mapping | set):
        raise ValueError("is not a list. Write one like [64, 64]")
    return [value] if isinstance(value, str | numbers.Real) else value


def spelled(value: Any) -> Any:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _mapping(value: Any) -> Any:
    return {} if value is None else value


def _path(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("is not a path")
    return value


IsName = BeforeValidator(spelled)
IsWhole = BeforeValidator(_whole)
IsReal = BeforeValidator(_real)

Real = Annotated[float, IsReal]
RealOrAuto = Annotated[float | Literal["auto"], BeforeValidator(_real_or_auto)]
FlagOrAuto = Annotated[bool | Literal["auto"], BeforeValidator(_flag_or_auto)]
Positive = Annotated[float, Field(gt=0), IsReal]
NonNegative = Annotated[float, Field(ge=0), IsReal]
Fraction = Annotated[float, Field(ge=0, le=1), IsReal]
Count = Annotated[int, Field(ge=0), IsWhole]
PositiveCount = Annotated[int, Field(ge=1), IsWhole]
Sizes = Annotated[tuple[PositiveCount, ...], Field(max_length=64), BeforeValidator(_sizes)]
FileName = Annotated[str, BeforeValidator(_path)]
Keywords = Annotated[dict[str, Any], BeforeValidator(_mapping)]

_RANGES = {
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:g}",
}

# What other libraries call our keys. The nearest spelling would often be another key.
_OUR_NAMES = {
    "buffer_size": "buffer_capacity",
    "discount": "gamma",
    "env": "env_id",
    "eval_freq": "eval_interval",
    "exploration_final_eps": "epsilon_end",
    "exploration_initial_eps": "epsilon_start",
    "grad_clip": "max_grad_norm",
    "gradient_clip": "max_grad_norm",
    "lr": "learning_rate",
    "n_envs": "num_envs",
    "n_eval_episodes": "eval_episodes",
    "n_timesteps": "total_timesteps",
    "net_arch": "hidden_sizes",
}

Self = TypeVar("Self", bound="Section")


class UnknownKeysError(ConfigError):
    """One or more keys are unknown. Each has a line of the message."""

    def __init__(self, message: str, key: tuple[str, ...] = ()) -> None:
        super().__init__(message, key)
        self.parts = [ConfigError(message, key)]

    @classmethod
    def of(cls, parts: list[ConfigError]) -> "UnknownKeysError":
        error = cls("\n".join(map(str, parts)), parts[0].key)
        error.parts = parts
        return error


def reworded(error: ConfigError, reword: Callable[[ConfigError], ConfigError]) -> ConfigError:
    """Apply `reword` to the error, or to each of its parts."""
    if isinstance(error, UnknownKeysError):
        return UnknownKeysError.of([reword(part) for part in error.parts])
    return reword(error)


def by_name(values: Mapping[Any, Any], prefix: tuple[str, ...] = ()) -> dict[str, Any]:
    """`values` with its keys in their one spelling: lower case, with underscores."""
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = spelled(str(key))
        if name in named:
            raise ConfigError(f"{'.'.join((*prefix, name))} is given twice.", (*prefix, name))
        named[name] = value
    return named


class Section(BaseModel):
    """Frozen, checked settings. Anything wrong raises one `ConfigError` that names the key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    prefix: ClassVar[tuple[str, ...]] = ()  # where these keys are in a config file

    def __init__(self, /, **values: Any) -> None:
        values = by_name(values, self.prefix)
        if unknown := [name for name in values if name not in type(self).model_fields]:
            raise self._unknown(unknown)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise self._first_problem(error) from None
        self._check()

    def _check(self) -> None:
        """Refuse values that do not fit each other."""

    def _unknown(self, names: list[str]) -> UnknownKeysError:
        parts, given = [], set()
        for name in names:
            ours = _OUR_NAMES.get(name)
            advice = f"Here it is '{ours}'." if ours in type(self).model_fields else None
            advice = advice or self._advice_for(name)
            repeated = advice in given and advice.startswith("Choices")
            parts.append(self.error(name, f"is not a known key. {'' if repeated else advice}"))
            given.add(advice)
        return UnknownKeysError.of(parts)

    def _advice_for(self, unknown_key: str) -> str:
        return suggest(unknown_key, type(self).model_fields)

    def replace(self: Self, **changes: Any) -> Self:
        """A checked copy with some values changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @classmethod
    def error(cls, name: str, problem: str) -> ConfigError:
        key = (*cls.prefix, name)
        return ConfigError(f"{'.'.join(key)} {problem}".strip(), key)

    @classmethod
    def _first_problem(cls, error: ValidationError) -> ConfigError:
        problem = error.errors()[0]
        name, kind, context = str(problem["loc"][0]), problem["type"], problem.get("ctx", {})
        if kind == "missing":
            return cls.error(name, "is required.")
        if isinstance(context.get("error"), ConfigError):
            return context["error"]
        if kind in _RANGES:
            cause = f"is out of range. It must be {_RANGES[kind].format(**context)}."
        elif kind == "literal_error":
            choices = re.findall(r"'(\w+)'", context["expected"])
            cause = f"is not a choice. {suggest(str(problem['input']), choices)}"
        elif kind == "value_error":
            cause = f"{context['error']}."
        else:
            cause = f"does not fit. {problem['msg']}."
        shown = "an empty value" if problem["input"] is None else reprlib.repr(problem["input"])
        key = (*cls.prefix, name)
        return ConfigError(f"{'.'.join(key)}: {shown} {cause}", key)


def whole_number(value: Any, name: str, least: int) -> int:
    """An argument that counts something."""
    try:
        number = _whole(value)
    except ValueError as error:
        raise ConfigError(f"{name}: {reprlib.repr(value)} {error}.") from None
    if number < least:
        raise ConfigError(f"{name}: {number} is out of range. It must be at least {least}.")
    return number


def positive_count(value: Any, name: str) -> int:
    return whole_number(value, name, 1)
