"""Writes the instructions that read, change and call Python's objects.

They use only functions of CPython's stable interface. An exception ends the compiled function.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_training.compiler.ir.elements import BOOL, F64, I32, I64
from rl_training.compiler.scalar.code import Array, ScalarCode
from rl_training.compiler.targets.llvm.builder import POINTER, Register

_BOXES = {I64: "PyLong_FromLongLong", F64: "PyFloat_FromDouble"}
_READERS = {I64: "PyLong_AsLongLong", F64: "PyFloat_AsDouble"}


class Reference(NamedTuple):
    """An object that is known only when the code runs. It must be used once, which releases it."""

    pointer: Register


def namespace_with(owner: Any, name: str) -> dict[str, Any] | None:
    """The owner's dict, if the attribute is simply an item of it, which takes half the time."""
    kind, namespace = type(owner), getattr(owner, "__dict__", None)
    hooks = (getattr(kind, x) is getattr(object, x) for x in ("__getattribute__", "__setattr__"))
    is_plain = type(namespace) is dict and name in namespace and not hasattr(kind, name)
    return namespace if is_plain and all(hooks) else None


class Objects:
    def __init__(self, code: ScalarCode) -> None:
        self._code = code
        self._functions: dict[str, Register] = {}
        self._known: dict[int, Register] = {}

    def _function(self, name: str) -> Register:
        if name not in self._functions:
            self._functions[name] = self._code.pointer_to(ctypes.pythonapi[name])
        return self._functions[name]

    def _api(self, name: str, returns: str, *operands: Register) -> Register:
        return self._code.call(self._function(name), returns, *operands)

    def _unless_raised(self, test: str) -> None:
        self._code.jump("raised", unless=self._code.emit(test, BOOL))

    def pass_on_errors(self) -> None:
        self._unless_raised(f"icmp eq {self._api('PyErr_Occurred', POINTER)}, null")

    def run_signal_handlers(self) -> None:
        self._unless_raised(f"icmp eq {self._api('PyErr_CheckSignals', I32)}, 0")

    def release(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, Reference):
                self._api("Py_DecRef", "void", value.pointer)

    def keep(self, pointer: Register) -> Reference:
        self._api("Py_IncRef", "void", pointer)
        return Reference(pointer)

    def or_none(self, pointer: Register) -> Reference:
        """From a reference or a null."""
        code, none = self._code, self.pointer(None)
        is_null = code.emit(f"icmp eq {pointer}, null", BOOL)
        self.keep(code.emit(f"select {is_null}, {none}, ptr null", POINTER))
        return Reference(code.emit(f"select {is_null}, {none}, {pointer}", POINTER))

    def _made_from(self, name: str, boxed: list[Any], arguments: str) -> Reference:
        """By a function of a variable number of objects, which go where `arguments` has {}."""
        operands = arguments.format(", ".join(str(self.pointer(value)) for value in boxed))
        first, callee = operands.partition(" ")[0], self._function(name).name
        result = self._code.emit(f"call ptr ({first}, ...) {callee}({operands})", POINTER)
        self.release(*boxed)
        self._unless_raised(f"icmp ne {result}, null")
        return Reference(result)

    def _boxed(self, value: Any) -> Any:
        if type(value) is tuple and value:
            items = list(map(self._boxed, value))
            return self._made_from("PyTuple_Pack", items, f"i64 {len(items)}, {{}}")
        if not isinstance(value, Register) or value.kind not in _BOXES:
            return value
        pointer = self._api(_BOXES[value.kind], POINTER, value)
        self._unless_raised(f"icmp ne {pointer}, null")
        return Reference(pointer)

    def pointer(self, value: Any) -> Register:
        """To any value but a computed number."""
        if isinstance(value, Reference):
            return value.pointer
        if isinstance(value, Register) and value.kind == BOOL:
            either = f"{self.pointer(True)}, {self.pointer(False)}"
            return self._code.emit(f"select {value}, {either}", POINTER)
        if isinstance(value, Register):
            return value
        if isinstance(value, Array) and (value := value.whole) is None:
            raise TypeError("Python can be given only a whole array.")
        if id(value) not in self._known:
            self._code.kept.append(value)
            self._known[id(value)] = self._code.from_table(id(value), POINTER)
        return self._known[id(value)]

    def get(self, owner: Any, name: str) -> Reference:
        plain = namespace_with(owner, name)
        operands = map(self.pointer, (plain or owner, sys.intern(name)))
        found = self._api("PyObject_GetItem" if plain else "PyObject_GetAttr", POINTER, *operands)
        self._unless_raised(f"icmp ne {found}, null")
        return Reference(found)

    def set(self, owner: Any, name: str, value: Any) -> None:
        plain, boxed = namespace_with(owner, name), self._boxed(value)
        operands = map(self.pointer, (plain or owner, sys.intern(name), boxed))
        status = self._api("PyDict_SetItem" if plain else "PyObject_SetAttr", I32, *operands)
        self.release(boxed)
        self._unless_raised(f"icmp eq {status}, 0")

    def call(self, function: Any, arguments: Sequence[Any]) -> Reference:
        boxed = [function, *map(self._boxed, arguments)]
        return self._made_from("PyObject_CallFunctionObjArgs", boxed, "{}, ptr null")

    def type_of(self, pointer: Register) -> Register:
        place = self._code.emit(
            f"getelementptr i8, {pointer}, i64 {object.__basicsize__ - 8}", POINTER
        )
        return self._code.emit(f"load ptr, {place}", POINTER)

    def length(self, pointer: Register) -> Register:
        length = self._api("PyObject_Size", I64, pointer)
        self._unless_raised(f"icmp sge {length}, 0")
        return length

    def item(self, pointer: Register, index: Register) -> Register:
        """Of a tuple, which keeps it alive."""
        item = self._api("PyTuple_GetItem", POINTER, pointer, index)
        self._unless_raised(f"icmp ne {item}, null")
        return item

    def number(self, value: Reference | Register, kind: str) -> Register:
        if kind == BOOL:
            truth = self._api("PyObject_IsTrue", I32, self.pointer(value))
            self.release(value)
            self._unless_raised(f"icmp sge {truth}, 0")
            return self._code.emit(f"icmp ne {truth}, 0", BOOL)
        number, end = self._api(_READERS[kind], kind, self.pointer(value)), self._code.label()
        self.release(value)
        self._code.jump(end, unless=self._code.compare("eq", number, -1))
        self.pass_on_errors()
        self._code.begin(end)
        return number

    def compare(self, name: str, left: Any, right: Any) -> Register:
        """Their identities, by `eq` or `ne`."""
        result = self._code.emit(
            f"icmp {name} {self.pointer(left)}, {self.pointer(right).name}", BOOL
        )
        self.release(left, right)
        return result
