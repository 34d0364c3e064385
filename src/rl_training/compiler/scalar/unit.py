"""One function that is being compiled: its code, and the attributes that it takes to be fixed."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_training.compiler.ir.elements import I64
from rl_training.compiler.runtime.identities import Identities
from rl_training.compiler.scalar.code import ScalarCode
from rl_training.compiler.scalar.objects import Objects, namespace_with
from rl_training.compiler.targets.llvm.builder import POINTER, Register


class Native(NamedTuple):
    """A compiled function, as other compiled code calls it."""

    address: int
    table: np.ndarray
    kinds: list[str]  # of its parameters
    kept: list[object]


def native_of(function: Any) -> Native | None:
    """A built-in function has what `built_in` was told to keep in the place of its module."""
    match function.__module__ if isinstance(function, types.BuiltinFunctionType) else None:
        case _, Native() as native:
            return native
    return None


def _package(function: Any) -> str:
    return str(function.__globals__["__name__"]).partition(".")[0]


class Unit:
    def __init__(self, root: Callable[..., Any]) -> None:
        self.code = ScalarCode()
        self.objects = Objects(self.code)
        self._packages = {_package(root), __name__.partition(".")[0]}
        self._read: dict[tuple[int, str], tuple[Any, Any]] = {}  # each with its owner and value
        self._written: set[tuple[int, str]] = set()

    def inlines(self, function: Any) -> bool:
        """A function from another package, such as a user's override, is left to Python."""
        function = function.__func__ if isinstance(function, types.MethodType) else function
        if not isinstance(function, types.FunctionType) or "in_python" in vars(function):
            return False
        return _package(function) in self._packages

    def call(self, native: Native, values: Sequence[Any]) -> Register:
        code = self.code
        code.kept.append(native)
        operands = [
            self.objects.pointer(value) if kind == POINTER else code.cast(value, kind)
            for kind, value in zip(native.kinds, values, strict=True)
        ]
        callee, table = (
            code.from_table(x, POINTER) for x in (native.address, native.table.ctypes.data)
        )
        result = code.call(callee, I64, table, *operands)
        self.objects.pass_on_errors()
        return result

    def _require_apart(self, place: tuple[int, str]) -> None:
        if place in self._read and place in self._written:
            raise TypeError(f"The code sets {place[1]}, so it must read it through `current`.")

    def read(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        is_fixed = isinstance(owner, types.ModuleType | tuple)
        if not is_fixed and getattr(owner, name) is value:  # a method is bound anew each time
            self._read[id(owner), name] = owner, value
            self._require_apart((id(owner), name))
        return value

    def write(self, owner: Any, name: str, value: Any) -> None:
        self._written.add((id(owner), name))
        self._require_apart((id(owner), name))
        self.objects.set(owner, name, value)

    def test(self) -> Callable[[], int]:
        """Whether each attribute that was read once still holds the same object."""
        identities = Identities()
        for (_, name), (owner, value) in self._read.items():
            if namespace := namespace_with(owner, name):
                identities.item(namespace, name, value)
            else:
                identities.attribute(owner, name, value)
        return identities.test()
