"""What stands between the bare environment and the agent, as data that a policy can apply.

The bare environment is what the id or `env=` makes. Its observations are called readings here,
and its actions commands. Each of the config's wrappers that changes the readings becomes a stage.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces, wrappers
from gymnasium.wrappers.utils import create_zero_array

from rl_training.envs.layers import (
    OF_ACTIONS,
    OF_OBSERVATIONS,
    OF_REWARDS,
    for_one_copy,
    is_transparent,
    layers_of,
    name_of,
    spaces_of,
)
from rl_training.envs.statistics import Statistics, with_statistics
from rl_training.spaces.leaves import leaf_for
from rl_training.spaces.names import Names
from rl_training.spaces.nesting import parts_of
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
    names: Names  # of the bare environment's numbers


def _compact(values: Any) -> Any:
    """One number stands for an array of equal ones."""
    array = np.asarray(values, float)
    return float(array.flat[0]) if (array == array.flat[0]).all() else array.tolist()


def _leaves(space: Space, padding: Any = None) -> list[Tree]:
    """`padding` is an observation, which a stage takes for those before an episode's first."""
    leaves = []
    for place, part in parts_of(space).items():
        leaf: Tree = {"at": list(place), "shape": list(part.shape or ())}
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            leaf |= leaf_for(part).describe()
        else:
            leaf |= {"type": "Box", "dtype": np.dtype(part.dtype or object).name}
        if padding is not None:
            leaf["value"] = _compact(parts_of(padding)[place])
        leaves.append(leaf)
    return leaves


def _bounds(box: Any) -> Tree:
    low, high = box.low.tolist(), box.high.tolist()
    return {"type": "Box", "low": low, "high": high, "dtype": box.dtype.name}


def _time_stages(layer: Any, inner: Any) -> list[Tree]:
    key = vars(layer)["_saved_kwargs"].get("dict_time_key", "time")
    whole = type(layer)(layer.env, False, layer.normalize_time, dict_time_key=key).observation_space
    nested = not isinstance(inner, spaces.Dict | spaces.Tuple)
    at = len(inner) if isinstance(inner, spaces.Tuple) else "time" if nested else key
    limit = int(layer.max_timesteps) if layer.normalize_time else 1
    stage = {"kind": "time", "at": at, "nested": nested, "limit": limit}
    return [stage, {"kind": "flatten", "parts": _leaves(whole)}] if layer.flatten else [stage]


def _stages(layer: Any, inner: Any, statistics: str | None) -> list[Tree]:
    """Empty if a policy cannot apply it. `statistics` is its name among those of the run."""
    match type(layer):
        case wrappers.FilterObservation if isinstance(inner, spaces.Dict):
            return [{"kind": "select", "keys": [[key, key] for key in sorted(layer.filter_keys)]}]
        case wrappers.FilterObservation:
            pairs = [[to, key % len(inner)] for to, key in enumerate(layer.filter_keys)]
            return [{"kind": "select", "keys": pairs}]
        case wrappers.FlattenObservation:
            return [{"kind": "flatten", "parts": _leaves(inner)}]
        case wrappers.RescaleObservation if inner.dtype.kind == "f":  # or its gain is rounded
            offset, far = layer.func(np.zeros(inner.shape)), 2.0**200
            gain = layer.func(np.full(inner.shape, far)) / far
            return [{"kind": "affine", "gain": _compact(gain), "offset": _compact(offset)}]
        case wrappers.FrameStackObservation:
            parts = _leaves(inner, None if layer.padding_type == "reset" else layer.padding_value)
            return [{"kind": "stack", "size": int(layer.stack_size), "parts": parts}]
        case wrappers.DelayObservation:
            parts = _leaves(inner, create_zero_array(inner))
            return [{"kind": "delay", "steps": int(layer.delay), "parts": parts}]
        case wrappers.MaxAndSkipObservation:
            return [{"kind": "skip", "steps": int(vars(layer)["_skip"]), "parts": _leaves(inner)}]
        case wrappers.TimeAwareObservation:
            return _time_stages(layer, inner)
        case wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation if statistics:
            return [{"kind": "standardize", "epsilon": float(layer.epsilon), "name": statistics}]
    return []


def _readings(space: Space, stages: list[Tree]) -> list[Tree]:
    """Without those that a filter drops before any stage has used them."""
    if stages[0]["kind"] != "select":
        return _leaves(space)
    kept = [key for _, key in stages[0]["keys"]]
    return [leaf for leaf in _leaves(space) if leaf["at"][0] in kept]


def wrapping_of(env: Any, made: Any) -> Wrapping:
    """`made` is the bare environment, and `env` has the config's wrappers around it."""
    layers, (observations, actions) = layers_of(env, made), spaces_of(made)
    running = {id(each.wrapper): each.name for each in with_statistics(layers_of(env))}
    stages: list[Tree] = []
    unheld, rescaled = [], False
    if (innermost := layers[-1].env if layers else env) is not made:
        unheld.append(name_of(innermost))  # a factory has made something else of it
    for outer in reversed(layers):
        layer, inner = for_one_copy(outer), spaces_of(outer.env)
        if is_transparent(layer) or isinstance(layer, OF_REWARDS):
            continue
        if type(layer) is wrappers.RescaleAction and np.dtype(layer.action_space.dtype).kind == "f":
            rescaled = True
        elif found := _stages(layer, inner[0], running.get(id(outer))):
            stages += [stage | {"wrapper": name_of(layer)} for stage in found]
        elif isinstance(layer, (*OF_OBSERVATIONS, *OF_ACTIONS)) or spaces_of(outer) != inner:
            unheld.append(name_of(layer))
    keeping = [layer for layer in reversed(layers_of(made)) if id(layer) in running]
    own = list(map(name_of, keeping))
    scaling = [name_of(layer) for layer in keeping if isinstance(layer, OF_OBSERVATIONS)]
    if unheld:
        return Wrapping([], [], None, unheld, own, scaling)
    readings = _readings(observations, stages) if stages else []
    return Wrapping(readings, stages, _bounds(actions) if rescaled else None, [], own, scaling)
