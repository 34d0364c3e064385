"""Turns a function's syntax tree into instructions, by the rules in `methods.py`."""

import ast
import functools
import inspect
import math
import textwrap
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_training.compiler.intrinsics import current, run_signal_handlers, vector_in
from rl_training.compiler.ir.elements import BOOL, F64, I64
from rl_training.compiler.scalar.code import Array, kind_of
from rl_training.compiler.scalar.objects import Reference
from rl_training.compiler.scalar.unit import Unit, native_of
from rl_training.compiler.targets.llvm.builder import POINTER, Register

_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "div", "Pow": "pow"}
_ARITHMETIC |= {"FloorDiv": "udiv", "Mod": "urem", "BitAnd": "and", "BitOr": "or"}
_ARITHMETIC |= {"BitXor": "xor", "LShift": "shl", "RShift": "ashr"}
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_DRAWS = {"random": ("next_double", F64), "random_raw": ("next_uint64", I64)}
_KINDS: dict[Any, str] = {int: I64, float: F64, bool: BOOL}
_OBJECT = "returned object"  # the name of a variable


class _Variable(NamedTuple):
    pointer: Register
    kind: str


@dataclass
class _Method:
    """One of an array's or a generator's, before it is called."""

    call: Callable[..., Any]
    with_keywords: Any = None  # what Python calls in that case


@functools.cache
def _definition(function: Callable[..., Any]) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


