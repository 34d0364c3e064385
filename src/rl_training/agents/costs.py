"""The limited costs of running episodes, and the greedy episodes that their prices follow.

A limit is on the greedy policy. Exploration noise has costs of its own, such as travel, which no
price could remove. So some training episodes do not explore, and only those tune the prices.
"""

import numpy as np

from rl_training.agents.clock import DUE, PRICING, STEPS, Clock
from rl_training.agents.prices import GREEDY_EVERY, Prices
from rl_training.compiler.scalar.methods import counters
from rl_training.config.constraints import ACTION_TRAVEL
from rl_training.envs.travel import Travel
from rl_training.spaces.actions import Actions

_PIECE = 2_000  # a longer episode tunes the prices in pieces of this many steps


class Costs:
    """The last columns of a step's info are its costs. The methods with a row are compiled.

    No episode is greedy before step `first_greedy`.
    """

    def __init__(
        self,
        prices: Prices,
        actions: Actions,
        rows: int,
        info: int,
        clock: Clock,
        first_greedy: int,
    ) -> None:
        limits = prices.constraints.limits
        self._prices, self._counts, self._first_greedy = prices, clock.counts, first_greedy
        self.info = np.zeros(info, np.float32)  # the last step's, as replay keeps it
        self._costs = self.info[info - len(limits) :]
        self._offsets = np.array([limit.bound * (limit.how == "mean") for limit in limits])
        self._is_last = np.array([limit.how == "last" for limit in limits])
        self._hows, names = [limit.how for limit in limits], [limit.name for limit in limits]
        self._travel = Travel(actions, rows) if ACTION_TRAVEL in names else None
        self._travel_at = names.index(ACTION_TRAVEL) if self._travel else 0
        self.is_greedy = np.zeros(rows, bool)
        self._totals, self._latest = np.zeros((2, rows, len(limits)))  # of the row's piece
        self._lengths, self._ages = np.zeros((2, rows), np.int64)  # of its piece, and its episode
        self._turn, self._episode_length, self._due_row = counters(1), counters(1), counters(1)
        self._episode_length[0] = prices.constraints.episode_length

    def _begin_piece(self, row: int) -> None:
        self._totals[row], self._lengths[row], self.is_greedy[row] = 0, 0, False
        if self._counts[STEPS] >= self._first_greedy:
            self._turn[0] = (self._turn[0] + 1) % GREEDY_EVERY
            self.is_greedy[row] = self._turn[0] == 0

    def begin(self, row: int) -> None:
        self._latest[row], self._ages[row] = 0, 0
        self._begin_piece(row)
        if self._travel is not None:
            self._travel.begun[row] = False

    def add(self, row: int, action: np.ndarray, reward: float, info: np.ndarray) -> None:
        """Fill `info` for a step.

        A cost is a step's share of the measure: for a last value its change, and for a mean its
        excess, so that ending an episode early gains nothing.
        """
        self.info[:] = info
        costs, latest = self._costs, self._latest[row]
        if self._travel is not None:
            costs[self._travel_at] = self._travel.move(row, action)
        for index in range(len(costs)):
            value = float(costs[index])
            costs[index] = value - (latest[index] if self._is_last[index] else self._offsets[index])
            self._totals[row, index], latest[index] = self._totals[row, index] + value, value
        self._lengths[row] += 1
        self._ages[row] += 1
        self._prices.add(reward, costs)

    def price_of(self, info: np.ndarray) -> float:
        total, prices = 0.0, self._prices.values
        for index in range(len(prices)):
            total += prices[index] * info[len(info) - len(prices) + index]
        return total

    def close_step(self, row: int, ended: bool) -> None:
        if ended:
            self._episode_length[0] = self._ages[row]
        if self.is_greedy[row] and (ended or self._lengths[row] >= _PIECE):
            self._due_row[0] = 2 * row + ended
            self._counts[DUE] |= PRICING
        elif not ended and self._lengths[row] >= _PIECE:
            self._begin_piece(row)

    def tune(self) -> None:
        """Tune the prices by the greedy piece that has just ended, scaled to a whole episode."""
        row, ended = divmod(self._due_row[0], 2)
        length, age = int(self._lengths[row]), int(self._ages[row])
        means, episode = self._totals[row] / length, max(age, self._episode_length[0])
        by_how = {"sum": means * episode, "mean": means, "last": self._latest[row]}
        measures = np.array([by_how[how][index] for index, how in enumerate(self._hows)])
        weight = 1.0 if length == age else length / _PIECE
        # Many environments end their episodes together, before the policy can answer a price.
        self._prices.tune(measures, length, weight * min(1, 3 * GREEDY_EVERY / len(self._ages)))
        if not ended:
            self._begin_piece(row)

    def arrays(self) -> dict[str, np.ndarray]:
        own = ("totals", "latest", "lengths", "ages", "turn", "episode_length")
        arrays = {name: np.asarray(getattr(self, f"_{name}")) for name in own}
        arrays["is_greedy"] = self.is_greedy
        if self._travel is not None:
            arrays |= {"last_action": self._travel.last, "has_acted": self._travel.begun}
        return {f"cost_{name}": array for name, array in arrays.items()}
