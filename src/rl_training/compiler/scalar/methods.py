"""Compiles a method that loops over NumPy arrays, with the methods that it calls.

NumPy takes about a microsecond for each operation, however few the rows, so work on a few rows is
written as plain loops and compiled. They mean the same when Python runs them, within these rules:

- Attributes are read once, by `compiled`. What changes afterwards must be in an array.
- A branch on None, a bool or an empty sequence is decided then, and a loop over one is unrolled.
- Numbers are int64 or float64, and a variable keeps the type of its first value.
- Indices are not negative, and `//` and `%` are unsigned. Only vectors are copied whole.
"""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_training.compiler.ir.elements import BOOL, F64, I64
from rl_training.compiler.runtime.calling import built_in
from rl_training.compiler.scalar.code import Array, ScalarCode, kind_of
from rl_training.compiler.targets.llvm.builder import POINTER, Register
from rl_training.compiler.targets.llvm.loading import address
from rl_training.compiler.targets.target import host_target

_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "div", "Pow": "pow"}
_ARITHMETIC |= {"FloorDiv": "udiv", "Mod": "urem", "BitAnd": "and", "BitOr": "or"}
_ARITHMETIC |= {"BitXor": "xor", "LShift": "shl", "RShift": "ashr"}
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_DRAWS = {"random": ("next_double", F64), "random_raw": ("next_uint64", I64)}
_PARAMETERS = {int: I64, bool: I64, float: F64, object: POINTER}
_CASTS: dict[Any, str] = {int: I64, float: F64, bool: BOOL}


class _Variable(NamedTuple):
    pointer: Register
    kind: str


@dataclass
class _Method:
    """One of an array's or a generator's, before it is called."""

    call: Callable[..., Any]


def vector_in(given: object, dtype: type) -> np.ndarray:
    """`given` if it is a contiguous NumPy vector of this type, and otherwise an empty vector."""
    if type(given) is np.ndarray and given.dtype is np.dtype(dtype):
        return given if given.strides == (given.itemsize,) else np.zeros(0, dtype)
    return np.zeros(0, dtype)


def call_out(function: Callable[[], Any]) -> None:
    """Calls a Python object from compiled code. An exception ends that code, and is passed on."""
    function()


@functools.cache
def _definition(function: Callable[..., Any]) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


