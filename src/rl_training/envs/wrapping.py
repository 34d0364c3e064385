"""What stands between the bare environment and the agent, as data that a policy can apply.

The bare environment is what the id or `env=` makes. Its observations are called readings here,
and its actions commands. Each of the config's wrappers that changes the readings becomes a stage.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces, wrappers
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.utils import create_zero_array

from rl_training.envs.layers import (
    OF_ACTIONS,
    OF_OBSERVATIONS,
    OF_REWARDS,
    for_one_copy,
    is_transparent,
    layers_of,
    name_of,
)
from rl_training.envs.statistics import Statistics, with_statistics
from rl_training.spaces.observations import Place, parts_of, spaces_in_parts
from rl_training.storage.tree import Tree

_CHANGED = "changed_by."  # the statistics have this and the name of a wrapper that was seen to


def noted_changes(names: set[str]) -> Statistics:
    return {_CHANGED + name: 1 for name in sorted(names)}


def changes_in(statistics: Statistics | None) -> set[str]:
    return {key.removeprefix(_CHANGED) for key in statistics or () if key.startswith(_CHANGED)}


@dataclass(frozen=True)
class Wrapping:
    """Its fields are JSON values. Places are lists there."""

    readings: list[Tree] = field(default_factory=list)  # the parts that the stages need
    stages: list[Tree] = field(default_factory=list)  # the innermost first
    commands: Tree | None = None  # the bare action space, if the agent's is a rescaled one
    unheld: list[str] = field(default_factory=list)  # config wrappers that a policy cannot apply
    own: list[str] = field(default_factory=list)  # the wrappers inside `env=` that keep statistics
    own_scaling: list[str] = field(default_factory=list)  # those of them that change observations

    def names(self) -> list[str]:
        staged = [stage["wrapper"] for stage in self.stages]
        return [*dict.fromkeys(staged), *["RescaleAction"] * bool(self.commands), *self.unheld]

    def difference(self, other: "Wrapping") -> str | None:
        """Why the same networks would give other commands behind `other`, if they would."""
        ours, theirs = ([*x.names(), *x.own_scaling] for x in (self, other))
        if ours != theirs:
            return f"the wrappers {ours}, not {theirs}"
        for stage, twin in zip(self.stages, other.stages, strict=True):
            if stage != twin:
                return f"{stage['wrapper']} with other arguments, or on another space"
        if self.commands != other.commands:
            return f"the commands {self.commands}, not {other.commands}"
        return None

    def state(self) -> Tree:
        return dataclasses.asdict(self)


class Surface(NamedTuple):
    """All that a run needs to know of a new environment, which may be in another process."""

    spaces: tuple[Space, Space]
    bare_spaces: tuple[Space, Space]
    time_limit: int | None
    bare_time_limit: int | None
    wrapping: Wrapping
    statistics: Statistics | None  # as its wrappers were made


def _compact(values: Any) -> Any:
    """One number stands for an array of equal ones."""
    array = np.asarray(values, float)
    return float(array.flat[0]) if (array == array.flat[0]).all() else array.tolist()


def _leaf(place: Place, space: Space) -> Tree:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        kind = {"type": "Discrete", "n": counts.tolist(), "start": space.start.tolist()}
    else:
        kind = {"type": "Box", "dtype": np.dtype(space.dtype or object).name}
    return {"at": list(place), "shape": list(space.shape or ()), **kind}


def _leaves(space: Space) -> list[Tree]:
    return [_leaf(place, part) for place, part in spaces_in_parts(space).items()]


def _filled(space: Space, value: Any) -> list[Tree]:
    values = parts_of(value)
    return [leaf | {"value": _compact(values[tuple(leaf["at"])])} for leaf in _leaves(space)]


def _select(layer: Any, inner: Space) -> list[Tree]:
    if isinstance(inner, spaces.Dict):
        pairs = [[key, key] for key in sorted(layer.filter_keys)]
    else:
        pairs = [[to, key % len(inner)] for to, key in enumerate(layer.filter_keys)]  # type: ignore[arg-type]
    return [{"kind": "select", "keys": pairs}]


def _flatten(layer: Any, inner: Space) -> list[Tree]:
    return [{"kind": "flatten", "parts": _leaves(inner)}]


def _rescale(layer: Any, inner: Space) -> list[Tree] | None:
    if np.dtype(inner.dtype).kind != "f":  # Gymnasium would round the gain to a whole number
        return None
    offset, far = layer.func(np.zeros(inner.shape or ())), 2.0**200
    gain = layer.func(np.full(inner.shape or (), far)) / far
    return [{"kind": "affine", "gain": _compact(gain), "offset": _compact(offset)}]


def _stack(layer: Any, inner: Space) -> list[Tree]:
    first = layer.padding_type == "reset"
    parts = _leaves(inner) if first else _filled(inner, layer.padding_value)
    return [{"kind": "stack", "size": int(layer.stack_size), "parts": parts}]


def _delay(layer: Any, inner: Space) -> list[Tree]:
    parts = _filled(inner, create_zero_array(inner))
    return [{"kind": "delay", "steps": int(layer.delay), "parts": parts}]


def _skip(layer: Any, inner: Space) -> list[Tree]:
    return [{"kind": "skip", "steps": int(vars(layer)["_skip"]), "parts": _leaves(inner)}]


def _time(layer: Any, inner: Space) -> list[Tree]:
    key = vars(layer)["_saved_kwargs"].get("dict_time_key", "time")
    whole = type(layer)(layer.env, False, layer.normalize_time, dict_time_key=key).observation_space
    nested = not isinstance(inner, spaces.Dict | spaces.Tuple)
    at = len(inner) if isinstance(inner, spaces.Tuple) else "time" if nested else key
    limit = int(layer.max_timesteps) if layer.normalize_time else 1
    stage = {"kind": "time", "at": at, "nested": nested, "limit": limit}
    return [stage, *(_flatten(layer, whole) if layer.flatten else [])]


def _standardize(layer: Any, inner: Space) -> list[Tree]:
    """Its mean and variance are among the run's statistics."""
    return [{"kind": "standardize", "epsilon": float(layer.epsilon)}]


