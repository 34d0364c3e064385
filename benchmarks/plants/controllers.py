"""Classical controllers, and the tuning of their parameters on a plant's own cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from scipy.optimize import differential_evolution

TUNING_SEEDS, SCORING_SEEDS = range(8), range(10_000, 10_030)


@dataclass
class PI:
    """It acts on `obs[1] - obs[0]` through a first-order filter, and does not wind up.

    The gain and the bias are shares of the actuator's range, and the times count steps.
    """

    most: float  # the actuator's upper limit. Its lower one is 0
    gain: float
    integral_time: float
    filter_time: float
    bias: float

    def reset(self) -> None:
        self._integral, self._error = self.bias, None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        error = float(obs[1] - obs[0])
        before = error if self._error is None else self._error
        self._error = error = before + (error - before) / self.filter_time
        wanted = self._integral + self.gain * error
        share = min(max(wanted, 0.0), 1.0)
        if share == wanted or (wanted > 1) == (error < 0):
            self._integral += self.gain * error / self.integral_time
        return np.float32([share * self.most])


@dataclass
class Thermostat:
    """On below `obs[1] + offset - band`, and off above `obs[1] + offset + band`."""

    band: float
    offset: float

    def reset(self) -> None:
        """Its only state is whether the heater is on, which is `obs[2]`."""

    def __call__(self, obs: np.ndarray) -> int:
        error = obs[1] + self.offset - obs[0]
        return int(error > (-self.band if obs[2] else self.band))


@dataclass
class PriceRule:
    """Charges (2) below one price and discharges (0) above another. `obs[1]` is the price."""

    low: float
    high: float

    def reset(self) -> None:
        """It has no state."""

    def __call__(self, obs: np.ndarray) -> int:
        return 2 if obs[1] < self.low else 0 if obs[1] > self.high else 1


def mean_cost(env: gymnasium.Env, controller: Any, seeds: Sequence[int]) -> float:
    total = 0.0
    for seed in seeds:
        obs, ended = env.reset(seed=seed)[0], False
        controller.reset()
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(controller(obs))
            total, ended = total - float(reward), terminated or truncated
    return total / len(seeds)


def tuned(
    env: gymnasium.Env,
    make: Callable[[np.ndarray], Any],
    bounds: Sequence[tuple[float, float]],
    generations: int = 30,
) -> Any:
    """The controller `make(x)` with the lowest cost, by a global search within `bounds`."""

    def cost(x: np.ndarray) -> float:
        return mean_cost(env, make(x), TUNING_SEEDS)

    search = {"maxiter": generations, "popsize": 8, "seed": 0, "polish": False, "tol": 1e-3}
    return make(differential_evolution(cost, bounds, **search).x)
