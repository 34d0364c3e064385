"""A `TensorEnv`'s two functions, called with checks of the form of what they return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rl_training.errors import InputError

Tensors = dict[str, Tensor]

_NAMES = ("float32", "float64", "int64", "int32", "uint8", "bool")
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_RESULTS = {"reset": ("state", "obs"), "step": ("state", "obs", "reward", "terminated")}


class Outcome(NamedTuple):
    state: Tensors  # by their paths, such as state['speed']
    given: Tensors  # the other results, by their names
    info: Tensors

    def tensors(self) -> Tensors:
        return self.state | self.given | {f"info[{key!r}]": x for key, x in self.info.items()}


def dtype_for(space: Space) -> np.dtype:
    """The space's own, or a wider one if that cannot be compiled."""
    dtype = np.dtype(space.dtype)
    return dtype if dtype.name in _NAMES else np.dtype("float32" if dtype.kind == "f" else "int64")


def _parts(node: Any, path: str) -> dict[str, Any] | None:
    if isinstance(node, dict):
        return {f"{path}[{key!r}]": part for key, part in node.items()}
    if isinstance(node, tuple | list):
        return {f"{path}[{at}]": part for at, part in enumerate(node)}
    return None


def _leaves(node: Any, path: str = "state") -> dict[str, Any]:
    if (parts := _parts(node, path)) is None:
        return {path: node}
    return {at: x for name, part in parts.items() for at, x in _leaves(part, name).items()}


def _like(node: Any, leaves: Tensors, path: str = "state") -> Any:
    """The containers of `node` around copies of the `leaves`, which the user may change."""
    if (parts := _parts(node, path)) is None:
        return leaves[path].clone()
    items = [_like(part, leaves, name) for name, part in parts.items()]
    if isinstance(node, dict):
        return dict(zip(node, items, strict=True))
    return getattr(type(node), "_make", type(node))(items)


def _require_rows(method: str, name: str, x: Any, rows: int, shape: Any = None) -> Tensor:
    """`shape` is that of a row, if it is known."""
    what = f"{method} returned {name}"
    if not isinstance(x, Tensor):
        raise InputError(f"{what} as {type(x).__name__}, but it must be a tensor.")
    if not x.is_cpu or x.dtype not in _DTYPES:
        kinds = ", ".join(_NAMES)
        raise InputError(f"{what} as {x.dtype} on {x.device}. Use the CPU, and one of {kinds}.")
    if x.shape != (wanted := (rows, *(x.shape[1:] if shape is None else shape))):
        raise InputError(
            f"{what} with shape {tuple(x.shape)} for a batch of {rows}, but it must have shape "
            f"{wanted}. The first axis runs over the copies."
        )
    return x


def _require_same_form(method: str, first: Tensors, now: Tensors, source: str) -> None:
    if first.keys() != now.keys():
        raise InputError(f"{method} returned {list(now)}, but {source} returned {list(first)}.")
    for name, x in now.items():
        then, form = ((y.dtype, tuple(y.shape[1:])) for y in (first[name], x))
        if form != then:
            raise InputError(
                f"{method} returned {name} as {form[0]} with rows of shape {form[1]}, but {source} "
                f"returned it as {then[0]} with rows of shape {then[1]}."
            )


class Dynamics:
    """The first call of each function fixes the form of the state, and of its `info`."""

    def __init__(
        self,
        reset: Callable[..., Any],
        step: Callable[..., Any],
        observations: Space,
        actions: Space,
    ) -> None:
        self.functions = {"reset": reset, "step": step}
        self.observations, self.actions = observations, actions
        self.first: dict[str, Outcome] = {}
        self._containers: Any = None

    def reset(self, rows: int) -> Outcome:
        return self._call("reset", rows, rows)

    def step(self, state: Tensors, actions: Tensor) -> Outcome:
        return self._call("step", len(actions), _like(self._containers, state), actions.clone())

    def _call(self, method: str, rows: int, *arguments: Any) -> Outcome:
        with torch.no_grad():
            result, names = self.functions[method](*arguments), _RESULTS[method]
        if not isinstance(result, tuple) or len(result) - len(names) not in (0, 1):
            size = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise InputError(f"{method} must return ({', '.join(names)}), but returned {size}.")
        info = result[-1] if len(result) > len(names) else {}
        if not isinstance(info, dict) or not all(isinstance(key, str) for key in info):
            raise InputError(
                f"After {names[-1]}, {method} may return only info, a dict of tensors by name. "
                "For a time limit, set max_episode_steps."
            )
        outcome = Outcome(_leaves(result[0]), dict(zip(names[1:], result[1:], strict=False)), info)
        self._check(method, rows, outcome)
        if method not in self.first:
            self.first[method] = outcome
            self._containers = result[0] if method == "reset" else self._containers
        return outcome

    def _check(self, method: str, rows: int, outcome: Outcome) -> None:
        shapes = {"obs": self.observations.shape, "reward": (), "terminated": ()}
        for name, x in outcome.tensors().items():
            _require_rows(method, name, x, rows, shapes.get(name))
        given, kept = outcome.given, dtype_for(self.observations)
        if kept.kind != "f" and not np.can_cast(_DTYPES[given["obs"].dtype], kept):
            raise InputError(
                f"{method} returned obs as {given['obs'].dtype}, but {self.observations} holds "
                f"whole numbers. Return {kept}."
            )
        if "terminated" in given and given["terminated"].dtype != torch.bool:
            kind = given["terminated"].dtype
            raise InputError(f"step returned terminated as {kind}, but it must be torch.bool.")
        if first := self.first.get("reset"):
            _require_same_form(method, first.state, outcome.state, "the first reset")
        if first := self.first.get(method):
            _require_same_form(method, first.info, outcome.info, "its first call")