_STAGES: dict[type, Callable[[Any, Space], list[Tree] | None]] = {
    wrappers.DelayObservation: _delay,
    wrappers.FilterObservation: _select,
    wrappers.FlattenObservation: _flatten,
    wrappers.FrameStackObservation: _stack,
    wrappers.MaxAndSkipObservation: _skip,
    wrappers.NormalizeObservation: _standardize,
    wrappers.RescaleObservation: _rescale,
    wrappers.TimeAwareObservation: _time,
    wrappers.vector.NormalizeObservation: _standardize,
}


def _single(env: Any, name: str) -> Any:
    return getattr(env, f"single_{name}" if isinstance(env, VectorEnv) else name)


def _needed(leaves: list[Tree], stages: list[Tree]) -> list[Tree]:
    """Without the readings that a filter drops before any stage has used them."""
    if stages[0]["kind"] != "select":
        return leaves
    kept = [key for _, key in stages[0]["keys"]]
    return [leaf for leaf in leaves if leaf["at"][0] in kept]


def wrapping_of(env: Any, made: Any) -> Wrapping:
    """`made` is the bare environment, and `env` has the config's wrappers around it."""
    layers, own = layers_of(env, made), layers_of(made)
    running = {id(each.wrapper): each.name for each in with_statistics(layers_of(env))}
    stages: list[Tree] = []
    unheld, rescaled = [], False
    if (layers[-1].env if layers else env) is not made:  # a factory has made something else of it
        unheld.append(name_of(layers[-1].env if layers else env))
    for outer in reversed(layers):
        layer, inner = for_one_copy(outer), _single(outer.env, "observation_space")
        found = None
        if is_transparent(layer) or isinstance(layer, OF_REWARDS):
            continue
        if type(layer) is wrappers.RescaleAction and layer.action_space.dtype.kind == "f":  # type: ignore[union-attr]
            rescaled = True
            continue
        if (describe := _STAGES.get(type(layer))) is _standardize:
            if id(outer) in running:
                found = [_standardize(layer, inner)[0] | {"name": running[id(outer)]}]
        elif describe is not None:
            found = describe(layer, inner)
        if found is not None:
            stages += [stage | {"wrapper": name_of(layer)} for stage in found]
        elif isinstance(layer, (*OF_OBSERVATIONS, *OF_ACTIONS)) or any(
            _single(outer, name) != _single(outer.env, name)
            for name in ("observation_space", "action_space")
        ):
            unheld.append(name_of(layer))
    commands = None
    if rescaled and not unheld:
        bare = _single(made, "action_space")
        commands = {"type": "Box", "low": bare.low.tolist(), "high": bare.high.tolist()}
        commands["dtype"] = bare.dtype.name
    if unheld:
        stages = []
    readings = _needed(_leaves(_single(made, "observation_space")), stages) if stages else []
    keeping = [layer for layer in reversed(own) if id(layer) in running]
    scaling = [name_of(layer) for layer in keeping if isinstance(layer, OF_OBSERVATIONS)]
    return Wrapping(readings, stages, commands, unheld, list(map(name_of, keeping)), scaling)
