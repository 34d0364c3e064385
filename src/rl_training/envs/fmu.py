"""A simulation model as a Gymnasium environment. Its id is `rl_training.envs.fmu:Fmu-v0`.

An FMU is native code. So a checkpoint that names one is run only once this module is imported.
"""

import math
import numbers
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_training.config.fields import positive_count
from rl_training.errors import InputError, describe, require_extra

require_extra("FmuEnv", "fmu", "fmpy")

from rl_training.envs.fmu_instance import REALS, FmuInstance  # noqa: E402

Signal = str | Mapping[str, float] | Callable[[Mapping[str, float]], float]

_TIMES = "startTime", "stopTime", "stepSize"  # of an FMU's default experiment


class _Variables(Mapping[str, float]):
    """The FMU's present values, each read when it is asked for."""

    def __init__(self, instance: FmuInstance, role: str) -> None:
        self._instance, self._role = instance, role

    def __getitem__(self, name: str) -> float:
        self._instance.variable(name, self._role)
        return self._instance.get([name])[name]

    def __iter__(self) -> Iterator[str]:
        return (variable.name for variable in self._instance.description.modelVariables)

    def __len__(self) -> int:
        return len(self._instance.description.modelVariables)


def _number(value: Any, role: str) -> float:
    """A config can hold a number such as 1e3 as text."""
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(f"{role} needs a finite number, not {value!r}.")


def _range(value: Any, role: str) -> tuple[float, float]:
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str) and len(value) == 2:
        low, high = (_number(end, role) for end in value)
        if low < high:
            return low, high
    raise InputError(f"{role} needs a range from low to high, such as [0, 100], not {value!r}.")


