"""The running statistics of wrappers: read, put back, frozen, and as bytes for a checkpoint.

A wrapper has them if it has Gymnasium's switch `update_running_mean`, and they are then all of its
numbers and arrays. So has an observation wrapper whose numbers carry over from one episode into the
next, and any wrapper that is, or holds, an object with `mean`, `var` and `count`.
"""

import collections
import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from rl_training.envs.probing import first_observation, is_users_wrapper, samples_for, twin_of
from rl_training.storage.tree import StoredArray, read

Statistics = dict[str, Any]  # numbers and arrays, by names such as NormalizeReward0.return_rms.var

_SWITCH = "update_running_mean"
_MOMENTS = frozenset({"mean", "var", "count"})


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iuf"
    return type(value) in (int, float)


def _has_moments(value: Any) -> bool:
    return getattr(value, "__dict__", {}).keys() >= _MOMENTS


class WrapperStatistics:
    """Those of one wrapper."""

    def __init__(self, wrapper: Any, name: str, everything: bool = False) -> None:
        """With `everything`, they are all its numbers, and those of the objects that it holds."""
        self.wrapper, self.name, self._everything = wrapper, name, everything
        self._has_switch = hasattr(wrapper, _SWITCH)
        self._settings: Statistics = {}  # plain numbers that are still as they were made
        self._settings = {k: v for k, v in self.read().items() if type(v) in (int, float)}

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        """Each value's name, and the attributes that have it under a key."""
        own = vars(self.wrapper)
        if self._everything or self._has_switch or _has_moments(self.wrapper):
            for key in own if self._everything or self._has_switch else sorted(_MOMENTS):
                yield f"{self.name}.{key}", own, key
        for attribute, value in own.items():
            if self._everything and not attribute.endswith(("env", "_space")):
                inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                yield from ((f"{self.name}.{attribute}.{key}", inner, key) for key in inner)
                continue
            held = value.items() if isinstance(value, dict) else [("", value)]
            for part, moments in held:
                if attribute != "env" and _has_moments(moments):
                    for key in sorted(_MOMENTS):
                        yield f"{self.name}.{attribute}{part}.{key}", vars(moments), key

    def is_running(self) -> bool:
        return getattr(self.wrapper, _SWITCH, True) and any(self._places())

    def is_in(self, statistics: Statistics) -> bool:
        return any(name in statistics for name, _, _ in self._places())

    def read(self) -> Statistics:
        values = ((name, owner[key]) for name, owner, key in self._places())
        return {
            name: copy.copy(value)
            for name, value in values
            if _is_numeric(value)
            and not (type(value) in (int, float) and value == self._settings.get(name))
        }

    def write(self, statistics: Statistics) -> None:
        """An array with a row for each copy does not fit another number of copies, and stays."""
        for name, owner, key in list(self._places()):
            if (value := statistics.get(name, self._settings.get(name))) is None:
                continue
            if not np.shape(owner[key]) or np.shape(owner[key]) == np.shape(value):
                owner[key] = copy.copy(value)

    @contextlib.contextmanager
    def frozen_at(self, statistics: Statistics) -> Iterator[None]:
        """Without a switch it still takes in what it sees, which is then undone."""
        if self._has_switch:
            setattr(self.wrapper, _SWITCH, False)
        try:
            yield
        finally:
            if self._has_switch:
                setattr(self.wrapper, _SWITCH, True)
            else:
                self.write(statistics)


def _carries_over(wrapper: Any) -> bool:
    """Whether earlier episodes change its observations, until its numbers are put back."""
    is_unknown = is_users_wrapper(wrapper) and not hasattr(wrapper, _SWITCH)
    if not (is_unknown and isinstance(wrapper, gymnasium.ObservationWrapper)):
        return False
    try:
        twin, (sample, *others) = twin_of(wrapper), samples_for(wrapper, 9)
        numbers = WrapperStatistics(twin, "", everything=True)
        first_observation(twin, others.pop())  # some make their arrays only now
        at_first, before = numbers.read(), first_observation(twin, sample)
        for other in others:
            first_observation(twin, other)
        after = first_observation(twin, sample)
        numbers.write(at_first)
        again = first_observation(twin, sample)
    except Exception:  # it needs the real environment
        return False
    return data_equivalence(before, again, True) and not data_equivalence(before, after, True)


def with_statistics(wrappers: list[Any]) -> list[WrapperStatistics]:
    """Of these wrappers, the outermost first, those whose statistics are running."""
    found, seen = [], collections.Counter[str]()
    for wrapper in reversed(wrappers):
        kind = type(wrapper).__name__
        own = WrapperStatistics(wrapper, name := f"{kind}{seen[kind]}")
        if not own.is_running() and _carries_over(wrapper):
            own = WrapperStatistics(wrapper, name, everything=True)
        found.append(own)
        seen[kind] += 1
    return [each for each in found if each.is_running()]


def numbers_in(thing: Any, depth: int = 2) -> list[bytes]:
    """The numbers and arrays that a wrapper has, or that the objects it holds have."""
    if _is_numeric(thing):
        return [np.asarray(thing).tobytes()]
    parts = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    inner = [part for name, part in parts.items() if depth and name != "env"]
    return [number for part in inner for number in numbers_in(part, depth - 1)]


def packed(each: list[Statistics | None]) -> np.ndarray | None:
    """One array, however many environments there are. JSON keeps every bit of a float."""

    def typed(value: Any) -> list[Any]:
        return [None, value] if type(value) in (int, float) else [value.dtype.name, value.tolist()]

    if all(statistics is None for statistics in each):
        return None
    plain = [one and {name: typed(value) for name, value in one.items()} for one in each]
    return np.frombuffer(json.dumps(plain).encode(), np.uint8)


def unpacked(array: StoredArray | np.ndarray | None, count: int) -> list[Statistics | None]:
    def value_of(dtype: str | None, plain: Any) -> Any:
        value = plain if dtype is None else np.array(plain, dtype)[()]
        if not _is_numeric(value):
            raise ValueError("a wrapper's statistics are not numbers")
        return value

    if array is None:
        return [None] * count
    plain = json.loads(read(array, array.shape, np.uint8).tobytes())
    if len(plain) != count:
        raise ValueError(f"there are statistics for {len(plain)} environments, not {count}")
    return [one and {name: value_of(*typed) for name, typed in one.items()} for one in plain]
