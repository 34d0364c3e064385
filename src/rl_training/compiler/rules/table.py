"""The table of lowering rules, by the name of the ATen operation.

A rule takes a context and then the operation's arguments, and gives its results. They are broadcast
or reshaped, and cast, to what was recorded. `trace/overloads.py` says which overloads it serves.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from rl_training.compiler.ir.arrays import Array
from rl_training.compiler.ir.graph import Graph, Shape
from rl_training.compiler.targets.target import Target

Rule = TypeVar("Rule", bound=Callable[..., Any])
Number = Array | float
Axes = Sequence[int] | int | None

RULES: dict[str, Callable[..., Any]] = {}

# These depend on no data. Their buffers are filled as a run begins: see `passes/draws.py`.
DRAWS = {"normal_", "uniform_", "exponential_", "bernoulli_", "random_", "randperm"}
DRAWS |= {"cauchy_", "log_normal_", "geometric_"}


class Context(Protocol):
    graph: Graph
    target: Target

    @property
    def shape(self) -> Shape:
        """Of the operation's first result."""

    @property
    def kind(self) -> str:
        """Of the operation's first result."""

    def wants(self, result: int) -> bool:
        """Whether the operation gave that result."""

    def full(self, value: float) -> Array:
        """A constant like the first result."""

    def require(self, condition: Array, problem: str) -> None:
        """Have the program report the problem unless the condition holds everywhere."""

    def overwrite(self, argument: Array, value: Array) -> Array:
        """Change one of the operation's arguments in place, and read it back."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def define(names: str, function: Callable[..., Any]) -> None:
    """A rule that needs no context."""
    rule(*names.split())(lambda cx, *args, **kwargs: function(*args, **kwargs))


def axes_of(x: Array, axes: Axes) -> list[int]:
    """None, or none, means all."""
    return [axes] if isinstance(axes, int) else list(axes or range(x.ndim))
