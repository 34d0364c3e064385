"""What a run must know from inside an environment's wrappers, brought out through `info`.

That is the reward that is scored, running statistics, the wrappers that were seen to change a
reading or a command, and `action_masks()`. An environment with none of these is left as it is.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rl_training.envs.layers import OF_REWARDS, is_opaque, layers_of, name_of
from rl_training.envs.measures import RAW_GAP
from rl_training.envs.probing import is_users_wrapper
from rl_training.envs.scoring import Scoring
from rl_training.envs.statistics import Statistics, WrapperStatistics, numbers_in, with_statistics
from rl_training.envs.taps import Watch
from rl_training.envs.wrapping import changes_in, noted_changes
from rl_training.errors import InputError, warn
from rl_training.spaces.nesting import parts_of
from rl_training.spaces.observations import MASK_KEY

# Keys of `info`. Under the last, `reset` has the statistics that it began with.
SCORED_REWARD, STATISTICS, FIRST_STATISTICS = (
    f"rl_training.{name}" for name in ("scored_reward", "statistics", "first_statistics")
)
_FROZEN = "rl_training.frozen"
_MASK_METHOD = "action_masks"  # sb3-contrib's


def reset_options(statistics: Statistics | None, frozen: bool) -> dict[str, Any] | None:
    """For a reset that begins with these statistics. Frozen, they stay until the next one."""
    return None if statistics is None else {STATISTICS: statistics, _FROZEN: frozen}


class _Monitor:
    """The part of the outermost wrapper that single and vector environments share."""

    env: Any

    def watch(
        self, scoring: Scoring, running: list[WrapperStatistics], changed: set[str], mask: Any
    ) -> None:
        self._scoring, self._taps, self._changed = scoring, scoring.taps, changed
        self._running, self._mask, self._warned = running, mask, False
        self._always_notes = bool(scoring.differs or running or mask)
        self._frozen: list[WrapperStatistics] = []
        self._given: Statistics = {}
        self.scored_reward = self.raw_gap = None  # of the last step, as `Scoring.of_step` has them

    def statistics(self) -> Statistics | None:
        if not (self._running or self._changed):
            return None
        found = {name: value for each in self._running for name, value in each.read().items()}
        return found | noted_changes(self._changed)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._frozen:
            return method(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for each in self._frozen:
                stack.enter_context(each.frozen_at(self._given))
            return method(*args, **kwargs)

    def _take(self, statistics: Statistics, frozen: bool) -> None:
        known = [each for each in self._running if each.is_in(statistics)]
        for each in known:
            each.write(statistics)
        self._changed |= changes_in(statistics)
        self._given, self._frozen = statistics, known if frozen else []
        others = [each.wrapper for each in self._running if each not in known]
        names = [name_of(other) for other in others if not isinstance(other, OF_REWARDS)]
        if frozen and names and not self._warned:
            self._warned = True
            warn(
                f"This run has no statistics from training for {names[0]}, so that wrapper "
                "gathers its own in evaluation, and scores drift."
            )

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options and STATISTICS in options:
            self._take(options[STATISTICS], options[_FROZEN])
            options = None
        self._first = self.statistics()
        return self._call(self.env.reset, seed=seed, **{"options": options} if options else {})

    def _step(self, action: Any) -> Any:
        for tap in self._taps:
            tap.total = 0.0
        result = self._call(self.env.step, action) if self._frozen else self.env.step(action)
        if self._taps:
            self.scored_reward, self.raw_gap = self._scoring.of_step(result[1])
        return result


class Monitor(_Monitor, gymnasium.Wrapper):
    def _noted(self, result: Any, size: int, notes: dict[str, Any]) -> Any:
        if not isinstance(result, tuple | list) or len(result) != size:
            return result  # the caller says what is wrong with it
        info = {**(result[-1] or {}), **notes, STATISTICS: self.statistics()}
        terminated = size == 5 and result[2]
        if self._mask is not None and MASK_KEY not in info and not terminated:
            info[MASK_KEY] = self._mask()
        return (*result[:-1], info)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options or self._always_notes or self._changed:
            result = super().reset(seed=seed, options=options)
            return self._noted(result, 2, {FIRST_STATISTICS: self._first})
        result = self.env.reset(seed=seed)
        return self._noted(result, 2, {}) if self._changed else result

    def step(self, action: Any) -> Any:
        return self._with_notes(self._step(action))

    def _with_notes(self, result: Any) -> Any:
        if not (self._always_notes or self._changed or self.raw_gap is not None):
            return result
        notes = {SCORED_REWARD: self.scored_reward} if self._scoring.differs else {}
        if self.raw_gap is not None:
            notes[RAW_GAP] = self.raw_gap
        return self._noted(result, 5, notes)

    def leave_steps_to(self, watch: Watch) -> None:
        """If the outermost wrapper is all there is to watch, its usual step needs nothing here."""

        def unusual(result: Any) -> Any:
            self.scored_reward, self.raw_gap = self._scoring.of_step(result[1])
            return self._with_notes(result)

        if watch.layer is self.env and self._taps == [watch.beneath] and not self._always_notes:
            self.step, watch.on_unusual = self.env.step, unusual  # type: ignore[method-assign]


class VectorMonitor(_Monitor, VectorWrapper):
    """It is always in the run's process, so it is asked directly."""

    def step(self, actions: Any) -> Any:
        return self._step(actions)


