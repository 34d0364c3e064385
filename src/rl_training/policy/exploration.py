"""From a network's outputs (N, action size) to N actions in the learner's units."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from rl_training.compiler.intrinsics import in_python
from rl_training.compiler.scalar.methods import compiled
from rl_training.config.groups import DiscreteExploration
from rl_training.config.settings import Settings
from rl_training.policy.repeats import Repeats

_GREEDY, _EPSILON, _UNIFORM = range(3)


class Explorer(ABC):
    """Reads `outputs` and `allowed`, and writes `actions`, all in place.

    `greedy`, `explore` and `uniform` are written to be compiled.
    """

    repeats: Repeats | None = None
    _noise_name = "normal"  # under which checkpoints have the noise that is held

    def __init__(self, outputs: np.ndarray, continuous: bool, rng: np.random.Generator) -> None:
        rows, size = outputs.shape
        self.outputs, self._rng = outputs, rng
        self.allowed = np.ones((rows, 0 if continuous else size), bool)
        self.actions = np.zeros((rows, size if continuous else 1), np.float32)

    @abstractmethod
    def greedy(self) -> None: ...

    @abstractmethod
    def explore(self, step: int) -> None: ...

    @abstractmethod
    def uniform(self) -> None:
        """It does not read `outputs`."""

    def metrics(self, step: int) -> dict[str, float]:
        return {}

    def repeat_with(self, repeats: Repeats) -> None:
        self.repeats = repeats
        self._hold_points, self._hold_noise = map(repeats.holding, ("points", self._noise_name))


class _Discrete(Explorer):
    def __init__(self, outputs: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(outputs, False, rng)
        self._points = np.zeros((len(outputs), 2), np.float32)  # whether to explore, and how

    def _point(self, row: int, which: int) -> float:
        return self._rng.random() if self.repeats is None else self._points[row, which]

    def _draw_points(self) -> None:
        self._rng.random(dtype=np.float32, out=self._points)
        self._hold_points(self._points)

    def _choose_rows(self, mode: int, epsilon: float) -> None:
        for row in range(len(self.actions)):
            values, allowed, best, choices = self.outputs[row], self.allowed[row], -1, 0
            for action in range(len(values)):
                if allowed[action]:
                    choices += 1
                    if best < 0 or values[action] > values[best]:
                        best = action
            if mode == _UNIFORM or (mode == _EPSILON and self._point(row, 0) < epsilon):
                best, left = -1, int(self._point(row, 1) * choices)
                while left >= 0:
                    best += 1
                    left -= allowed[best]
            self.actions[row, 0] = best

    @functools.cached_property
    def _choose(self) -> Callable[[int, float], int]:
        return compiled(self._choose_rows)

    def greedy(self) -> None:
        self._choose(_GREEDY, 0.0)

    def uniform(self) -> None:
        if self.repeats:
            self._draw_points()
        self._choose(_UNIFORM, 0.0)


class EpsilonGreedy(_Discrete):
    def __init__(
        self, settings: DiscreteExploration, outputs: np.ndarray, rng: np.random.Generator
    ) -> None:
        super().__init__(outputs, rng)
        self._end, self._fall = settings.epsilon_end, settings.epsilon_start - settings.epsilon_end
        self._steps = settings.exploration_steps
        self._linear = settings.epsilon_schedule == "linear"

    def epsilon(self, step: int) -> float:
        if not self._steps or (self._linear and step >= self._steps):
            return self._end
        left = 1 - step / self._steps if self._linear else math.exp(-step / self._steps)
        return self._end + self._fall * left

    def explore(self, step: int) -> None:
        if self.repeats:
            self._draw_points()
        self._choose(_EPSILON, self.epsilon(step))

    def metrics(self, step: int) -> dict[str, float]:
        return {"epsilon": self.epsilon(step)}


class Multinomial(_Discrete):
    _noise_name = "gumbel"

    def __init__(self, settings: Settings, outputs: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(outputs, rng)
        self._temperature = settings.temperature if isinstance(settings, DiscreteExploration) else 1
        self._noise = np.zeros_like(outputs)

    @in_python
    def explore(self, step: int) -> None:
        """The largest value after adding Gumbel noise is a draw from the values' softmax."""
        noise = self._rng.gumbel(size=self.outputs.shape)
        if self.repeats:
            self._noise[:] = noise
            noise = self._hold_noise(self._noise)
        self.outputs += self._temperature * noise
        self.greedy()


class GaussianNoise(Explorer):
    def __init__(self, settings: Settings, outputs: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(outputs, True, rng)
        self._std = float(getattr(settings, "noise_std", 0.0))  # none if the policy draws its own

    def greedy(self) -> None:
        np.positive(self.outputs, self.actions)  # a copy, with no Python in it

    def _add_outputs(self) -> None:
        for row in range(len(self.actions)):
            noise, outputs = self.actions[row], self.outputs[row]
            for index in range(len(noise)):
                noise[index] = min(max(outputs[index] + self._std * noise[index], -1), 1)

    @functools.cached_property
    def _add(self) -> Callable[[], int]:
        return compiled(self._add_outputs)

    def explore(self, step: int) -> None:
        if not self._std:
            self.greedy()
            return
        self._rng.standard_normal(dtype=np.float32, out=self.actions)
        if self.repeats:
            self._hold_noise(self.actions)
        self._add()

    def uniform(self) -> None:
        self._rng.random(dtype=np.float32, out=self.actions)
        if self.repeats:
            self._hold_points(self.actions)
        np.subtract(np.multiply(self.actions, 2), 1, self.actions)


_EXPLORERS: dict[str, Callable[..., Explorer]] = {
    "epsilon_greedy": EpsilonGreedy,
    "multinomial": Multinomial,
    "gaussian": GaussianNoise,
}


def explorer_for(settings: Settings, outputs: np.ndarray, rng: np.random.Generator) -> Explorer:
    return _EXPLORERS[settings.explorer()](settings, outputs, rng)
