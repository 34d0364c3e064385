"""An episode as the bare environment has it, step by step, in the user's names."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rl_training.config.constraints import ACTION_TRAVEL
from rl_training.errors import InputError
from rl_training.spaces.mixed_actions import ActionParts
from rl_training.spaces.names import Names, command_names, names_key, reading_names
from rl_training.spaces.nesting import part_at, parts_of
from rl_training.spaces.plain_actions import BoxActions

Columns = dict[str, np.ndarray]

_MOST_COLUMNS = 256  # of one part of an observation. A larger one stays an array in one column
PLOTTED_COLUMNS, PLOTTED_STEPS = 8, 2_000


class Trace(NamedTuple):
    """A row has a step's command, the readings that it answered, and what came of it."""

    readings: Columns
    commands: Columns
    outcomes: Columns
    measures: Columns

    def columns(self) -> Columns:
        """A name that is taken already gets a prefix."""
        found = {"step": np.arange(len(self.outcomes["reward"]))}
        taken = {"episode", "step", *self.outcomes}
        groups = {"info": self.measures, "obs": self.readings, "action": self.commands}
        for prefix, group in groups.items():
            for name, column in group.items():
                while name in taken or name in found:
                    name = f"{prefix}.{name}"
                found[name] = column
        return found | self.outcomes

    def for_plots(self) -> dict[str, dict[str, list[float | None]]]:
        """The first few columns of each kind, as JSON values."""

        def listed(columns: Columns) -> dict[str, list[float | None]]:
            plain = [(name, x.tolist()) for name, x in [*columns.items()][:PLOTTED_COLUMNS]]
            return {k: [None if x != x else float(f"{x:.7g}") for x in xs] for k, xs in plain}

        groups = self._replace(outcomes={"reward": self.outcomes["reward"]})._asdict()
        return {kind: listed(columns) for kind, columns in groups.items()}


def _number(value: Any) -> float:
    return math.nan if value is None else np.asarray(value, float).item()


class Tracer:
    """It listens beneath all wrappers. For plots, it keeps only the first steps, and no images."""

    def __init__(self, names: Names, measures: Mapping[str, str], is_for_plots: bool) -> None:
        self._names, self._measures, self.is_for_plots = names, measures, is_for_plots
        self._most = PLOTTED_STEPS if is_for_plots else math.inf
        self.traces: list[Trace] = []
        self._obs: list[list[np.ndarray]] = []
        self._steps: list[tuple[Any, ...]] = []

    def __len__(self) -> int:
        """The steps of the running episode."""
        return len(self._steps)

    def cut(self, length: int) -> None:
        del self._steps[length:]

    @contextlib.contextmanager
    def listening(self, env: gymnasium.Env) -> Iterator[None]:
        """For one episode of this bare environment."""
        parts = parts_of(env.observation_space).items()
        sizes = {at: math.prod(part.shape) for at, part in parts if part.shape is not None}
        self._obs, self._steps = [], []
        places = [at for at, n in sizes.items() if n <= _MOST_COLUMNS or not self.is_for_plots]
        own, step, reset = dict(vars(env)), env.step, env.reset

        def keep(obs: Any) -> None:
            self._obs.append([np.array(part_at(obs, at, "The observation")[0]) for at in places])

        def on_reset(**arguments: Any) -> Any:
            result = reset(**arguments)
            self._obs, self._steps = [], []
            with contextlib.suppress(Exception):  # the caller says what is wrong with it
                keep(result[0])
            return result

        def on_step(action: Any) -> Any:
            if len(self._steps) >= self._most:
                return step(action)
            command, result = copy.deepcopy(action), step(action)
            with contextlib.suppress(Exception):
                obs, reward, terminated, truncated, info = result
                measured = [_number((info or {}).get(key)) for key in self._measures]
                self._steps.append(
                    (command, *map(_number, (reward, terminated, truncated)), measured)
                )
                keep(obs)
            return result

        vars(env).update(step=on_step, reset=on_reset)
        try:
            yield
        finally:
            for name in ("step", "reset"):
                vars(env).update({name: own[name]}) if name in own else vars(env).pop(name)
        # A wrapper may hide actions that no trace can hold. That must not stop a run.
        with contextlib.suppress(*(InputError, ValueError) * self.is_for_plots):
            if self._steps:
                self.traces.append(self._trace(env, places))

    def _trace(self, env: gymnasium.Env, places: list[Any]) -> Trace:
        actions, rewards, terminated, truncated, measured = zip(*self._steps, strict=True)
        readings, rows = Columns(), len(rewards)
        for place, part in zip(places, zip(*self._obs[:rows], strict=True), strict=True):
            if (size := (values := np.array(part)).size // rows) > _MOST_COLUMNS:
                readings[names_key("obs", place)] = values
            else:
                names = reading_names(self._names, place, size)
                readings |= zip(names, values.reshape(rows, size).T, strict=True)
        parts = ActionParts.of(env.action_space)
        entries = parts.flatten(list(actions), rows, "The action")
        commands = dict(zip(command_names(self._names, parts), entries.T, strict=True))
        measures = dict(zip(self._measures, np.array(measured).T, strict=True))
        if ACTION_TRAVEL in measures:
            boxes = [(p.entries, p.kind) for p in parts if isinstance(p.kind, BoxActions)]
            shares = np.hstack([entries[:, at] / (2 * x.half_range.ravel()) for at, x in boxes])
            measures[ACTION_TRAVEL] = np.abs(np.diff(shares, axis=0, prepend=shares[:1])).sum(1)
        flags = {"terminated": np.array(terminated, bool), "truncated": np.array(truncated, bool)}
        return Trace(readings, commands, {"reward": np.array(rewards)} | flags, measures)

    def columns(self) -> Columns:
        """All episodes in one table."""
        tables = [trace.columns() for trace in self.traces]
        numbers = np.repeat(np.arange(len(tables)), [len(table["step"]) for table in tables])
        return {"episode": numbers} | {k: np.concatenate([x[k] for x in tables]) for k in tables[0]}
