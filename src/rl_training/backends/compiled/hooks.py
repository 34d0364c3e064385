"""All that the compiler takes from PyTorch's private parts. Without them, updates run on torch."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


_Mode = _private("torch.utils._python_dispatch", "TorchDispatchMode")
_decompositions = _private("torch._decomp", "decomposition_table") or {}
AVAILABLE = _Mode is not None and hasattr(torch.ops.aten.add.Tensor, "_schema")

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def dispatch_mode(handler: Handler) -> Any:
    """A context in which `handler(operator, args, kwargs)` runs each ATen operation."""

    class Mode(_Mode):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # True would import Dynamo, which takes seconds

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(func, args, kwargs or {})

    return Mode()


@functools.cache
def name_of(operator: Any) -> str:
    return str(operator._schema.name.partition("::")[2])


def decompose(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operation as the simpler ones that PyTorch knows for it, or gives NotImplemented."""
    result = operator.decompose(*args, **kwargs)
    if result is NotImplemented and not operator.is_view and operator in _decompositions:
        return _decompositions[operator](*args, **kwargs)
    return result


@functools.cache
def _parameters(operator: Any) -> list[tuple[str, Any, bool, bool, bool]]:
    return [
        (p.name, p.default_value, p.alias_info and p.alias_info.is_write, p.kwarg_only, p.is_out)
        for p in operator._schema.arguments
    ]


def arguments(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any], list[Any]]:
    """All positional and all keyword arguments, with their defaults, and those that it writes."""
    positional, named, written = [], {}, list[Any]()
    for at, (name, default, is_written, by_name, is_out) in enumerate(_parameters(operator)):
        value = args[at] if at < len(args) else kwargs.get(name, default)
        if is_written:
            written += value if isinstance(value, list | tuple) else [value]
        if not by_name:
            positional.append(value)
        elif not is_out:
            named[name] = value
    return positional, named, written


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_all_true(condition: torch.Tensor) -> torch.Tensor:
    return torch._is_all_true(condition)


def require(condition: torch.Tensor) -> None:
    """An assertion that is recorded, and so checked in every update."""
    torch._assert_async(condition)
