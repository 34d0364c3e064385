"""The episodes that are running, and the way from their steps into replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rl_training.agents.clock import (
    DUE,
    EPISODE_END,
    EXPERIENCE,
    PRICING,
    RELABELLING,
    REVIEW,
    Clock,
)
from rl_training.agents.costs import Costs
from rl_training.agents.holds import Holds
from rl_training.agents.prices import Prices
from rl_training.agents.scales import Scales
from rl_training.agents.support import SupportWatch
from rl_training.agents.tape import Tape
from rl_training.algorithms.learner import Learner
from rl_training.backends.executor import Executor
from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.scalar.methods import compiled
from rl_training.config.settings import Atoms
from rl_training.envs.steps import Steps
from rl_training.policy.exploration import explorer_for
from rl_training.policy.history import History
from rl_training.policy.moves import Windows
from rl_training.policy.repeats import Repeats
from rl_training.replay.hindsight import Hindsight
from rl_training.replay.links import NONE
from rl_training.replay.n_step import NStepQueue
from rl_training.replay.origins import LOGS
from rl_training.replay.replay import AgentReplay
from rl_training.replay.returns import ReturnWatch
from rl_training.replay.trajectories import Trajectories
from rl_training.spaces.actions import Actions
from rl_training.spaces.units import OVERLOAD
from rl_training.storage.tree import Tree, read_into

_LONGEST_SCORED = 5_000  # a learner is told of a longer episode in pieces of this many steps


class Experience(NamedTuple):
    """Where steps go, whichever episode they are from."""

    replay: AgentReplay
    scales: Scales
    clock: Clock
    hindsight: Hindsight | None
    rng: np.random.Generator  # for exploring
    history: History | None
    actions: Actions
    max_moves: tuple[float, ...]
    prices: Prices | None


class _Scores:
    """Each episode's return, for a learner's `end_episode`."""

    def __init__(self, rows: int, clock: Clock, last_return: np.ndarray) -> None:
        self._clock, self._last_return = clock, last_return
        self.scores = np.zeros((rows, 2))  # the return and the length so far

    def begin(self, row: int) -> None:
        self.scores[row] = 0

    def add(self, row: int, reward: float, terminated: bool, ended: bool) -> None:
        score = self.scores[row]
        score[0], score[1] = score[0] + reward, score[1] + 1
        if ended or score[1] >= _LONGEST_SCORED:
            self._last_return[0], score[:] = score[0], 0
            self._clock.counts[DUE] |= EPISODE_END


class Episodes:
    """A row for each environment. Its methods for a step are written to be compiled.

    `source` marks the first row's steps in replay. `obs` is what the network reads, and `present`
    is the part of it that the environment gave.
    """

    def __init__(self, rows: int, experience: Experience, executor: Executor, source: int) -> None:
        replay, scales, clock, _, rng, self._history, actions, max_moves, prices = experience
        self.experience, self.rng, self._source = experience, rng, source
        self._replay, self._clock = replay, clock
        self._normalizer, self._reward_sizes = scales.normalizer, scales.rewards
        learner, settings = executor.learner, replay.settings
        self.rows, self.arrays = rows, executor.arrays_for(rows)
        self.explorer = explorer_for(settings, self.arrays.outputs, rng)
        self.obs, self.allowed = self.arrays.obs, self.explorer.allowed
        self.present = self.obs[:, : self._history.features] if self._history else self.obs
        self.actions = self.explorer.actions  # those last chosen
        self.has_memory = self.arrays.memory.size > 0
        self.tape: Tape | None = None
        self.windows = Windows(max_moves, self.actions) if max_moves else None
        self.costs = self.holds = None
        if prices is not None:
            first_greedy = 2**62 if source == LOGS else settings.learning_starts
            self.costs = Costs(prices, actions, rows, replay.info.width, clock, first_greedy)
        if settings.action_repeat > 1:
            self.holds = Holds(settings.action_repeat, self.arrays, self.actions, replay.info.width)
        self.running, self._cutting = np.zeros(rows, bool), np.zeros(rows, bool)
        self.running_flags = self.running.data  # Python reads these sooner
        self._last_stored = np.full(rows, NONE, np.int64)  # replay's number for the step to `obs`
        self._n_step = 1 if replay.is_linked else settings.n_step
        self._n_step_interval = settings.n_step_interval
        longest = settings.n_step_start or self._n_step
        self._queue = NStepQueue(rows, longest, settings.gamma, replay)
        self._trajectories = Trajectories(rows, replay) if settings.hindsight else None
        self.repeats = None
        if settings.noise_repeat > 1:
            ages = self.holds.ages if self.holds else None
            self.repeats = Repeats(settings.noise_repeat, rows, rng, ages)
            self.explorer.repeat_with(self.repeats)
            self.arrays.hold = self.repeats.holding("learner")

        self.support = self.returns = self._scores = None
        self.last_return = np.zeros(1)
        if learner.support is not None and isinstance(settings, Atoms):
            fixed = (settings.v_min, settings.v_max) != ("auto", "auto")
            self.support = SupportWatch(settings, rows) if fixed else None
        if replay.return_range is not None:
            self.returns = ReturnWatch(replay.return_range, settings.gamma, rows)
        if learner.needs_episode_returns and source != LOGS:
            self._scores = _Scores(rows, clock, self.last_return)
        # Each is told of every episode's beginning, and of its rewards.
        self._watchers = [one for one in (self.support, self.returns, self._scores) if one]

        self._has_images = bool(learner.obs.images)
        self._steps: Steps | None = None  # that the code was compiled for
        self._moves = 0

    def explore(self, executor: Executor, step: int) -> None:
        """Choose every row's action as training does."""
        if self.costs is None or not self.costs.is_greedy.all():
            executor.act(self.arrays, self.rng)
            self.explorer.explore(step)
        if self.costs is not None and self.costs.is_greedy.any():
            self._act_greedily(executor, self.costs.is_greedy)

    @in_python
    def _act_greedily(self, executor: Executor, rows: np.ndarray) -> None:
        explored = self.actions[~rows], self.arrays.next_memory[~rows]
        executor.act(self.arrays, None)
        self.explorer.greedy()
        self.actions[~rows], self.arrays.next_memory[~rows] = explored

    def begin_row(self, row: int, obs: np.ndarray) -> None:
        if self._history is not None:
            self.obs[row] = 0
        if self.holds is not None:
            self.holds.ages[row] = 0
        if self.windows is not None:
            self.windows.begin(row)
        if self.costs is not None:
            self.costs.begin(row)
        self.present[row], self.allowed[row], self.arrays.memory[row] = obs, True, 0
        self.running[row], self._last_stored[row] = True, NONE
        for watcher in self._watchers:
            watcher.begin(row)
        if self.repeats is not None:
            self.repeats.left[row] = 0
        if self._trajectories is not None:
            self._trajectories.lengths[row] = 0

    def store_row(self, row: int, steps: Steps, at: int) -> None:
        """Take in what the row's action led to, which is in row `at` of `steps`."""
        if self.tape is not None:
            self.tape.push(row, self.present[row], self.actions[row], steps, at)
        if self.costs is None:
            self._store_step(row, steps, at, steps.info[at])
        else:
            self.costs.add(row, self.actions[row], steps.rewards[at], steps.info[at])
            self._store_step(row, steps, at, self.costs.info)
            self.costs.close_step(row, steps.ended[at])

    def _priced(self, reward: float, info: np.ndarray) -> float:
        """The reward as the learner would see it now."""
        if self.costs is not None:
            reward -= self.costs.price_of(info)
        return reward

    def _store_step(self, row: int, steps: Steps, at: int, info: np.ndarray) -> None:
        counts, holds, reward = self._clock.counts, self.holds, steps.rewards[at]
        terminated, ended = steps.terminated[at], steps.ended[at]
        if holds is None:
            self._depart(row, self.obs[row], self.actions[row], reward, info)
            self._observe(row, steps, at)
            memory = self.arrays.next_memory[row]
            self._arrive(row, self._priced(reward, info), terminated, ended, memory)
        else:
            if holds.is_interrupted(row):
                self._end_hold(row, holds, False, False)
            holds.add(row, reward, info)
            self._observe(row, steps, at)
            if terminated or ended or holds.is_over(row, self.allowed[row]):
                self._end_hold(row, holds, terminated, ended)
                holds.ages[row] = 0
        if ended:
            self.running[row], self.allowed[row] = False, True
        counts[EXPERIENCE] += 1
        if not counts[EXPERIENCE] & (counts[EXPERIENCE] - 1):  # it has doubled
            counts[DUE] |= REVIEW

    def _depart(
        self, row: int, obs: np.ndarray, action: np.ndarray, reward: float, info: np.ndarray
    ) -> None:
        """The first half of a transition."""
        if self._normalizer is not None:
            self._normalizer.add(obs)
        if self.windows is None:
            self._enqueue(row, obs, action, reward, info)
        else:
            self.windows.advance(row, action)
            self._enqueue(row, obs, self.windows.choice, reward, info)

    def _enqueue(
        self, row: int, obs: np.ndarray, action: np.ndarray, reward: float, info: np.ndarray
    ) -> None:
        if self._trajectories is not None:
            self._trajectories.push(row, obs, action, reward, info)
        self._queue.push(row, obs, action, reward, info)

    def _observe(self, row: int, steps: Steps, at: int) -> None:
        if self._history is None:
            self.obs[row] = steps.obs[at]
        else:
            self._history.advance(self.obs[row], self.actions[row], steps.obs[at])
        self.allowed[row] = steps.allowed[at]

    def _arrive(
        self, row: int, reward: float, terminated: bool, ended: bool, memory: np.ndarray
    ) -> None:
        """The second half, at the row's present observation."""
        counts, kept = self._clock.counts, self._trajectories
        obs, allowed = self.obs[row], self.allowed[row]
        if kept is not None and kept.arrive(row, obs, allowed, terminated, ended):
            counts[DUE] |= RELABELLING
        self._flush(row, terminated, terminated or ended)
        self.arrays.memory[row] = memory
        for watcher in self._watchers:
            watcher.add(row, reward, terminated, ended)
        if self._reward_sizes is not None and self._reward_sizes.add(reward):
            counts[DUE] |= REVIEW
        if abs(reward) >= OVERLOAD:
            counts[DUE] |= REVIEW

    def _end_hold(self, row: int, holds: Holds, terminated: bool, ended: bool) -> None:
        reward, holds.lengths[row] = holds.rewards[row], 0
        self._depart(row, holds.obs[row], holds.actions[row], reward, holds.info[row])
        reward = self._priced(reward, holds.info[row])
        self._arrive(row, reward, terminated, ended, holds.next_memory[row])

    @in_python
    def tend(self, due: int, learner: Learner) -> None:
        """Do what `store_row` has found to be due, and cannot do compiled."""
        replay, scales, _, hindsight, *_ = self.experience
        if due & RELABELLING and hindsight and self._trajectories:
            hindsight.relabel(self._trajectories)
        if due & REVIEW:
            scales.review(learner, replay)
        if due & PRICING and self.costs:
            self.costs.tune()

    def _flush(self, row: int, terminated: bool, all_of_them: bool) -> None:
        """Put the row's finished transitions into replay."""
        queue, replay = self._queue, self._replay
        shortened = queue.longest - self._clock.counts[EXPERIENCE] // self._n_step_interval
        while queue.lengths[row] >= (1 if all_of_them else max(self._n_step, shortened)):
            reward, is_last = queue.oldest_reward(row), all_of_them and queue.lengths[row] == 1
            number = queue.pop(row, self.obs[row], self.allowed[row], terminated)
            replay.origins.put(number % replay.capacity, self._source + row, reward, is_last)
            if replay.links is not None:
                replay.links.add(number, self._last_stored[row], self.arrays.memory[row])
                self._last_stored[row] = number
        if all_of_them:
            self._last_stored[row] = NONE

    def _cut_hold(self, row: int, holds: Holds) -> None:
        if holds.lengths[row]:
            self._end_hold(row, holds, False, False)

    def _cut(self, rows: np.ndarray) -> None:
        for row in range(self.rows):
            if rows[row]:
                if self.holds is not None:
                    self._cut_hold(row, self.holds)
                self._flush(row, False, True)

    def _begin(self, steps: Steps) -> bool:
        """It does nothing, and says so, if steps of an unfinished episode are in the way."""
        for row in range(self.rows):
            is_holding = self.holds is not None and self.holds.lengths[row] > 0
            if steps.first[row] and (self._queue.lengths[row] or is_holding):
                return False
        for row in range(self.rows):
            if steps.first[row]:
                self.begin_row(row, steps.obs[row])
                self.allowed[row], steps.first[row] = steps.allowed[row], False
        return True

    def _store(self, steps: Steps, row: int, stop: int) -> int:
        clock = self._clock
        while row < stop and not clock.counts[DUE]:
            if steps.taken[row] and self.running[row]:
                self.store_row(row, steps, row)
                clock.tick(self._replay)
            row += 1
        if self._normalizer is not None:
            self._normalizer.refresh()
        return row

    def reserve(self, steps: int) -> None:
        """Make sure that replay can take this many more steps, and all that wait."""
        self._replay.open()
        self._replay.reserve((4 if self.holds else 2) * steps + int(self._queue.lengths.sum()))

    @in_python
    def _prepare(self, steps: Steps) -> None:
        assert steps.rows == self.rows
        self.reserve(self.rows)
        if steps is not self._steps or self._moves != self._replay.moves:
            self._begin_rows: Callable[[], int] = compiled(self._begin, steps)
            self._store_rows: Callable[[int, int], int] = compiled(self._store, steps)
            self._cut_rows: Callable[[], int] | None = None  # few loops need it
            self._steps, self._moves = steps, self._replay.moves

    @in_python
    def cut(self, steps: Steps, rows: np.ndarray | bool = True) -> None:
        """End episodes as truncated at their last stored steps."""
        self._cutting[:] = rows
        waiting = self._queue.lengths + (self.holds.lengths if self.holds else 0)
        if waiting[self._cutting].any():
            self._prepare(steps)
            self._cut_rows = self._cut_rows or compiled(self._cut, self._cutting)
            self._cut_rows()
        self.running[self._cutting] = False

    def begin(self, steps: Steps) -> None:
        """Begin an episode in each row of `steps.first`. An unfinished one counts as truncated."""
        if current(self._steps) is not steps:
            self._prepare(steps)
        while not current(self._begin_rows)():
            self.cut(steps, steps.first)

    def store(self, steps: Steps, start: int, stop: int) -> int:
        """Take in rows until the clock has something due, and return the next row."""
        if self._has_images or current(self._steps) is not steps:
            self._prepare(steps)
        return int(current(self._store_rows)(start, stop))

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in ("running", "obs", "allowed", "actions")}
        arrays |= {"memory": self.arrays.memory, "next_memory": self.arrays.next_memory}
        arrays |= {"last_stored": self._last_stored} | (self.holds.arrays() if self.holds else {})
        arrays |= self.costs.arrays() if self.costs else {}
        arrays |= {"lows": self.windows.low, "highs": self.windows.high} if self.windows else {}
        return arrays | ({"scores": self._scores.scores} if self._scores else {})

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"windows": self._queue, "returns": self.returns}
        parts |= {"repeats": self.repeats, "trajectories": self._trajectories}
        return {name: part for name, part in parts.items() if part is not None}

    def state(self) -> Tree:
        return self._arrays() | {name: part.state() for name, part in self._parts().items()}

    def restore(self, state: Tree, actions: Actions) -> None:
        """An array that is left out was never used."""
        for name, array in self._arrays().items():
            if state[name] is not None:
                read_into(array, state[name])
        for name, part in self._parts().items():
            part.restore(state[name])
        held = (self.holds.decided, self.holds.actions) if self.holds else ()
        for chosen in (self.actions, *held):
            actions.require_valid(chosen)
        if self._last_stored.min() < NONE or (self.allowed.size and not self.allowed.any(1).all()):
            raise ValueError("a running episode is not valid")
