"""The episodes that are running, and the way from their steps into replay."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rl_training.agents.clock import DUE, EPISODE_END, EXPERIENCE, RELABELLING, REVIEW, Clock
from rl_training.agents.exploration import explorer_for
from rl_training.agents.hindsight import Hindsight
from rl_training.agents.repeats import Repeats
from rl_training.agents.scales import Scales
from rl_training.agents.support import SupportWatch
from rl_training.backends.executor import Executor
from rl_training.compiler.scalar.methods import compiled
from rl_training.config.settings import Atoms
from rl_training.envs.steps import Steps
from rl_training.replay.origins import FIRST_ENVIRONMENT
from rl_training.replay.replay import AgentReplay
from rl_training.replay.returns import ReturnWatch
from rl_training.replay.sequences import NONE
from rl_training.replay.trajectories import LONGEST, ROW, TERMINATED, Trajectories
from rl_training.replay.windows import Windows
from rl_training.spaces.actions import Actions
from rl_training.spaces.units import OVERLOAD
from rl_training.storage.tree import Tree, read_into

_LONGEST_ASSESSED = 5_000  # a longer episode is assessed in pieces of this many steps


class Experience(NamedTuple):
    """Where steps go, whichever episode they are from."""

    replay: AgentReplay
    scales: Scales
    clock: Clock
    hindsight: Hindsight | None


class Episodes:
    """A row for each environment. The methods that take a row are written to be compiled."""

    def __init__(
        self,
        rows: int,
        experience: Experience,
        executor: Executor,
        rng: np.random.Generator,
        source: int = FIRST_ENVIRONMENT,
    ) -> None:
        self._replay, scales, self._clock, self._hindsight = experience
        self._normalizer, self._reward_sizes = scales.normalizer, scales.rewards
        self._source = source  # of the first row
        learner, settings = executor.learner, executor.learner.settings
        self.rows, self.arrays = rows, executor.arrays_for(rows)
        self.explorer = explorer_for(settings, self.arrays.outputs, rng)
        self.obs, self.allowed = self.arrays.obs, self.explorer.allowed
        self.actions = self.explorer.actions  # those last chosen
        self.running, self._cutting = np.zeros(rows, bool), np.zeros(rows, bool)
        self._last_stored = np.full(rows, NONE, np.int64)  # replay's number for the step to `obs`
        # Sequence replay keeps single steps, and forms n-step targets when it is sampled.
        n_step = 1 if learner.memory_size else settings.n_step
        longest = settings.n_step_start or n_step
        self._windows = Windows(rows, longest, settings.gamma, learner.obs, self.actions.shape[1])
        self._n_step, self._n_step_interval = n_step, settings.n_step_interval
        self.support = None
        if learner.support is not None and isinstance(settings, Atoms):
            fixed = (settings.v_min, settings.v_max) != ("auto", "auto")
            self.support = SupportWatch(settings, rows) if fixed else None
        extremes = self._replay.return_range
        self.returns = None if extremes is None else ReturnWatch(extremes, settings.gamma, rows)
        self.repeats = None
        if settings.noise_repeat > 1:
            self.repeats = self.explorer.repeats = Repeats(settings.noise_repeat, rows, rng)
            self.arrays.hold = functools.partial(self.repeats.hold, "learner")
        self._trajectories = None
        if settings.hindsight:
            sizes = self.actions.shape[1], self.allowed.shape[1]
            self._trajectories = Trajectories(rows, learner.obs, *sizes)
        self._assessed = learner.assesses_episodes
        self._scores = np.zeros((rows, 2))  # each episode's return and length, if it is assessed
        self.last_score = np.zeros(1)
        self._has_images = bool(learner.obs.images)
        self._steps: Steps | None = None  # that the code was compiled for
        self._moves = 0

    def begin_row(self, row: int, obs: np.ndarray) -> None:
        self.obs[row], self.allowed[row], self.arrays.memory[row] = obs, True, 0
        self.running[row], self._last_stored[row] = True, NONE
        if self.support is not None:
            self.support.forget(row)
        if self.returns is not None:
            self.returns.begin(row)
        if self.repeats is not None:
            self.repeats.left[row] = 0
        if self._assessed:
            self._scores[row] = 0
        if self._trajectories is not None:
            self._trajectories.lengths[row] = 0

    def _keep_for_hindsight(self, kept: Trajectories, row: int, steps: Steps, at: int) -> None:
        kept.allowed[row, kept.lengths[row]] = steps.allowed[at]
        kept.push(row, self.obs[row], self.actions[row], steps.rewards[at], steps.obs[at])
        if steps.terminated[at] or steps.ended[at] or kept.lengths[row] == LONGEST:
            kept.finished[ROW], kept.finished[TERMINATED] = row, steps.terminated[at]
            self._clock.counts[DUE] |= RELABELLING

    def relabel(self) -> None:
        """Store the episode that has just finished again, with other goals."""
        assert self._hindsight is not None
        kept = self._trajectories
        assert kept is not None
        self._hindsight.relabel(kept, kept.finished[ROW], bool(kept.finished[TERMINATED]))

    def store_row(self, row: int, steps: Steps, at: int) -> None:
        """Take in what the row's action led to, which is in row `at` of `steps`."""
        if self._normalizer is not None:
            self._normalizer.add(self.obs[row])
        if self._trajectories is not None:
            self._keep_for_hindsight(self._trajectories, row, steps, at)
        self._windows.push(row, self.obs[row], self.actions[row], steps.rewards[at])
        self.obs[row], self.allowed[row] = steps.obs[at], steps.allowed[at]
        terminated, ended = steps.terminated[at], steps.ended[at]
        self._finish_windows(row, terminated, terminated or ended)
        self.arrays.memory[row] = self.arrays.next_memory[row]
        if ended:
            self.running[row], self.allowed[row] = False, True
        if self.support is not None:
            self.support.add(row, steps.rewards[at], terminated, ended)
        if self.returns is not None:
            self.returns.add(row, steps.rewards[at], terminated, ended)
        counts = self._clock.counts
        counts[EXPERIENCE] += 1
        if not counts[EXPERIENCE] & (counts[EXPERIENCE] - 1):  # it has doubled
            counts[DUE] |= REVIEW
        if self._reward_sizes is not None and self._reward_sizes.add(steps.rewards[at]):
            counts[DUE] |= REVIEW
        if abs(steps.rewards[at]) >= OVERLOAD:
            counts[DUE] |= REVIEW

    def _score(self, row: int, steps: Steps) -> None:
        score = self._scores[row]
        score[0], score[1] = score[0] + steps.rewards[row], score[1] + 1
        if steps.ended[row] or score[1] >= _LONGEST_ASSESSED:
            self.last_score[0], score[:] = score[0], 0
            self._clock.counts[DUE] |= EPISODE_END

    def _finish_windows(self, row: int, terminated: bool, all_of_them: bool) -> None:
        windows, replay = self._windows, self._replay
        shortened = windows.n_step - self._clock.counts[EXPERIENCE] // self._n_step_interval
        while windows.lengths[row] >= (1 if all_of_them else max(self._n_step, shortened)):
            reward, is_last = windows.oldest_reward(row), all_of_them and windows.lengths[row] == 1
            number = windows.pop(row, replay, self.obs[row], self.allowed[row], terminated)
            replay.origins.put(number % replay.capacity, self._source + row, reward, is_last)
            if replay.sequences is not None:
                replay.sequences.add(number, self._last_stored[row], self.arrays.memory[row])
                self._last_stored[row] = number
        if all_of_them:
            self._last_stored[row] = NONE

    def _cut(self, rows: np.ndarray) -> None:
        for row in range(self.rows):
            if rows[row]:
                self._finish_windows(row, False, True)

    def _begin(self, steps: Steps) -> bool:
        """It does nothing, and says so, if steps of an unfinished episode are in the way."""
        for row in range(self.rows):
            if steps.first[row] and self._windows.lengths[row]:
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
                if self._assessed:
                    self._score(row, steps)
            row += 1
        if self._normalizer is not None:
            self._normalizer.refresh()
        return row

    def reserve(self, steps: int) -> None:
        """Make sure that replay can take this many more steps, and all that wait."""
        self._replay.open()
        self._replay.reserve(2 * steps + int(self._windows.lengths.sum()))

    def _prepare(self, steps: Steps) -> None:
        assert steps.rows == self.rows
        self.reserve(self.rows)
        if steps is not self._steps or self._moves != self._replay.moves:
            self._begin_rows: Callable[[], int] = compiled(self._begin, steps)
            self._store_rows: Callable[[int, int], int] = compiled(self._store, steps)
            self._cut_rows: Callable[[], int] | None = None  # few loops need it
            self._steps, self._moves = steps, self._replay.moves

    def cut(self, steps: Steps, rows: np.ndarray | bool = True) -> None:
        """End episodes as truncated at their last stored steps."""
        self._cutting[:] = rows
        if self._windows.lengths[self._cutting].any():
            self._prepare(steps)
            self._cut_rows = self._cut_rows or compiled(self._cut, self._cutting)
            self._cut_rows()
        self.running[self._cutting] = False

    def begin(self, steps: Steps) -> None:
        """Begin an episode in each row of `steps.first`. An unfinished one counts as truncated."""
        if steps is not self._steps:
            self._prepare(steps)
        while not self._begin_rows():
            self.cut(steps, steps.first)

    def store(self, steps: Steps, start: int, stop: int) -> int:
        """Take in rows until the clock has something due, and return the next row."""
        if steps is not self._steps or self._has_images:
            self._prepare(steps)
        return self._store_rows(start, stop)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "running": self.running,
            "obs": self.obs,
            "allowed": self.allowed,
            "actions": self.actions,
            "memory": self.arrays.memory,
            "next_memory": self.arrays.next_memory,
            "last_stored": self._last_stored,
        } | ({"scores": self._scores} if self._assessed else {})

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"windows": self._windows, "returns": self.returns}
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
        actions.require_valid(self.actions)
        if self._last_stored.min() < NONE or (self.allowed.size and not self.allowed.any(1).all()):
            raise ValueError("a running episode is not valid")
