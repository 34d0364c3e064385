"""From a network's outputs (N, action size) to N actions in the learner's units.

An action that a mask forbids has the value minus infinity.
"""

import math
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator

from rl_training.config.discrete import DQNSettings
from rl_training.config.settings import Settings
from rl_training.envs.actions import Mask

Choices = list[int] | np.ndarray  # a row for each action


class Explorer(Protocol):
    def greedy(self, outputs: np.ndarray) -> Choices: ...

    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> Choices: ...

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
    def __init__(self, settings: DQNSettings, actions: int) -> None:
        super().__init__(settings, actions)
        self._end, self._fall = settings.epsilon_end, settings.epsilon_start - settings.epsilon_end
        self._steps, self._linear = (
            settings.exploration_steps,
            settings.epsilon_schedule == "linear",
        )

    def epsilon(self, step: int) -> float:
        if self._linear:
            return (
                self._end + self._fall * (1 - step / self._steps)
                if step < self._steps
                else self._end
            )
        return self._end + self._fall * math.exp(-step / self._steps) if self._steps else self._end

    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> list[int]:
        epsilon, actions = self.epsilon(step), outputs.argmax(1).tolist()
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
    def __init__(self, std: float, size: int) -> None:
        self._size, self._silent = size, not std
        # As arrays, which NumPy takes sooner than numbers.
        self._std, self._low, self._high = (np.array(n, np.float32) for n in (std, -1, 1))

    def greedy(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def explore(self, outputs: np.ndarray, step: int, rng: Generator) -> np.ndarray:
        if self._silent:
            return outputs
        noisy = outputs + self._std * rng.standard_normal(outputs.shape, np.float32)
        return np.minimum(np.maximum(noisy, self._low), self._high)

    def uniform(self, allowed: Mask, rng: Generator) -> np.ndarray:
        return 2 * rng.random(self._size, np.float32) - 1

    def metrics(self, step: int) -> dict[str, float]:
        return {}


def explorer_for(settings: Settings, action_size: int) -> Explorer:
    if settings.continuous:  # a policy that draws its own actions has no `noise_std`
        return GaussianNoise(getattr(settings, "noise_std", 0.0), action_size)
    assert isinstance(settings, DQNSettings)
    kind = Multinomial if settings.exploration == "multinomial" else EpsilonGreedy
    return kind(settings, action_size)
