"""`rl_training.compile`: any function of tensors, compiled in place of itself."""

import functools
import math
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch

from rl_training.compiler.arguments import Arguments, flatten, form_of
from rl_training.compiler.errors import RefusedError, UnsupportedError
from rl_training.compiler.explanation import explain
from rl_training.compiler.function import CompiledFunction
from rl_training.compiler.loaded import Workspace
from rl_training.compiler.targets.target import BFLOAT16, EMULATED, FLOAT32, target_for
from rl_training.compiler.trace import hooks
from rl_training.compiler.trace.recording import Recording
from rl_training.errors import InputError, warn
from rl_training.machine import usable_cores

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

_MOST_FORMS = 16
_CALLS_PER_FORM = 200  # that pay for compiling one more, once there are that many
_WORK_PER_THREAD = 1_200_000  # multiply-adds, from which a thread pays for itself
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # and the position of the first factor


class _Case(NamedTuple):
    key: tuple[Any, ...]
    arguments: Arguments
    function: CompiledFunction


def _leaves_of(args: Any, kwargs: dict[str, Any], form: list[Any]) -> Any:
    """It adds what describes their containers to `form`."""
    leaves: list[Any] = []
    form += kwargs
    flatten((*args, *kwargs.values()), leaves, form)
    return tuple(leaves)


def _workspace_for(recording: Recording) -> Workspace:
    work = 0
    for operation in recording.operations:
        size = sum(math.prod(place.shape) for place in filter(None, operation.results))
        if operation.name in _PRODUCTS:
            work += size * operation.args[_PRODUCTS[operation.name]].shape[-1]
        elif operation.name == "convolution":
            work += size * math.prod(operation.args[1].shape[1:])
    return Workspace(max(1, min(torch.get_num_threads(), usable_cores(), work // _WORK_PER_THREAD)))


class Compiled(Generic[Parameters, Returned]):
    """What `compile` returns. It has a case for each form that its arguments have had."""

    __wrapped__: Callable[Parameters, Returned]

    def __init__(self, function: Callable[Parameters, Returned], precision: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._precision = precision
        self._cases: dict[tuple[Any, ...], _Case | None] = {}  # None runs on torch
        self._last: _Case | None = None
        self._last_form: list[Any] = []
        self._is_nested = False
        self._said: dict[str, None] = {}
        self._calls_without_a_case = 0
        self._busy = threading.Lock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.__wrapped__, self._precision)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        # Within another compiled function, it becomes part of that one.
        if (
            hooks.is_recording()
            or torch.is_anomaly_enabled()
            or not self._busy.acquire(blocking=False)
        ):
            return self.__wrapped__(*args, **kwargs)
        try:
            form = [torch.is_grad_enabled(), hooks.is_autocasting(), torch.get_default_dtype()]
            leaves = args
            if self._is_nested or kwargs:
                leaves = _leaves_of(args, kwargs, form)
            case = self._last
            if form == self._last_form and case and case.arguments.take_quickly(leaves):
                case.arguments.given, case.arguments.copied = leaves, True
            elif (case := self._take_slowly(args, kwargs, form[:3])) is None:
                return self.__wrapped__(*args, **kwargs)
            try:
                result: Returned = case.function.call()
            except RefusedError as refused:
                self._cases[case.key], self._last, result = None, None, refused.result
                self._step_aside(str(refused))
            case.arguments.give_back()
            return result
        finally:
            self._busy.release()

    def _take_slowly(self, args: Any, kwargs: Any, form: list[Any]) -> _Case | None:
        modes, leaves = len(form), _leaves_of(args, kwargs, form)
        key = (*form, *map(form_of, leaves))
        case = self._cases.get(key)
        if case is None or case.arguments.moved(leaves):
            case = self._case_for(key, (args, kwargs), leaves)
        self._last, self._last_form, self._is_nested = case, form, len(form) > modes
        if case is None or case.arguments.overlap(leaves):
            return None
        case.arguments.take(leaves)
        return case

    def _case_for(self, key: tuple[Any, ...], tree: Any, leaves: Sequence[Any]) -> _Case | None:
        if (earlier := self._cases.get(key)) is None and (
            key in self._cases or not self._has_room()
        ):
            return None
        moving = {*earlier.arguments.moving, *earlier.arguments.moved(leaves)} if earlier else set()
        try:
            if not hooks.AVAILABLE:
                raise UnsupportedError(f"cannot be recorded with torch {torch.__version__}")
            arguments = Arguments(tree, leaves, moving)
        except UnsupportedError as error:
            self._cases[key] = None
            self._step_aside(f"{self._definition()} {error}")
            return None

        def call() -> Any:
            args, kwargs = arguments.tree()
            return self.__wrapped__(*args, **kwargs)

        call.__name__ = self._name()
        self._cases[key] = _Case(
            key,
            arguments,
            CompiledFunction(
                call,
                roots=[self.__wrapped__, arguments.values],
                batch_axes=arguments.batch_axes,
                workspace=_workspace_for,
                target=target_for(self._precision),
                wording={"reads self,": "needs an argument's value in Python,"},
                on_torch=self._step_aside,
                on_nan=lambda origin: self._say(f"{self._name()} has made a NaN: {origin}."),
                arguments=arguments,
                exact=False,
            ),
        )
        return self._cases[key]

    def _has_room(self) -> bool:
        if len(self._cases) < _MOST_FORMS:
            return True
        self._calls_without_a_case += 1
        if self._calls_without_a_case % _CALLS_PER_FORM:
            what = f"is given more than {_MOST_FORMS} different shapes or objects"
            self._step_aside(f"{self._definition()} {what}")
            return False
        del self._cases[next(iter(self._cases))]
        return True

    def _name(self) -> str:
        return getattr(self, "__name__", type(self.__wrapped__).__name__)

    def _definition(self) -> str:
        code = getattr(self.__wrapped__, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else "it"

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said[message] = None
            warn(message)

    def _step_aside(self, cause: str) -> None:
        self._say(f"{self._name()} runs on torch, which is slower: {cause}.")

    def explain(self) -> str:
        """Says what has been compiled so far, what has not and why, and where the time goes."""
        with self._busy:
            functions = [case.function for case in self._cases.values() if case]
            return explain(self._name(), functions, list(self._said))


def compile(
    function: Callable[Parameters, Returned], *, precision: str = FLOAT32
) -> Compiled[Parameters, Returned]:
    """Compile a PyTorch function, such as a whole update, for this CPU.

    The function may use any modules, `backward`, `torch.optim` optimizers, schedulers and torch's
    random numbers. Weights and optimizer state remain your own tensors. What cannot be compiled
    runs on torch, with a warning that names the line.

    Args:
        function: It takes and returns tensors and numbers, or lists, tuples and dicts of them.
        precision: `float32`, or `bfloat16` to round the factors of large products to that.

    Returns:
        A callable that does the same. Its `explain()` says what was compiled.

    Examples:
        >>> @rl_training.compile
        ... def update(x, y):
        ...     loss = (network(x) - y).square().mean()
        ...     optimizer.zero_grad()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.detach()
    """
    if not callable(function):
        raise InputError(f"compile takes a function, but got {type(function).__name__}.")
    if precision not in (FLOAT32, BFLOAT16):
        raise InputError(f"precision is {precision!r}, but must be float32 or bfloat16.")
    if target_for(precision).emulates:
        warn(EMULATED)
    return Compiled(function, precision)
