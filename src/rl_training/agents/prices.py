"""A price on each limited cost, which tunes itself: the multipliers of a Lagrangian.

The learner sees rewards less priced costs, so any learner keeps limits. A price is a unit times a
factor. The unit makes a typical cost weigh as much as the rewards vary. The factor rises while
greedy episodes break the limit, and falls while they keep it.
"""

import math

import numpy as np

from rl_training.config.constraints import Constraints
from rl_training.storage.tree import Tree, read_into

GREEDY_EVERY = 3  # one training episode in this many does not explore

_MARGIN = 0.1  # of a limit, so that most checkpoints keep it
_FACTORS = math.log(1e-2), math.log(1e3)
_LARGEST_STEP = 0.3  # of a factor's logarithm, for a usual error
_FORGETTING = 0.1  # of running means, in each greedy episode


class Prices:
    """`values` are replay's, where each update reads them. `add` is written to be compiled."""

    def __init__(self, constraints: Constraints, values: np.ndarray) -> None:
        self.constraints, self.values, count = constraints, values, len(values)
        self._bounds = np.array([limit.bound for limit in constraints.limits])
        self._rewards = np.zeros(3)  # their number, their mean, and their squared deviations
        self._costs = np.zeros((count, 2))  # the number that were not 0, and their squares
        self._factors, self._squared_errors = np.ones(count), np.zeros(count)
        self._episodes = np.zeros(2)  # the greedy ones so far, and their recent mean length

    def add(self, reward: float, costs: np.ndarray) -> None:
        """Take in one step."""
        rewards = self._rewards
        rewards[0], deviation = rewards[0] + 1, reward - rewards[1]
        rewards[1] += deviation / rewards[0]
        rewards[2] += deviation * (reward - rewards[1])
        size = (rewards[2] / rewards[0]) ** 0.5
        if size <= 1e-6 * abs(rewards[1]):  # every step has the same reward
            size = abs(rewards[1]) if rewards[1] != 0 else 1.0
        for index in range(len(costs)):
            sums, cost = self._costs[index], float(costs[index])
            if cost != 0:
                sums[0], sums[1] = sums[0] + 1, sums[1] + cost * cost
            if sums[1] > 0:
                self.values[index] = self._factors[index] * size * (sums[0] / sums[1]) ** 0.5

    def tune(self, measures: np.ndarray, length: float, weight: float) -> None:
        """Follow the measures of one greedy episode.

        Each error counts in units of the recent errors' size, so a limit of 0 needs no scale. It
        counts in proportion, so the price settles where the mean, not the median, is at the limit.
        """
        episodes, errors = self._episodes, measures - self._bounds + _MARGIN * abs(self._bounds)
        episodes[0] += 1
        share = max(_FORGETTING, 1 / episodes[0])
        episodes[1] += share * (length - episodes[1])
        self._squared_errors += share * (errors**2 - self._squared_errors)
        sizes = np.sqrt(self._squared_errors) + 2 * _MARGIN * abs(self._bounds)
        errors = np.divide(errors, sizes, out=np.zeros_like(errors), where=sizes > 0)
        rate = min(_LARGEST_STEP, GREEDY_EVERY * episodes[1] / self.constraints.price_steps)
        logs = np.log(self._factors) + weight * rate * errors * (self._costs[:, 0] > 0)
        self._factors[:] = np.exp(logs.clip(*_FACTORS))

    def metrics(self) -> dict[str, float]:
        pairs = zip(self.constraints.limits, self.values.tolist(), strict=True)
        return {f"price_{limit.name}": price for limit, price in pairs}

    def state(self) -> Tree:
        own = ("rewards", "costs", "factors", "squared_errors", "episodes")
        return {"values": self.values} | {name: getattr(self, f"_{name}") for name in own}

    def restore(self, state: Tree) -> None:
        for name, array in self.state().items():
            read_into(array, state[name])
            if not np.isfinite(array).all():
                raise ValueError("a price is not finite")
