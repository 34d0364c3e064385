"""Functions that mean something special to `scalar.methods`, and little when Python runs them."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


def current(attribute: Value) -> Value:
    """`current(x.name)` reads the attribute each time, where compiled code would read it once."""
    return attribute


def in_python(function: Function) -> Function:
    """Compiled code has Python run this function, instead of compiling it too."""
    vars(function)["in_python"] = True
    return function


def vector_in(given: object, dtype: type) -> np.ndarray:
    """`given` if it is a contiguous NumPy vector of this type, and otherwise an empty vector."""
    if type(given) is np.ndarray and given.dtype is np.dtype(dtype):
        return given if given.strides == (given.itemsize,) else np.zeros(0, dtype)
    return np.zeros(0, dtype)


def run_signal_handlers() -> None:
    """Python does so between any two lines, but compiled code only here."""
