"""The copies of a `TensorEnv` in a run, as one batch. Checkpoints hold their state itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import wrappers

from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.scalar.methods import compiled, counters
from rl_training.envs.batch import EnvBatch, Seeds
from rl_training.envs.commands import Commands
from rl_training.envs.factory import time_limit
from rl_training.envs.faults import RAISED, bad_data, fault_in
from rl_training.envs.layers import layers_of, name_of
from rl_training.envs.measures import SUCCESS, Measures
from rl_training.envs.monitor import Monitor
from rl_training.envs.statistics import Statistics
from rl_training.envs.steps import Steps
from rl_training.envs.tensor import TensorEnv
from rl_training.errors import InputError, NotCompiledError
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import MASK_KEY
from rl_training.storage.tree import Tree, count, read, read_into

STATE_KEY = "tensor_state"  # which tells its record from those of other environments

_ADDED_BY_MAKE = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit)
_SEED_STRIDE = 0x9E3779B9  # it is odd, so no seed comes twice in 2 ** 32 calls
_NAMES = ("obs", "terminated", "")


def why_not_batched(env: Any) -> str | None:
    if not isinstance(inner := env.unwrapped, TensorEnv):
        return "it is not a TensorEnv"
    others = [layer for layer in layers_of(env) if type(layer) not in _ADDED_BY_MAKE]
    for layer in others:
        if not isinstance(layer, Monitor):
            return f"it has the wrapper {name_of(layer)}"
    for name in ("reset", "step"):
        if getattr(getattr(inner, name), "__func__", None) is not getattr(TensorEnv, name):
            return f"it overrides TensorEnv.{name}"
    return "it has action_masks()" if others else None


class TensorEnvs(EnvBatch):
    """`reset` and `step` are written to be compiled. Only `keeps_state` saves the episodes."""

    may_wait = False

    def __init__(
        self, steps: Steps, actions: Actions, measures: Measures, keeps_state: bool
    ) -> None:
        super().__init__(steps, measures)
        self._actions, self._keeps_state, rows = actions, keeps_state, steps.rows
        self._returns, self._lengths = np.zeros(rows), np.zeros(rows, np.int64)
        self._waiting, self._none = np.ones(rows, bool), np.zeros(rows, bool)
        self._seed = counters(1)  # of the next call, or -1 before the first
        self._seed[0] = -1
        self._state: dict[str, np.ndarray] | None = {}  # None if it was not saved
        self._refusals: dict[str, str | None] = {}
        self._env: Any = None
        self._simulation: Any = None
        self._discard: Callable[[Any], None] = lambda env: None

    def open(self, make: Callable[[int], list[Any]], discard: Callable[[Any], None]) -> bool:
        if self._env is not None:
            return True
        self._discard, (self._env,) = discard, make(1)
        self._simulation = simulation = self._env.unwrapped.simulation(self.steps.rows)
        limits = (time_limit(x) for x in (*layers_of(self._env), self._env.unwrapped))
        self._limit = min(filter(None, limits), default=2**62)
        self._prepare()
        for function in (simulation.reset, simulation.step):
            if self._env.unwrapped.backend == "auto":  # so that it goes on bit for bit
                function.refusal = function.refusal or self._refusals.get(function.name)
        saved, self._state = self._state, simulation.state
        if saved is None or _forms(saved) != _forms(simulation.state):
            return self._seed[0] < 0
        for name, array in simulation.state.items():
            array[...] = saved[name]
        return True

    def _prepare(self) -> None:
        """Finds whether all that a round returns can be taken in without Python."""
        simulation, steps = self._simulation, self.steps
        keys = {*simulation.reset.info, *simulation.step.info}
        is_vector = steps.observations.is_vector and simulation.obs.dtype == np.float32
        self._is_plain = is_vector and not (MASK_KEY in keys and self._actions.has_choices)
        self._has_info = self.measures.any or SUCCESS in keys or steps.info.size > 0
        self._flat_obs = simulation.obs.ravel()
        self._chosen: np.ndarray | None = None  # the agent's actions, which `_decode` reads
        self._count = compiled(self._count_rows)
        if self._is_plain:
            self._begin = compiled(self._begin_rows)

    def close(self) -> None:
        if self._env is not None:
            self._refusals = self._current_refusals()
        self._discard(self._env)
        self._env = self._simulation = None

    def _current_refusals(self) -> dict[str, str | None]:
        if self._env is None or self._env.unwrapped.backend != "auto":
            return self._refusals
        return {x.name: x.refusal for x in (self._simulation.reset, self._simulation.step)}

    def needs_python(self) -> str | None:
        return self._simulation.step.needs_python() or self._simulation.reset.needs_python()

    def _run(self, function: Any) -> None:
        if not current(function.shortcut)(self._seed[0]):
            self._call(function)
        self._seed[0] = (self._seed[0] + _SEED_STRIDE) & 0xFFFFFFFF
        if self._simulation.has_nan[0]:
            self._refuse_nan(function)

    @in_python
    def _call(self, function: Any) -> None:
        try:
            function(self._seed[0])
        except (NotCompiledError, Warning):
            raise
        except RAISED as error:
            raise fault_in(function.name, error) from error

    def _bad_data(self, method: str, error: InputError) -> Exception:
        self.abandon()  # the state has moved on to where it cannot be used
        return bad_data(method, error)

    @in_python
    def _refuse_nan(self, function: Any) -> None:
        raise self._bad_data(function.name, InputError(self._simulation.describe_nan(function)))

    def _masks(self, function: Any) -> np.ndarray | None:
        return function.info.get(MASK_KEY) if self._actions.has_choices else None

    # Resets

    def reset(self, seeds: Seeds) -> None:
        if self._seed[0] < 0:
            self._take_seed(seeds)
        self._simulation.waiting[:] = self._waiting
        self._run(self._simulation.reset)
        if not (self._is_plain and self._begin()):
            self._put_resets()
        if self._has_info:
            self._clear_measures()
        self._waiting[:], self.reset_due = self._none, False

    @in_python
    def _take_seed(self, seeds: Seeds) -> None:
        self._seed[0] = seeds.next
        seeds.advance()

    def _begin_rows(self) -> bool:
        """False if an observation is not finite."""
        for row in range(self.steps.rows):
            if self._waiting[row] and not self.steps.copy_vector(row, self._simulation.obs[row]):
                return False
        self.steps.first[:] = self._waiting
        return True

    @in_python
    def _put_resets(self) -> None:
        obs, waiting = self._simulation.obs, self._waiting.copy()
        obs[~waiting] = obs[waiting.argmax()]  # the other rows are not used, and may be anything
        try:
            self.steps.put_resets(obs, self._masks(self._simulation.reset), waiting, _NAMES[0])
        except InputError as error:
            raise self._bad_data("reset", error) from None

    @in_python
    def _clear_measures(self) -> None:
        self.measures.clear(self._waiting)

    # Steps

    def step(self, actions: np.ndarray, stop: int) -> None:
        """All rows step at once."""
        simulation, steps, none = self._simulation, self.steps, self._none
        if current(self._chosen) is not actions:
            self._follow(actions)
        current(self._decode)()
        self._run(simulation.step)
        rewards, terminated = simulation.rewards, simulation.terminated
        if (
            not self._is_plain
            or steps.put_vectors(self._flat_obs, rewards, terminated, none, none) < 0
        ):
            self._put_step()
        if self._has_info:
            self._put_info(actions)
        self.reset_due, self.stepped = self._count() > 0, steps.rows

    @in_python
    def _follow(self, actions: np.ndarray) -> None:
        self._chosen = actions
        self._decode = Commands(self._actions, actions, self._simulation.actions).fill

    @in_python
    def _put_step(self) -> None:
        simulation, truncated = self._simulation, self._lengths + 1 >= self._limit
        step = simulation.obs, simulation.rewards, simulation.terminated, truncated
        try:
            self.steps.put_batch(step, self._masks(simulation.step), self._none, None, _NAMES)
        except InputError as error:
            raise self._bad_data("step", error) from None

    @in_python
    def _put_info(self, actions: np.ndarray) -> None:
        steps, info = self.steps, self._simulation.step.info
        try:
            steps.info_fields.read_batch(info, steps.taken, steps.info)
            self.measures.add_batch(info, steps.taken)
        except InputError as error:
            raise self._bad_data("step", error) from None
        for row in range(steps.rows) if self.measures.travel else ():
            self.measures.add_move(row, actions[row])

    def _count_rows(self) -> int:
        """Add a round to the returns and lengths, and count the episodes that it has ended."""
        steps, ended = self.steps, 0
        for row in range(steps.rows):
            self._returns[row] += steps.rewards[row]
            self._lengths[row] += 1
            if steps.ended[row] or self._lengths[row] >= self._limit:
                self.last_returns[row], self.last_lengths[row] = (
                    self._returns[row],
                    self._lengths[row],
                )
                steps.ended[row] = self._waiting[row] = True
                self._returns[row] = self._lengths[row] = 0
                ended += 1
        return ended

    def running(self) -> np.ndarray:
        return ~self._waiting

    def abandon(self) -> None:
        self._waiting[:], self._returns[:], self._lengths[:], self.reset_due = True, 0, 0, True

    def statistics(self) -> list[Statistics | None]:
        return [None] * self.steps.rows

    def take_statistics(self, each: list[Statistics | None]) -> None:
        """It has no wrappers to keep any."""

    def _arrays(self) -> dict[str, np.ndarray]:
        """A run may have stopped with only some rows of a round stored."""
        names = ("obs", "allowed", "rewards", "info", "terminated", "ended")
        own = {"returns": self._returns, "lengths": self._lengths, "waiting": self._waiting}
        own |= {"last_returns": self.last_returns, "last_lengths": self.last_lengths}
        return own | {name: getattr(self.steps, name) for name in names}

    def state(self) -> Tree:
        kept = self._state if self._keeps_state else None
        return self._arrays() | {
            STATE_KEY: None if kept is None else [list(pair) for pair in kept.items()],
            "seed": None if self._seed[0] < 0 else self._seed[0],
            "masked": self.steps.masked,
            "measures": self.measures.state(),
            "on_torch": self._current_refusals(),
        }

    def restore(self, state: Tree) -> None:
        for name, array in self._arrays().items():
            read_into(array, state[name])
        pairs = state[STATE_KEY]
        self._state = (
            None if pairs is None else {str(k): read(x, x.shape, x.dtype) for k, x in pairs}
        )
        self._seed[0] = -1 if state["seed"] is None else count(state["seed"], 2**32)
        self.steps.masked, self.reset_due = bool(state["masked"]), bool(self._waiting.any())
        self.measures.restore(state["measures"])
        self._refusals = {str(name): str(x) for name, x in state["on_torch"].items() if x}


def _forms(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: (x.shape, x.dtype) for name, x in arrays.items()}
