"""From a network's outputs (N, action size) to N actions in the learner's units.

An action that a mask forbids has the value minus infinity.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator

from rl_training.config.settings import DQNSettings, Settings, TD3Settings
from rl_training.envs.actions import Mask


class Explorer(Protocol):
    def greedy(self, outputs: np.ndarray) -> Sequence[Any]: ...

    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> Sequence[Any]: ...

    def uniform(self, allowed: Mask, rng: Generator) -> Any: ...

    def metrics(self, step: int) -> dict[str, float]: ...


class _Discrete:
    def __init__(self, settings: DQNSettings, actions: int) -> None:
        self._settings, self._actions = settings, actions

    def greedy(self, outputs: np.ndarray) -> list[int]:
        return outputs.argmax(1).tolist()

    def uniform(self, allowed: Mask, rng: Generator) -> int:
        if allowed is None:
            return int(rng.random() * self._actions)
        choices = allowed.nonzero()[0]
        return choices.item(int(rng.random() * len(choices)))

    def metrics(self, step: int) -> dict[str, float]:
        return {}


class EpsilonGreedy(_Discrete):
    def epsilon(self, step: int) -> float:
        settings = self._settings
        progress = step / settings.exploration_steps if settings.exploration_steps else math.inf
        linear = settings.epsilon_schedule == "linear"
        remaining = max(0.0, 1 - progress) if linear else math.exp(-progress)
        return settings.epsilon_end + (settings.epsilon_start - settings.epsilon_end) * remaining

    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> list[int]:
        epsilon, actions = self.epsilon(step), self.greedy(outputs)
        for row in range(len(actions)):
            if rng.random() < epsilon:
                actions[row] = self.uniform(outputs[row] != -np.inf, rng)
        return actions

    def metrics(self, step: int) -> dict[str, float]:
        return {"epsilon": self.epsilon(step)}


class Multinomial(_Discrete):
    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> list[int]:
        """The largest value after adding Gumbel noise is a draw from the values' softmax."""
        return self.greedy(outputs + self._settings.temperature * rng.gumbel(size=outputs.shape))


class GaussianNoise:
    def __init__(self, settings: TD3Settings, size: int) -> None:
        self._std, self._size = np.float32(settings.noise_std), size
        self._low, self._high = np.full((2, 1, size), [[[-1]], [[1]]], np.float32)

    def greedy(self, outputs: np.ndarray) -> list[np.ndarray]:
        return [outputs[row] for row in range(len(outputs))]

    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> list[np.ndarray]:
        noisy = outputs + self._std * rng.standard_normal(outputs.shape, np.float32)
        return self.greedy(np.minimum(np.maximum(noisy, self._low), self._high))

    def uniform(self, allowed: Mask, rng: Generator) -> np.ndarray:
        return 2 * rng.random(self._size, np.float32) - 1

    def metrics(self, step: int) -> dict[str, float]:
        return {}


def explorer_for(settings: Settings, action_size: int) -> Explorer:
    if isinstance(settings, TD3Settings):
        return GaussianNoise(settings, action_size)
    assert isinstance(settings, DQNSettings)
    kind = Multinomial if settings.exploration == "multinomial" else EpsilonGreedy
    return kind(settings, action_size)