def unmonitored_numbers(env: Any) -> dict[str, list[bytes]]:
    """What users' wrappers hold, by their names, where no running statistics were recognised."""
    others = [x for x in layers_of(env) if is_users_wrapper(x) and not with_statistics([x])]
    return {name_of(wrapper): numbers_in(wrapper) for wrapper in others}


def _require_plain_copies(env: SyncVectorEnv | AsyncVectorEnv) -> None:
    """The copies may be in other processes, which give only their wrappers' names."""
    kinds = [*OF_REWARDS, gymnasium.wrappers.NormalizeObservation]
    for kind in kinds:
        kinds += kind.__subclasses__()
    names = set(re.findall(r"<(\w+)(?=<)", " ".join(env.call("__str__"))))
    names &= {kind.__name__ for kind in kinds}
    if isinstance(env, SyncVectorEnv):
        running = with_statistics(layers_of(env.envs[0]))
        names |= {name_of(each.wrapper) for each in running}
    if names:
        raise InputError(
            f"The vector environment's copies have the wrapper {min(names)}, whose rewards or "
            "statistics are out of the run's reach there. Wrap the vector environment itself, or "
            "let env= return one copy and set num_envs."
        )


def copies_have_mask_method(env: VectorEnv) -> bool:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return any(inner.call("has_wrapper_attr", _MASK_METHOD))
    return any(hasattr(layer, _MASK_METHOD) for layer in (*layers_of(env), inner))


def monitored(env: Any, made: Any, scoring: Scoring) -> Any:
    """`env`, inside a monitor if it needs one. `made` is what the config's wrappers were put on."""
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        _require_plain_copies(env.unwrapped)
    running, changed, mask = with_statistics(layers_of(env)), set[str](), None
    suspects = {id(x): x for x in (*layers_of(env, made), *(each.wrapper for each in running))}
    watches = [Watch(layer, changed) for layer in suspects.values() if is_opaque(layer)]
    vector = isinstance(env, VectorEnv)
    if not vector and env.has_wrapper_attr(_MASK_METHOD):
        parts = parts_of(env.action_space).values()
        discrete = not all(isinstance(part, gymnasium.spaces.Box) for part in parts)
        method = env.get_wrapper_attr(_MASK_METHOD)
        mask = method if discrete and callable(method) else None
    if not (scoring.taps or running or watches or mask):
        return env
    monitor = VectorMonitor(env) if vector else Monitor(env)
    monitor.watch(scoring, running, changed, mask)
    if isinstance(monitor, Monitor) and len(watches) == 1:
        monitor.leave_steps_to(watches[0])
    return monitor