def _names(given: Any, role: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if not names or len(set(names)) < len(names):
        raise InputError(f"{role} needs one or more variables, each once, not {given!r}.")
    return names


def _declared(variable: Any, end: str) -> Any:
    own = getattr(variable, end)
    return getattr(variable.declaredType, end, None) if own is None else own


def _input_space(variable: Any, given: Any) -> spaces.Space:
    role = f"inputs.{variable.name}"
    if variable.causality != "input" and variable.variability != "tunable":
        raise InputError(f"{role}: its causality is {variable.causality}, so it cannot be set.")
    if variable.type == "Boolean":
        if given is not None and _range(given, role) != (0, 1):
            raise InputError(f"{role} is a Boolean, so it takes no range.")
        return spaces.Discrete(2)
    ends = [_declared(variable, "min"), _declared(variable, "max")]
    if given is None and None in ends:
        raise InputError(f"{role} has no min and max in the FMU. Give its range, as [low, high].")
    low, high = _range(ends if given is None else given, role)
    if (ends[0] and low < float(ends[0])) or (ends[1] and high > float(ends[1])):
        raise InputError(f"{role} is {given}, but the FMU allows from {ends[0]} to {ends[1]}.")
    if variable.type in REALS:
        return spaces.Box(low, high, (1,), np.float64)
    return spaces.Discrete(math.floor(high) - math.ceil(low) + 1, start=math.ceil(low))


class FmuEnv(gymnasium.Env):
    """An environment that steps a co-simulation FMU of FMI 2 or 3. It needs the `fmu` extra.

    `reward`, `terminated` and each entry of `info` is a variable's name, a mapping of names to
    weights that are summed, or a function of a mapping of all variables. A config names a
    function as `module:function`. They are computed after each step.

    Args:
        path: The .fmu file.
        inputs: The variables that actions set: names, or a mapping of names to `[low, high]`. By
            default, all inputs, with the FMU's own ranges. Real ones give a Box. With a Boolean or
            an integer among them, actions are a Dict by name.
        outputs: The variables that are observed. By default, all outputs.
        reward: The reward of a step.
        step_size: The simulated seconds in a step. By default, the FMU's default experiment's.
        episode_steps: Episodes are truncated after this many steps. By default, at that
            experiment's stop time.
        start_values: Values for parameters and initial states. One that is given as `[low, high]`
            is drawn anew for each episode, from its seed.
        info: Keys of `info`, for `limits` and `info_keys`: names, or a mapping of keys to signals.
        terminated: Ends the episode when it is not 0.

    Examples:
        >>> env = FmuEnv("reactor.fmu", inputs={"heating": [0, 8000]}, reward="product")
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        reward: Signal,
        inputs: Sequence[str] | Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
        step_size: float | None = None,
        episode_steps: int | None = None,
        start_values: Mapping[str, Any] | None = None,
        info: Sequence[str] | Mapping[str, Signal] | None = None,
        terminated: Signal | None = None,
    ) -> None:
        self._instance = instance = FmuInstance(Path(path).expanduser())
        self._set_times(step_size, episode_steps)
        self._outputs = _names(instance.named("output") if outputs is None else outputs, "outputs")
        self._inputs = _names(instance.named("input") if inputs is None else inputs, "inputs")
        for name in self._outputs:
            instance.variable(name, "outputs")
        ranges = inputs if isinstance(inputs, Mapping) else {}
        parts = [_input_space(instance.variable(x, "inputs"), ranges.get(x)) for x in self._inputs]
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self._outputs),), np.float64)
        if len(boxes := [part for part in parts if isinstance(part, spaces.Box)]) == len(parts):
            low, high = np.hstack([x.low for x in boxes]), np.hstack([x.high for x in boxes])
            self.action_space = spaces.Box(low, high, dtype=np.float64)
        else:
            self.action_space = spaces.Dict(list(zip(self._inputs, parts, strict=True)))
        self.metadata = {"render_modes": [], "observation_names": self._outputs}
        self.metadata["action_names"] = self._inputs

        self._starts = {name: self._start(name, x) for name, x in (start_values or {}).items()}
        self._reward = self._signal(reward, "reward")
        self._terminated = self._signal({} if terminated is None else terminated, "terminated")
        if not isinstance(info, Mapping):
            info = {name: name for name in _names(info, "info")} if info else {}
        self._info = {key: self._signal(signal, f"info.{key}") for key, signal in info.items()}

    def _set_times(self, step_size: Any, episode_steps: Any) -> None:
        experiment = self._instance.description.defaultExperiment
        start, stop, step = (getattr(experiment, name, None) for name in _TIMES)
        step_size = step if step_size is None else step_size
        if step_size is None or not _number(step_size, "step_size") > 0:
            raise InputError(f"step_size needs the seconds in a step, above 0, not {step_size}.")
        self._first_time, self._seconds, self._steps = float(start or 0), float(step_size), 0
        if episode_steps is None and stop is None:
            raise InputError("episode_steps is required, because the FMU has no default stop time.")
        if episode_steps is None:
            episode_steps = round((float(stop or 0) - self._first_time) / self._seconds)
        self._episode_steps = positive_count(episode_steps, "episode_steps")

    def _start(self, name: str, value: Any) -> float | tuple[float, float]:
        role, variable = f"start_values.{name}", self._instance.variable(name, "start_values")
        if variable.start is None or variable.variability == "constant":
            raise InputError(f"{role} cannot be set: the FMU computes it, or holds it constant.")
        start = (
            _number(value, role) if isinstance(value, numbers.Real | str) else _range(value, role)
        )
        if variable.type not in REALS and (np.array(start) % 1).any():
            raise InputError(f"{role} needs whole numbers, not {value!r}.")
        return start

    def _signal(self, signal: Any, role: str) -> Callable[[], float]:
        instance, variables = self._instance, _Variables(self._instance, role)
        if isinstance(signal, str) and ":" in signal and signal not in {*variables}:
            try:
                signal = pkgutil.resolve_name(signal)
            except Exception as error:
                raise InputError(f"{role}: cannot import {signal}. {describe(error)}") from error
        if callable(function := signal):
            return lambda: float(function(variables))
        if not isinstance(signal, str | Mapping):
            raise InputError(f"{role} needs a variable, weights or a function, not {signal!r}.")
        given = {signal: 1} if isinstance(signal, str) else signal
        weights = {instance.variable(k, role).name: _number(x, role) for k, x in given.items()}
        return lambda: math.fsum(weights[name] * x for name, x in instance.get(weights).items())

    def _observe(self) -> np.ndarray:
        values = self._instance.get(self._outputs)
        return np.array([values[name] for name in self._outputs], float)

    def _drawn(self, name: str, start: float | tuple[float, float]) -> float:
        if not isinstance(start, tuple):
            return start
        if self._instance.variable(name, "start_values").type in REALS:
            return self.np_random.uniform(*start)
        return int(self.np_random.integers(int(start[0]), int(start[1]), endpoint=True))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """Start a new simulation."""
        super().reset(seed=seed)
        values = {name: self._drawn(name, start) for name, start in self._starts.items()}
        self._instance.start(self._first_time, values)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        """Set the inputs, and simulate `step_size` seconds."""
        values = [action[name] for name in self._inputs] if isinstance(action, dict) else action
        pairs = zip(self._inputs, values, strict=True)
        self._instance.set({name: np.asarray(value).item() for name, value in pairs})
        time = self._first_time + self._steps * self._seconds
        ended = self._instance.advance(time, self._seconds) or bool(self._terminated())
        self._steps += 1
        info = {key: signal() for key, signal in self._info.items()}
        return self._observe(), self._reward(), ended, self._steps >= self._episode_steps, info

    def close(self) -> None:
        """Free the FMU, and remove its unpacked files."""
        self._instance.close()


gymnasium.register("Fmu-v0", f"{__name__}:FmuEnv")
