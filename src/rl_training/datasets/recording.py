"""Whole episodes, as they are played or as replay holds them."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_training.replay.replay import AgentReplay
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import Observations


class Trajectory(NamedTuple):
    obs: Any  # with the one after the last step
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool  # or else it was cut short


class Recording:
    """Keeps what an environment returns, in its own types."""

    spaces: tuple[Space, Space]

    def __init__(self) -> None:
        self._episodes: list[tuple[list[Any], list[tuple[Any, float, bool]]]] = []

    def begin(self, env: Any, obs: Any) -> None:
        self.spaces = env.observation_space, env.action_space
        self._episodes.append(([copy.deepcopy(obs)], []))

    def add(self, action: Any, obs: Any, reward: Any, terminated: Any) -> None:
        observations, steps = self._episodes[-1]
        observations.append(copy.deepcopy(obs))
        steps.append((action, np.asarray(reward, float).item(), bool(terminated)))

    def cut(self, length: int) -> None:
        """Keep only the first steps of the last episode."""
        observations, steps = self._episodes[-1]
        del observations[length + 1 :], steps[length:]

    def __iter__(self) -> Iterator[Trajectory]:
        for observations, steps in self._episodes:
            empty: Any = create_empty_array(self.spaces[0], len(observations))
            actions, rewards, flags = zip(*steps, strict=True)
            obs = concatenate(self.spaces[0], observations, empty)
            yield Trajectory(obs, np.array(actions), np.array(rewards), flags[-1])


def in_replay(
    replay: AgentReplay, single_steps: bool, observations: Observations, actions: Actions
) -> Iterator[Trajectory]:
    """Unless rows are `single_steps`, the newest steps of a running episode are not there yet."""
    at, order = replay.layout, np.arange(replay.added - len(replay), replay.added) % replay.capacity
    for episode, ended in replay.origins.episodes(order):
        obs, following = replay.encoded(episode, False), replay.encoded(episode, True)
        cuts = []
        if single_steps:  # an episode that was given up has no mark
            cuts = (np.flatnonzero((obs[1:] != following[:-1]).any(1)) + 1).tolist()
        for start, stop in zip([0, *cuts], [*cuts, len(episode)], strict=True):
            whole, rows = single_steps or ended, episode[start:stop]
            seen = np.concatenate([obs[start:stop], following[stop - 1 : stop - 1 + whole]])
            if len(rows := rows if whole else rows[:-1]):
                yield Trajectory(
                    observations.decode_batch(seen),
                    actions.decode_batch(replay.rows[rows, at.action : at.next_obs]),
                    replay.origins.rewards[rows].astype(float),
                    whole and bool(replay.rows[rows[-1], at.done]),
                )
