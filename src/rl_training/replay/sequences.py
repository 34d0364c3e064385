"""Sequences for recurrent networks, over a ring of 1-step transitions (Kapturowski et al., 2019).

An episode is cut into sequences of `length` steps from its start. Drawing a step draws its
sequence, whose loss is the mean over its steps, so every step carries the same weight.
"""

from typing import NamedTuple

import numpy as np

from rl_training.storage.tree import Tree, read_into

NONE = -1
_PREVIOUS, _FOLLOWING, _POSITION = range(3)


class Spans(NamedTuple):
    """Rows of replay, (time, batch). Past the end of its episode, a column repeats its last row."""

    rows: np.ndarray  # the sequence, then the further steps that its n-step targets need
    lengths: np.ndarray  # (batch,): how many of `rows` are real
    burn_in: np.ndarray  # the steps before the sequence
    burned: np.ndarray  # (batch,): whether all of those exist


class Targets(NamedTuple):
    """One entry for each step that is learned from, a column at a time."""

    time: np.ndarray
    column: np.ndarray
    steps: np.ndarray  # in its n-step window
    rewards: np.ndarray
    discounts: np.ndarray  # 0 where the episode terminated


def _follow(neighbours: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    chain = [rows]
    for _ in range(count - 1):
        chain.append(neighbours[chain[-1]])
    return np.array(chain)


class Sequences:
    """Links each row to its neighbours in its episode, by their numbers among all rows added."""

    def __init__(
        self, capacity: int, memory_size: int, length: int, burn_in: int, n_step: int
    ) -> None:
        self._capacity, self.length, self._burn_in, self._n_step = (
            capacity,
            length,
            burn_in,
            n_step,
        )
        self._links = np.zeros((capacity, 3), np.int64)
        self.memory = np.zeros((capacity, memory_size), np.float32)  # before the row's `obs`
        # The links again, as rows of the ring. A row with no such neighbour points to itself.
        self._before, self._after = np.zeros((2, capacity), np.int64)

    def add(self, number: int, previous: int, memory: np.ndarray) -> None:
        """It is written to be compiled."""
        row, position = number % self._capacity, 0
        if number >= self._capacity:  # what followed the overwritten row has lost its past
            self._before[self._after[row]] = self._after[row]
        self._before[row] = self._after[row] = row
        if previous != NONE and previous > number - self._capacity:
            earlier = previous % self._capacity
            self._before[row], self._after[earlier] = earlier, row
            links = self._links[earlier]
            links[_FOLLOWING], position = number, links[_POSITION] + 1
        own = self._links[row]
        own[_PREVIOUS], own[_FOLLOWING], own[_POSITION] = previous, NONE, position
        self.memory[row] = memory

    def spans(self, drawn: np.ndarray, padded: bool = False) -> Spans:
        """If `padded`, they have as many rows as the longest could."""
        columns, behind = np.arange(len(drawn)), self._links[drawn, _POSITION] % self.length
        back = _follow(self._before, drawn, behind.max() + self._burn_in + 1)
        back = back[behind + np.arange(self._burn_in, -1, -1)[:, None], columns]
        burned = back[0] != back[min(1, self._burn_in)]

        # A sequence whose first rows have been overwritten still ends where it did.
        start, longest = back[-1], self.length + self._n_step - 1
        reach = longest - self._links[start, _POSITION] % self.length
        ahead = _follow(self._after, start, reach.max())
        lengths = np.minimum(reach, 1 + (ahead[1:] != ahead[:-1]).sum(0))
        times = np.arange(longest if padded else lengths.max())[:, None]
        return Spans(ahead[np.minimum(times, lengths - 1), columns], lengths, back[:-1], burned)

    def targets(
        self, spans: Spans, rewards: np.ndarray, dones: np.ndarray, gamma: float
    ) -> Targets:
        """n-step sums over the spans' own `rewards` and `dones`, both (time, batch)."""
        room = self.length - self._links[spans.rows[0], _POSITION] % self.length
        column, time = np.nonzero(
            np.arange(len(rewards)) < np.minimum(spans.lengths, room)[:, None]
        )
        steps = np.minimum(self._n_step, spans.lengths[column] - time)
        width, powers = len(room), gamma ** np.arange(self._n_step + 1)
        first = time * width + column
        sums = rewards.take(first).astype(float)
        for k in range(1, self._n_step):
            sums += (k < steps) * powers[k] * rewards.take(first + k * width, mode="clip")
        discounts = powers[steps] * (1 - dones.take(first + (steps - 1) * width))
        return Targets(time, column, steps, sums.astype(np.float32), discounts.astype(np.float32))

    def state(self, filled: int) -> Tree:
        return {"links": self._links[:filled], "memory": self.memory[:filled]}

    def restore(self, state: Tree, added: int) -> None:
        filled = min(added, self._capacity)
        read_into(self._links[:filled], state["links"])
        read_into(self.memory[:filled], state["memory"])
        for neighbours, column in ((self._before, _PREVIOUS), (self._after, _FOLLOWING)):
            numbers = self._links[:filled, column]
            held = numbers >= added - filled
            neighbours[:filled] = np.where(held, numbers % self._capacity, np.arange(filled))
