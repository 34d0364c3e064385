"""Whole episodes, kept as they are played."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array


class Trajectory(NamedTuple):
    obs: Any  # with the one after the last step
    actions: Any
    rewards: np.ndarray
    terminated: bool  # or else it was cut short


def _batch(space: Space, items: Sequence[Any]) -> Any:
    empty: Any = create_empty_array(space, len(items))
    return concatenate(space, items, empty)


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
            actions, rewards, flags = zip(*steps, strict=True)
            obs = _batch(self.spaces[0], observations)
            yield Trajectory(obs, _batch(self.spaces[1], actions), np.array(rewards), flags[-1])
