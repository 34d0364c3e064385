"""Logged steps on their way into replay, apart from every running episode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.agents.clock import DUE
from rl_training.agents.episodes import Episodes
from rl_training.agents.holds import SAME_ACTION
from rl_training.algorithms.learner import Learner
from rl_training.backends.executor import Executor
from rl_training.compiler.scalar.methods import compiled
from rl_training.config.settings import Settings
from rl_training.envs.steps import Steps
from rl_training.errors import InputError
from rl_training.spaces.units import OVERLOAD
from rl_training.spaces.values import flags_of, rewards_of

_CHUNK = 256  # steps
_SPARE_CHANGES = 1.25  # a mask or a limiter ends some holds early
_FAR_MOVES = 0.25  # the share of logged moves that may be out of the policy's reach


def _require_held(actions: np.ndarray, ended: np.ndarray, settings: Settings) -> None:
    """Logs can only teach what holding an action does if they hold theirs as long."""
    if (repeat := settings.action_repeat) == 1:
        return
    changes = ((np.abs(np.diff(actions, axis=0)) > SAME_ACTION).any(1) & ~ended[:-1]).sum()
    if changes > 1 + _SPARE_CHANGES * len(actions) / repeat:
        raise settings.error(
            "action_repeat",
            f"is {repeat}, but the logs change their action once in {len(actions) / changes:.2g} "
            f"steps, so they do not show what holding one for {repeat} steps does. Lower it.",
        )


def _require_gentle(actions: np.ndarray, ended: np.ndarray, max_moves: tuple[float, ...]) -> None:
    if not max_moves:
        return
    moves = np.abs(np.diff(actions, axis=0))[~ended[:-1]]
    far = (moves > 1.01 * np.array(max_moves) + SAME_ACTION).any(1)
    if far.sum() > 1 + _FAR_MOVES * len(far):
        raise InputError(
            f"The logs move further than max_action_change on {far.mean():.0%} of their steps, so "
            "they do not show how a policy within that bound would do. Raise it, or use other logs."
        )


class LoggedSteps:
    """They go through an episode of their own, so they become what live steps would."""

    def __init__(self, episode: Episodes, new_steps: Callable[[int], Steps]) -> None:
        self.episode, (self._replay, scales, self._clock, *_) = episode, episode.experience
        self._normalizer, self._steps = scales.normalizer, new_steps(_CHUNK)
        self._observations, self._actions = self._steps.observations, self._steps.actions
        self._before = self._observations.layout.zeros(_CHUNK)
        self._taken = np.zeros((_CHUNK, self._actions.width), np.float32)
        self._unlearned = self._updates = 0  # transitions added since that number of updates
        self._compiled: tuple[int, Callable[[int, int], int]] | None = None

    def _store(self, at: int, stop: int) -> int:
        """Take in steps until the clock has something due, and return the next one."""
        episode = self.episode
        while at < stop and not self._clock.counts[DUE]:
            if not episode.running[0]:
                episode.begin_row(0, self._before[at])
            episode.actions[0] = self._taken[at]
            if episode.holds is not None:
                episode.holds.follow(0)
            episode.store_row(0, self._steps, at)
            at += 1
        if self._normalizer is not None:
            self._normalizer.refresh()
        return at

    def add(self, executor: Executor, columns: tuple, action_mask: Any, info: Any) -> None:
        """`columns` are the arguments of `add_transitions`."""
        obs, actions, rewards, next_obs, terminated, truncated = columns
        steps, before = self._steps, self._observations.encode_batch(obs, "obs")
        rows = len(before)
        after = self._observations.encode_batch(next_obs, "next_obs", rows)
        gaps = np.append((after[:-1] != before[1:]).any(axis=1), True)
        terminated = flags_of(terminated, rows, "terminated")
        ended = terminated | gaps | flags_of(truncated, rows, "truncated")
        allowed = steps.allowed_in(next_obs, action_mask, ended)
        rewards = rewards_of(rewards, rows)
        if (sizes := np.abs(rewards.astype(float))).max() >= OVERLOAD:
            raise InputError(
                f"A logged reward is {rewards[sizes.argmax()]:g}, like an instrument's code for an "
                "overload. Beside it, no other reward could be learned. Remove that step."
            )
        kept = np.zeros((rows, steps.info_fields.width), np.float32)
        steps.info_fields.read_batch(info, np.ones(rows, bool), kept)
        taken = self._actions.encode_batch(actions, rows, "actions")
        _require_held(taken, ended, executor.learner.settings)
        _require_gentle(taken, ended, self.episode.experience.max_moves)
        pairs = [
            (steps.info, kept),
            (self._before, before),
            (self._taken, taken),
            (steps.rewards, rewards),
            (steps.obs, after),
            (steps.terminated, terminated),
            (steps.ended, ended),
            (steps.allowed, np.broadcast_to(True, (rows, 1)) if allowed is None else allowed),
        ]
        self._require_room(rows, executor.learner)
        self.episode.reserve(0)
        if self.episode.returns is not None:  # it is not saved, so no call may depend on the last
            self.episode.returns.clear()
        self._replay.masked |= allowed is not None
        for start in range(0, rows, _CHUNK):
            count = min(_CHUNK, rows - start)
            for chunk, column in pairs:
                chunk[:count] = column[start : start + count]
            self._add_chunk(executor, count)

    def _require_room(self, rows: int, learner: Learner) -> None:
        """No logged step may be pushed out of replay before an update could learn from it."""
        settings, capacity = learner.settings, self._replay.capacity
        earlier = self._unlearned if learner.updates == self._updates else 0
        rows = -(-rows // settings.action_repeat)
        total = earlier + rows * (1 + settings.hindsight * settings.hindsight_goals)
        if total > capacity:
            raise InputError(
                f"Replay holds {capacity:,} transitions, and these logs need {total:,}, so some "
                f"would be dropped before any update. Make the agent with buffer_capacity={total} "
                "or more, or call update between parts of the logs."
            )
        self._unlearned, self._updates = total, learner.updates

    def _store_up_to(self, learner: Learner, at: int, stop: int) -> int:
        self.episode.reserve(stop - at)
        if self._compiled is None or self._compiled[0] != self._replay.moves:
            self._compiled = self._replay.moves, compiled(self._store)
        at = self._compiled[1](at, stop)
        due, self._clock.counts[DUE] = self._clock.counts[DUE], 0
        self.episode.tend(due, learner)
        return at

    def _add_chunk(self, executor: Executor, count: int) -> None:
        episode, at = self.episode, 0
        while at < count:
            if executor.learner.memory_size:  # each step's memory comes from the one before
                if not episode.running[0]:
                    episode.begin_row(0, self._before[at])
                executor.act(episode.arrays, None)
            stop = at + 1 if executor.learner.memory_size else count
            at = self._store_up_to(executor.learner, at, stop)