@functools.cache
def _assigned(function: Callable[..., Any]) -> set[str]:
    names = (node for node in ast.walk(_definition(function)) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _is_object(value: Any) -> bool:
    """One that is known only when the code runs."""
    return isinstance(value, Reference) or (isinstance(value, Register) and value.kind == POINTER)


class Inliner(ast.NodeVisitor):
    """One call of a function.

    A value is a `Register`, an `Array`, a `Reference`, or any object that is known by now. A
    statement gives True if it is sure to return.
    """

    def __init__(self, unit: Unit, function: Any, arguments: list[Any]) -> None:
        if isinstance(function, types.MethodType):
            function, arguments = function.__func__, [function.__self__, *arguments]
        self._unit, self._code, self._objects = unit, unit.code, unit.objects
        self._globals = function.__builtins__ | function.__globals__
        self._locals: dict[str, Any] = {}
        self._end, definition = unit.code.label(), _definition(function)
        if missing := len(definition.args.args) - len(arguments):
            arguments = [*arguments, *function.__defaults__[-missing:]]
        for parameter, value in zip(definition.args.args, arguments, strict=True):
            if isinstance(value, bool) and parameter.arg not in _assigned(function):
                self._locals[parameter.arg] = value
            elif isinstance(value, Reference):
                self._locals[parameter.arg] = value.pointer
            else:
                self._set(parameter.arg, value)
        self._returns_object = False
        self._set(_OBJECT, Register("null", POINTER))
        self._run(definition.body)
        unit.code.begin(self._end)
        self.result = self._get("return") if "return" in self._locals else None
        if self._returns_object:
            if self.result is not None:
                raise TypeError(f"{definition.name} returns both objects and other values.")
            self.result = self._objects.or_none(self._get(_OBJECT))
        self._objects.release(*arguments)

    def generic_visit(self, node: ast.AST) -> None:
        raise SyntaxError(f"This cannot be compiled: {ast.unparse(node)}")

    def _run(self, statements: list[ast.stmt]) -> bool:
        return any(map(self.visit, statements))

    def _get(self, name: str) -> Any:
        value = self._locals[name] if name in self._locals else self._globals[name]
        if isinstance(value, _Variable):
            return self._code.emit(f"load {value.kind}, {value.pointer}", value.kind)
        return value

    def _set(self, name: str, value: Any) -> None:
        if isinstance(value, Reference):
            raise TypeError(f"The type of {name} is not known. Use int, float or bool on it.")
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

    def _number(self, value: Any, kind: str) -> Register:
        if _is_object(value):
            return self._objects.number(value, kind)
        return self._code.cast(value, kind)

    def _truth_of(self, value: Any) -> Register | bool:
        return self._number(value, BOOL) if isinstance(value, Register | Reference) else bool(value)

    def _truth(self, node: ast.expr) -> Register | bool:
        if isinstance(node, ast.BoolOp):
            return self.visit_BoolOp(node, as_truth=True)
        return self._truth_of(self.visit(node))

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
        self._objects.release(self.visit(node.value))

    def visit_Assert(self, node: ast.Assert) -> None:
        """These are for the type checker."""

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        target, name = node.target, _ARITHMETIC[type(node.op).__name__]
        before = self._current(target) if isinstance(target, ast.Attribute) else self.visit(target)
        self._assign(target, self._code.arithmetic(name, before, self.visit(node.value)))

    def _assign(self, target: ast.expr, value: Any) -> None:
        code = self._code
        if isinstance(target, ast.Name):
            self._set(target.id, value)
        elif isinstance(target, ast.Tuple):
            for element, item in zip(target.elts, value, strict=True):
                self._assign(element, item)
        elif isinstance(target, ast.Attribute):
            self._unit.write(self._object(target.value), target.attr, value)
        elif not isinstance(target, ast.Subscript):
            self.generic_visit(target)
        elif isinstance(value, Array):
            code.copy(self._part(target), value)
        elif (part := self._part(target)).shape:
            self._count(0, part.shape[0], lambda at: code.store(code.row(part, at), value))
        else:
            code.store(part, value)

    def visit_Return(self, node: ast.Return) -> bool:
        value = None if node.value is None else self.visit(node.value)
        if isinstance(value, Register) and value.kind == POINTER:
            value = self._objects.keep(value)
        if isinstance(value, Reference):
            self._returns_object = True
            self._set(_OBJECT, value.pointer)
        elif node.value is not None:
            self._set("return", value)
        self._code.jump(self._end)
        return True

    def visit_If(self, node: ast.If) -> bool:
        code, test = self._code, self._truth(node.test)
        if isinstance(test, bool):
            return self._run(node.body if test else node.orelse)
        otherwise, end = code.label(), code.label()
        code.jump(otherwise, unless=test)
        self._run(node.body)
        code.jump(end)
        code.begin(otherwise)
        self._run(node.orelse)
        code.begin(end)
        return False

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

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._set(node.target.id, self.visit(node.value))
        return self._get(node.target.id)

    def _has(self, vector: Array, truth: bool) -> Register:
        """Whether any element has this truth."""
        code, found = self._code, self._code.label()

        def look(at: Register) -> None:
            matches = code.compare("eq", self._truth_of(code.load(code.row(vector, at))), truth)
            self._set(found, code.select(matches, True, self._get(found)))

        self._set(found, False)
        (length,) = vector.shape
        self._count(0, length, look)
        return self._get(found)

    def _of_array(self, array: Array, name: str) -> Any:
        code = self._code
        methods: dict[str, Callable[..., Any]] = {
            "view": lambda dtype: code.view(array, np.dtype(dtype)),
            "any": lambda: self._has(array, True),
            "all": lambda: code.select(self._has(array, False), False, True),
        }
        return _Method(methods[name])

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        code, owner = self._code, self.visit(node.value)
        if isinstance(owner, Array):
            return self._of_array(owner, node.attr)
        if node.attr in _DRAWS and isinstance(owner, np.random.Generator | np.random.BitGenerator):
            code.kept.append(owner)
            name, kind = _DRAWS[node.attr]
            bits = (owner.bit_generator if isinstance(owner, np.random.Generator) else owner).ctypes
            draw, state = code.pointer_to(getattr(bits, name)), code.pointer_to(bits.state)
            return _Method(lambda: code.call(draw, kind, state), getattr(owner, node.attr))
        if isinstance(member := getattr(type(owner), node.attr, None), property):
            return self._call(member.fget, [owner])
        return self._from_table(self._unit.read(owner, node.attr))

    def _from_table(self, value: Any) -> Any:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return self._code.from_table(value, kind_of(value))
        return self._known(value)

    def _part(self, node: ast.Subscript, array: Array | None = None) -> Array:
        array = array or self.visit(node.value)
        for index in node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]:
            if isinstance(index, ast.Slice):
                start = self.visit(index.lower) if index.lower else 0
                stop = self.visit(index.upper) if index.upper else array.shape[0]
                array = self._code.rows(array, start, stop)
            else:
                array = self._code.row(array, self.visit(index))
        return array

    def visit_Subscript(self, node: ast.Subscript) -> Array | Register:
        if isinstance(whole := self.visit(node.value), Register) and _is_object(whole):
            return self._objects.item(whole, self._code.cast(self.visit(node.slice), I64))
        part = self._part(node, whole)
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
            if _is_object(left) or _is_object(right):
                name = "eq" if isinstance(operator, ast.Is) else "ne"
                return self._objects.compare(name, left, right)
            return (left is right) == isinstance(operator, ast.Is)
        return self._code.compare(_COMPARISONS[type(operator).__name__], left, right)

    def visit_BoolOp(self, node: ast.BoolOp, as_truth: bool = False) -> Any:
        code, end, needs_all = self._code, self._code.label(), isinstance(node.op, ast.And)
        for operand in node.values:
            value = self._truth(operand) if as_truth else self.visit(operand)
            value = self._truth_of(value) if _is_object(value) else value
            test = self._truth_of(value)
            if test is (not needs_all) or operand is node.values[-1]:
                break
            if test is not needs_all:
                self._set(end, value)
                code.jump(end, unless=code.compare("eq", test, needs_all))
        if end not in self._locals:
            return value
        self._set(end, value if isinstance(value, Register | int | float) else test)
        code.begin(end)
        return test if as_truth and test is (not needs_all) else self._get(end)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        """Unless the test is known by now, both sides are computed."""
        if isinstance(test := self._truth(node.test), bool):
            return self.visit(node.body if test else node.orelse)
        return self._code.select(test, self.visit(node.body), self.visit(node.orelse))

    def visit_Call(self, node: ast.Call) -> Any:
        code, function = self._code, self.visit(node.func)
        if function is current:
            return self._current(*node.args)
        values = list(map(self.visit, node.args))
        if node.keywords:
            options = {str(one.arg): self._object(one.value) for one in node.keywords}
            function = function.with_keywords if isinstance(function, _Method) else function
            return self._objects.call(functools.partial(function, **options), values)
        if isinstance(function, _Method):
            return function.call(*values)
        if function in (int, float, bool):
            return self._number(values[0], _KINDS[function])
        if function is len:
            (x,) = values
            if isinstance(x, Register):
                return self._objects.length(x)
            return x.shape[0] if isinstance(x, Array) else self._call(x.__len__, [])
        if function is type and isinstance(values[0], Register) and _is_object(values[0]):
            return self._objects.type_of(values[0])
        if function is range:
            return slice(*[0, *values][-2:])
        if function in (abs, math.exp):
            name = "fabs" if function is abs else "exp"
            return code.call(f"llvm.{name}.f64", F64, code.cast(values[0], F64))
        if function is math.isfinite:
            size = code.call("llvm.fabs.f64", F64, code.cast(values[0], F64))
            return code.compare("lt", size, math.inf)
        if function in (min, max):
            first, second = values
            beyond = code.compare("lt" if function is min else "gt", second, first)
            return code.select(beyond, second, first)
        if function is vector_in:
            return code.vector_in(values[0], np.dtype(values[1]))
        if function is run_signal_handlers:
            return self._objects.run_signal_handlers()
        if function is np.array_equal:
            return code.same_bytes(*values)
        return self._call(function, values)

    def _call(self, function: Any, values: list[Any]) -> Any:
        if isinstance(function, functools.partial) and self._unit.inlines(function.func):
            function, values = function.func, [*map(self._from_table, function.args), *values]
        if self._unit.inlines(function):
            return Inliner(self._unit, function, values).result
        if native := native_of(function):
            return self._unit.call(native, values)
        return self._objects.call(function, values)

    def _object(self, node: ast.expr) -> Any:
        """One that is known by now."""
        value = self.visit(node)
        if isinstance(value, Array) and value.whole is not None:
            return value.whole
        if isinstance(value, Register | Reference | Array):
            self.generic_visit(node)
        return value

    def _current(self, node: ast.expr) -> Register | Reference:
        """A number keeps the type that it has now."""
        assert isinstance(node, ast.Attribute)
        owner = self._object(node.value)
        value, kind = self._objects.get(owner, node.attr), type(getattr(owner, node.attr, None))
        return self._number(value, _KINDS[kind]) if kind in _KINDS else value
