"""Telling users' environment functions apart, from their code and the values that they hold."""

import functools
import hashlib
import itertools
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_SIMPLE = (bool, int, float, str, bytes, type(None), np.generic, os.PathLike)
_MOST_PARTS = 100_000
_DEEPEST = 12


class _Walk:
    """It goes into functions and classes of the factory's own package, and only names others."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[int, Any] = {}

    def parts(self, thing: Any, depth: int = 0) -> Iterator[str]:
        if isinstance(thing, _SIMPLE):
            yield repr(thing)
        elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            yield hashlib.sha256(thing.tobytes()).hexdigest()
        elif depth < _DEEPEST and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            yield _name(thing) if isinstance(thing, type) else type(thing).__name__
            for part in self._inside(thing):
                yield from self.parts(part, depth + 1)

    def _is_own(self, thing: Any) -> bool:
        return _package(thing) in (self._package, "__main__")

    def _inside(self, thing: Any) -> list[Any]:
        if isinstance(thing, Mapping):
            return [part for pair in thing.items() for part in pair]
        if isinstance(thing, list | tuple):
            return list(thing)
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        if isinstance(thing, types.CodeType):
            return [thing.co_code, thing.co_names, thing.co_consts]
        if isinstance(thing, types.FunctionType):
            return self._inside_function(thing) if self._is_own(thing) else [_name(thing)]
        if isinstance(thing, type):
            return [_public(vars(kind)) for kind in thing.__mro__ if self._is_own(kind)]
        if isinstance(thing, types.ModuleType):
            return [thing.__name__]
        plain = self._is_own(type(thing)) or type(thing).__name__.endswith("Namespace")
        return [type(thing), getattr(thing, "__dict__", None)] if plain else []

    @staticmethod
    def _inside_function(function: types.FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        return [
            code,
            function.__defaults__,
            function.__kwdefaults__,
            *(cell.cell_contents for cell in cells),
            *(scope[name] for name in code.co_names if name in scope),
        ]


def _public(members: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in members.items() if not k.startswith("__") or k == "__init__"}


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def identity(factory: Any) -> str | None:
    """`module.name#digest`. Functions with the same digest are taken to make the same task."""
    if factory is None:
        return None
    inner = factory
    while isinstance(inner, functools.partial):
        inner = inner.func
    parts = itertools.islice(_Walk(_package(inner)).parts(factory), _MOST_PARTS)
    return f"{_name(inner)}#{hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:12]}"