class _Inliner(ast.NodeVisitor):
    """One call of a function. A value is a `Register`, an `Array`, or any object known by now."""

    def __init__(self, code: ScalarCode, function: Any, arguments: list[Any]) -> None:
        if isinstance(function, types.MethodType):
            function, arguments = function.__func__, [function.__self__, *arguments]
        self._code, self._globals = code, function.__builtins__ | function.__globals__
        self._locals: dict[str, Any] = {}
        self._end, definition = code.label(), _definition(function)
        for parameter, value in zip(definition.args.args, arguments, strict=True):
            self._set(parameter.arg, value)
        self._run(definition.body)
        code.begin(self._end)
        self.result = self._get("return") if "return" in self._locals else None

    def generic_visit(self, node: ast.AST) -> None:
        raise SyntaxError(f"This cannot be compiled: {ast.unparse(node)}")

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _get(self, name: str) -> Any:
        value = self._locals[name] if name in self._locals else self._globals[name]
        if isinstance(value, _Variable):
            return self._code.emit(f"load {value.kind}, {value.pointer}", value.kind)
        return value

    def _set(self, name: str, value: Any) -> None:
        if not isinstance(value, Register | int | float):
            self._locals[name] = self._known(value)
            return
        if name not in self._locals:
            self._locals[name] = _Variable(self._code.variable(kind_of(value)), kind_of(value))
        pointer, kind = self._locals[name]
        if kind != F64 and kind_of(value) == F64:
            raise TypeError(f"{name} began as an integer.")
        self._code.emit(f"store {self._code.cast(value, kind)}, {pointer}")

    def _known(self, value: Any) -> Any:
        return self._code.array(value) if isinstance(value, np.ndarray | memoryview) else value

    def _truth(self, node: ast.expr) -> Register | bool:
        value = self.visit(node)
        return self._code.cast(value, BOOL) if isinstance(value, Register) else bool(value)

    def _count(self, start: Any, stop: Any, body: Callable[[Register], None]) -> None:
        code = self._code
        top, end = code.label(), code.label()
        self._set(top, start)
        code.begin(top)
        number = self._get(top)
        code.jump(end, unless=code.compare("lt", number, stop))
        self._set(top, code.arithmetic("add", number, 1))
        body(number)
        code.jump(top)
        code.begin(end)

    # Statements

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assert(self, node: ast.Assert) -> None:
        """These are for the type checker."""

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def _assign(self, target: ast.expr, value: Any) -> None:
        code = self._code
        if isinstance(target, ast.Name):
            self._set(target.id, value)
        elif isinstance(target, ast.Tuple):
            for element, item in zip(target.elts, value, strict=True):
                self._assign(element, item)
        elif not isinstance(target, ast.Subscript):
            self.generic_visit(target)
        elif isinstance(value, Array):
            code.copy(self._part(target), value)
        elif (part := self._part(target)).shape:
            self._count(0, part.shape[0], lambda at: code.store(code.row(part, at), value))
        else:
            code.store(part, value)

    def visit_Return(self, node: ast.Return) -> None:
        if node.value is not None:
            self._set("return", self.visit(node.value))
        self._code.jump(self._end)

    def visit_If(self, node: ast.If) -> None:
        code, test = self._code, self._truth(node.test)
        if isinstance(test, bool):
            self._run(node.body if test else node.orelse)
            return
        otherwise, end = code.label(), code.label()
        code.jump(otherwise, unless=test)
        self._run(node.body)
        code.jump(end)
        code.begin(otherwise)
        self._run(node.orelse)
        code.begin(end)

    def visit_While(self, node: ast.While) -> None:
        code = self._code
        top, end = code.label(), code.label()
        code.begin(top)
        code.jump(end, unless=code.cast(self._truth(node.test), BOOL))
        self._run(node.body)
        code.jump(top)
        code.begin(end)

    def visit_For(self, node: ast.For) -> None:
        def body(value: Any) -> None:
            self._assign(node.target, value)
            self._run(node.body)

        items = self.visit(node.iter)
        if isinstance(items, slice):
            self._count(items.start, items.stop, body)
        else:
            for item in items:
                body(item)

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self._get(node.id)

    def visit_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self.visit, node.elts))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        code, owner = self._code, self.visit(node.value)
        if isinstance(owner, Array) and node.attr == "view":
            return _Method(lambda dtype: code.view(owner, np.dtype(dtype)))
        if node.attr in _DRAWS and isinstance(owner, np.random.Generator | np.random.BitGenerator):
            code.kept.append(owner)
            name, kind = _DRAWS[node.attr]
            bits = (owner.bit_generator if isinstance(owner, np.random.Generator) else owner).ctypes
            draw, state = code.pointer_to(getattr(bits, name)), code.pointer_to(bits.state)
            return _Method(lambda: code.call(draw, kind, state))
        value = getattr(owner, node.attr)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return code.from_table(value, kind_of(value))
        return self._known(value)

    def _part(self, node: ast.Subscript) -> Array:
        array = self.visit(node.value)
        for index in node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]:
            if isinstance(index, ast.Slice):
                start = self.visit(index.lower) if index.lower else 0
                stop = self.visit(index.upper) if index.upper else array.shape[0]
                array = self._code.rows(array, start, stop)
            else:
                array = self._code.row(array, self.visit(index))
        return array

    def visit_Subscript(self, node: ast.Subscript) -> Array | Register:
        part = self._part(node)
        return part if part.shape else self._code.load(part)

    def visit_BinOp(self, node: ast.BinOp) -> Register:
        name = _ARITHMETIC[type(node.op).__name__]
        return self._code.arithmetic(name, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Register | bool:
        if isinstance(node.op, ast.USub):
            return self._code.arithmetic("mul", self.visit(node.operand), -1)
        assert isinstance(node.op, ast.Not)
        test = self._truth(node.operand)
        return not test if isinstance(test, bool) else self._code.select(test, False, True)

    def visit_Compare(self, node: ast.Compare) -> Register | bool:
        (operator,), (other,) = node.ops, node.comparators
        left, right = self.visit(node.left), self.visit(other)
        if isinstance(operator, ast.Is | ast.IsNot):
            return (left is right) == isinstance(operator, ast.Is)
        return self._code.compare(_COMPARISONS[type(operator).__name__], left, right)

    def visit_BoolOp(self, node: ast.BoolOp) -> Register:
        """It gives a bool, whatever its operands are."""
        code, end, needs_all = self._code, self._code.label(), isinstance(node.op, ast.And)
        for operand in node.values:
            self._set(end, test := self._truth(operand))
            if test is (not needs_all):
                break
            code.jump(end, unless=code.compare("eq", test, needs_all))
        code.begin(end)
        return self._get(end)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        """Unless the test is known by now, both sides are computed."""
        if isinstance(test := self._truth(node.test), bool):
            return self.visit(node.body if test else node.orelse)
        return self._code.select(test, self.visit(node.body), self.visit(node.orelse))

    def visit_Call(self, node: ast.Call) -> Any:
        code, function, values = self._code, self.visit(node.func), list(map(self.visit, node.args))
        if node.keywords:
            self.generic_visit(node)
        if isinstance(function, _Method):
            return function.call(*values)
        if function in _CASTS:
            return code.cast(values[0], _CASTS[function])
        if function is len:
            (x,) = values
            return x.shape[0] if isinstance(x, Array) else _Inliner(code, x.__len__, []).result
        if function is range:
            return slice(*[0, *values][-2:])
        if function is abs:
            return code.call("llvm.fabs.f64", F64, code.cast(values[0], F64))
        if function in (min, max):
            first, second = values
            beyond = code.compare("lt" if function is min else "gt", second, first)
            return code.select(beyond, second, first)
        if function is vector_in:
            return code.vector_in(values[0], np.dtype(values[1]))
        if function is call_out:
            return code.call_out(*values)
        if function is np.array_equal:
            return code.same_bytes(*values)
        return _Inliner(code, function, values).result


def counters(count: int) -> Any:
    """An array of integers that Python reads and writes quickly, and as plain ints."""
    return np.zeros(count, np.int64).data


def compiled(function: Callable[..., Any], *bound: Any) -> Callable[..., int]:
    """`functools.partial(function, *bound)` as machine code.

    The parameters that are left are annotated `int`, `bool`, `float` or `object`. The result is
    an integer.
    """
    code = ScalarCode()
    left = list(inspect.signature(function).parameters.values())[len(bound) :]
    kinds = [_PARAMETERS[parameter.annotation] for parameter in left]
    parameters = [Register(f"%p{number}", kind) for number, kind in enumerate(kinds)]
    known = [code.from_table(x, kind_of(x)) if type(x) in (int, float) else x for x in bound]
    result = _Inliner(code, function, [*known, *parameters]).result
    source = code.source(parameters, code.cast(result or 0, I64))
    table = np.array(code.table, np.int64)
    method = address(source, "method", host_target(), optimise=True)
    return built_in(method, [table.ctypes.data], kinds, kept=(table, code.kept))
