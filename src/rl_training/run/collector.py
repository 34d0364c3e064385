"""The inner loop of a managed run: the agent acts, the environments step, and the agent stores.

It is written once. Python runs it at first, and then it is compiled, with all that it calls, by
the rules in `compiler/scalar/methods.py`. The results are the same either way.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from rl_training.compiler.intrinsics import current, in_python, run_signal_handlers
from rl_training.compiler.scalar.methods import compiled_with_test
from rl_training.envs.episode import Episode
from rl_training.envs.faults import RAISED, fault_in
from rl_training.envs.separate import SeparateEnvs
from rl_training.errors import describe, warn
from rl_training.run.callbacks import Callbacks
from rl_training.run.rollout import Rollout
from rl_training.run.signals import StopRequest

# Compiling takes as long as Python does for about so many rounds, and a short run is spared it.
ROUNDS_BEFORE_COMPILING = 1_000
_UPDATES_AT_ONCE = 16  # between two looks at the time and at signals, however long a round is

_log = logging.getLogger(__name__)


class Collector:
    """A round has a step of every environment, but a run can pause after any one row of it."""

    def __init__(self, rollout: Rollout, stop: StopRequest, notify: Callbacks) -> None:
        self._rollout, self._stop, self._notify = rollout, stop, notify
        self._lock = rollout.agent.lock
        self._each_step = notify.listen_to("on_step")
        self._each_episode = notify.listen_to("on_episode_end")
        self._obstacle = "a callback has on_step" if self._each_step else None  # to compiling
        self._stride = 1 if self._each_step else 2**40  # the most steps in one call
        self._rounds_left = ROUNDS_BEFORE_COMPILING
        self._compiled: Callable[[int, float], int] | None = None
        self._is_current: Callable[[], int] = bool
        self._said = ""
        self._is_waiting = False  # for the only environment, without the lock
        self._only: Episode | None = None
        self._action: Any = None  # for that environment

    def collect(self, until: int, deadline: float) -> None:
        """Go on to step `until`, or less far for the deadline, a callback or a request to pause."""
        rollout, lock, step = self._rollout, self._lock, self._rollout.agent.total_steps
        with lock.mutex:
            take_rounds = self._choose()
            try:
                has_ended = take_rounds(min(until, step + self._stride), deadline)
            except BaseException as error:
                if self._is_waiting:
                    self._is_waiting = False
                    lock.mutex.acquire()
                    if isinstance(error, RAISED):
                        raise fault_in("step", error) from error
                rollout.settle()
                raise
        if not (self._compiled and self._said) and (way := self._way()) != self._said:
            self._said = way  # only the first steps show what the environment needs
            _log.info("Loop: %s.", way)
        if lock.starving:
            lock.hand_over()
        if has_ended:
            self._notify("on_episode_end", rollout.last_episode())
        if self._each_step and rollout.agent.total_steps > step:
            self._notify("on_step", rollout.last_step())

    def close(self) -> None:
        """The compiled loop refers to this object, and that circle would keep replay in memory."""
        self._compiled, self._is_current = None, bool

    def _choose(self) -> Callable[[int, float], int]:
        if self._compiled is not None and self._is_current():
            return self._compiled
        if self._compiled is not None:
            self._compiled, self._rounds_left = None, ROUNDS_BEFORE_COMPILING
        envs, agent = self._rollout.envs, self._rollout.agent
        self._only = envs.only_episode() if isinstance(envs, SeparateEnvs) else None
        (self._action,) = agent.actions.rows_of(agent.episodes.actions[:1])
        if self._rounds_left <= 0 and self._obstacle is None:
            try:
                self._compiled, self._is_current = compiled_with_test(self._take_rounds)
            except Exception as error:  # Python gives the same results
                self._obstacle = f"it cannot be compiled: {describe(error)}"
                warn(f"The loop stays in Python, which is slower, because {self._obstacle}.")
        return self._compiled or self._take_rounds

    def _way(self) -> str:
        if self._obstacle is not None:
            return f"Python, because {self._obstacle}"
        if reason := self._rollout.needs_python():
            return f"compiled, but the environment runs in Python, because {reason}"
        return "compiled, with the environment"

    def _take_rounds(self, until: int, deadline: float) -> bool:
        """Whether it has stopped for the end of an episode. The caller holds the agent's lock."""
        rollout, agent = self._rollout, self._rollout.agent
        envs, steps, executor = rollout.envs, rollout.steps, agent.executor
        settings = agent.settings
        random_steps = settings.learning_starts * rollout.warms_up
        rows_at_once = _UPDATES_AT_ONCE * min(settings.train_frequency or steps.rows, steps.rows)
        rows_at_once = max(1, rows_at_once // settings.gradient_steps)
        while True:
            if not current(rollout.chosen):
                if current(envs.reset_due):
                    if envs.may_wait:
                        self._reset_unlocked()
                    else:
                        envs.reset(rollout.seeds)
                    agent.begin(steps)
                    if current(agent.executor) is not executor:
                        return False
                agent.act(False, agent.total_steps < random_steps)
                rollout.chosen, steps.stored, envs.stepped = True, 0, 0
                self._rounds_left -= 1
            end = min(steps.rows, current(steps.stored) + until - agent.total_steps)
            if current(envs.stepped) < end:
                if self._only is not None:
                    self._step_only(self._only)
                elif envs.may_wait:
                    self._step_unlocked(end)
                else:
                    envs.step(agent.episodes.actions, end)
                if envs.may_wait and current(agent.executor) is not executor:
                    return False
            end = min(end, current(steps.stored) + rows_at_once)
            if self._each_episode:
                if rollout.store(rollout.first_end(end)):
                    return True
            else:
                rollout.store(end)
            run_signal_handlers()
            if agent.total_steps >= until or self._must_pause(deadline):
                return False

    def _must_pause(self, deadline: float) -> bool:
        if current(self._stop.pausing) or current(self._lock.starving):
            return True
        return current(self._rounds_left) == 0 or float(time.perf_counter()) >= deadline

    @in_python
    def _reset_unlocked(self) -> None:
        """An environment may take long, and other threads may use the agent meanwhile."""
        rollout, mutex = self._rollout, self._lock.mutex
        mutex.release()
        try:
            rollout.envs.reset(rollout.seeds)
        except BaseException:  # the rows before the one that failed are not lost
            mutex.acquire()
            rollout.agent.begin(rollout.steps)
            raise
        mutex.acquire()

    def _step_only(self, episode: Episode) -> None:
        """With one environment, the only Python in a step is that environment's own."""
        self._is_waiting = True
        self._lock.mutex.release()
        self._take_answer(episode, episode.send(self._action))

    def _take_answer(self, episode: Episode, result: Any) -> None:
        envs = self._rollout.envs
        assert isinstance(envs, SeparateEnvs)
        self._lock.mutex.acquire()
        self._is_waiting = False
        envs.take(episode, result, self._action)

    @in_python
    def _step_unlocked(self, end: int) -> None:
        rollout, mutex = self._rollout, self._lock.mutex
        mutex.release()
        try:
            rollout.envs.step(rollout.agent.parts.episodes.actions, end)
        except BaseException:
            mutex.acquire()
            rollout.store(rollout.envs.stepped)
            raise
        mutex.acquire()
