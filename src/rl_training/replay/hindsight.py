"""Hindsight experience replay (Andrychowicz et al., 2017), with goals from the episode's future."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from rl_training.compiler.scalar.methods import compiled
from rl_training.envs.goals import Goals
from rl_training.replay.n_step import NStepReturn
from rl_training.replay.origins import NO_SOURCE
from rl_training.replay.replay import AgentReplay
from rl_training.replay.trajectories import LONGEST, ROW, TERMINATED, Trajectories
from rl_training.spaces.normalizer import Normalizer

_CHUNK = 256  # transitions


class Hindsight:
    """Puts a finished episode's steps into replay again, each with other goals.

    A transition keeps one goal through its whole n-step window, which ends early where that goal
    would have ended the episode.
    """

    def __init__(
        self, goals: Goals, replay: AgentReplay, normalizer: Normalizer | None, rng: Generator
    ) -> None:
        settings = self._settings = replay.settings
        self._goals, self._rng = goals, rng
        self._replay, self._normalizer = replay, normalizer
        self.ends_at_goal = False  # whether an episode has been seen to terminate at its goal
        layout, longest = replay.obs_layout, min(settings.n_step, LONGEST)
        self._return = NStepReturn(settings.gamma, longest)
        self._obs, self._next_obs = layout.zeros(_CHUNK), layout.zeros(_CHUNK)
        self._actions = np.zeros((_CHUNK, replay.action_width), np.float32)
        self._allowed = np.zeros((_CHUNK, replay.choices), bool)
        self._rewards, self._totals = np.zeros((_CHUNK, longest)), np.zeros(_CHUNK)
        self._info = np.zeros((_CHUNK, replay.info.width, longest), np.float32)
        self._steps, self._terminated = np.zeros(_CHUNK, np.int64), np.zeros(_CHUNK, bool)
        self._compiled: tuple[int, Callable[[int], int]] | None = None

    def _put_rows(self, count: int) -> None:
        replay = self._replay
        for at in range(count):
            steps = self._steps[at]
            self._totals[at] = self._return.of(self._rewards[at], 0, steps)
            obs, action, next_obs = self._obs[at], self._actions[at], self._next_obs[at]
            reward, discount = self._totals[at], self._return.discounts[steps]
            allowed, terminated = self._allowed[at], self._terminated[at]
            number = replay.put(obs, action, reward, next_obs, allowed, terminated, discount)
            for column in range(len(self._info[at])):
                total = self._return.of(self._info[at, column], 0, steps)
                replay.columns.info[number % replay.capacity, column] = total
            replay.origins.put(number % replay.capacity, NO_SOURCE, 0.0, False)
            if self._normalizer is not None:
                self._normalizer.add(self._obs[at])
        if self._normalizer is not None:
            self._normalizer.refresh()

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Unless the environment says, a goal is reached where it pays as much as it can."""
        said = self._goals.terminated(achieved, desired)
        return rewards >= self._goals.rewards(desired, desired) if said is None else said

    def _widen_range(self, returns: np.ndarray) -> None:
        """No real episode may have had such returns yet."""
        if (extremes := self._replay.return_range) is not None:
            values = np.concatenate([extremes, returns])
            extremes[:] = values.min(), values.max()

    def relabel(self, episodes: Trajectories) -> None:
        """Store the trajectory that has just finished again, with other goals."""
        settings, goals, layout = self._settings, self._goals, self._replay.obs_layout
        row, terminated = episodes.finished[ROW], bool(episodes.finished[TERMINATED])
        length, episodes.lengths[row] = int(episodes.lengths[row]), 0
        obs = episodes.obs[row, : length + 1]
        features = layout.split(obs.copy())[0]
        achieved, own = features[1:, goals.achieved], features[:-1, goals.desired]
        own_rewards = goals.rewards(achieved, own)
        at_goal = terminated and bool(self._ends(achieved[-1:], own[-1:], own_rewards[-1:])[0])
        self.ends_at_goal |= at_goal

        firsts = np.arange(length).repeat(settings.hindsight_goals)
        chosen = achieved[self._rng.integers(firsts, length)]
        window = firsts[:, None] + np.arange(min(settings.n_step, length))
        steps = window.clip(max=length - 1)
        pairs = achieved[steps.ravel()], chosen.repeat(steps.shape[1], axis=0)
        rewards = goals.rewards(*pairs)
        if self.ends_at_goal:
            ends = self._ends(*pairs, rewards)
        else:
            said = goals.terminated(*pairs)
            ends = np.zeros(len(rewards), bool) if said is None else said
        # What does not depend on the goal stays: a cost of the action, say, or a crash.
        rest = episodes.rewards[row, :length] - own_rewards
        rewards = rewards.reshape(steps.shape) + rest[steps]
        ends = ends.reshape(steps.shape) | (steps == length - 1) & (terminated and not at_goal)
        inside = (window < length) & (ends.cumsum(1) - ends == 0)
        counts, terminates = inside.sum(1), (ends & inside).any(1)
        horizon = 1 / max(1 - settings.gamma, 1e-3)
        self._widen_range(horizon * rewards[inside & ~ends])

        for start in range(0, len(firsts), _CHUNK):
            part = slice(start, start + _CHUNK)
            here, there, size = firsts[part], firsts[part] + counts[part], len(firsts[part])
            for chunk, places in ((self._obs, here), (self._next_obs, there)):
                chunk[:size] = obs[places]
                layout.split(chunk)[0][:size, goals.desired] = chosen[part]
            self._actions[:size] = episodes.actions[row, here]
            self._allowed[:size] = episodes.allowed[row, there - 1]
            self._rewards[:size, : steps.shape[1]] = rewards[part]
            self._info[:size, :, : steps.shape[1]] = episodes.info[row, steps[part]].swapaxes(1, 2)
            self._steps[:size], self._terminated[:size] = counts[part], terminates[part]
            self._put(size)
            self._widen_range(self._totals[:size])

    def _put(self, count: int) -> None:
        self._replay.reserve(2 * count)
        if self._compiled is None or self._compiled[0] != self._replay.moves:
            self._compiled = self._replay.moves, compiled(self._put_rows)
        self._compiled[1](count)
