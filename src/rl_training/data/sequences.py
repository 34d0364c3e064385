"""Sequences for recurrent networks, over a ring of 1-step transitions (Kapturowski et al., 2019).

An episode is cut into sequences of `length` steps from its start. Drawing a step draws its
sequence, whose loss is the mean over its steps, so every step carries the same weight.
"""

from typing import NamedTuple

import numpy as np

from rl_training.storage.tree import Tree, read_into

NONE = -1
_PREVIOUS, _FOLLOWING, _POSITION = range(3)


class Windows(NamedTuple):
    """Rows of replay, (time, batch). Past the end of its episode, a column repeats its last row."""

    rows: np.ndarray  # the sequence, then the further steps that its n-step targets need
    lengths: np.ndarray  # (batch,): how many of `rows` are real
    burn_in: np.ndarray  # the steps before the sequence
    burned: np.ndarray  # (batch,): whether all of those exist


class Targets(NamedTuple):
    """One entry for each step that is learned from."""

    time: np.ndarray
    column: np.ndarray
    steps: np.ndarray  # in its n-step window
    rewards: np.ndarray
    discounts: np.ndarray  # 0 where the episode terminated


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

    def add(self, number: int, previous: int, memory: np.ndarray) -> None:
        position = 0
        if previous != NONE and previous > number - self._capacity:
            links = self._links[previous % self._capacity]
            links[_FOLLOWING], position = number, links[_POSITION] + 1
        self._links[number % self._capacity] = (previous, NONE, position)
        self.memory[number % self._capacity] = memory

    def windows(self, drawn: np.ndarray, added: int, padded: bool = False) -> Windows:
        """If `padded`, they have as many rows as the longest could."""
        oldest = max(0, added - self._capacity)

        def move(rows: np.ndarray, direction: int) -> tuple[np.ndarray, np.ndarray]:
            numbers = self._links[rows, direction]
            exists = numbers >= oldest
            return np.where(exists, numbers % self._capacity, rows), exists

        start, behind = drawn, self._links[drawn, _POSITION] % self.length
        for step in range(behind.max()):
            start = np.where(step < behind, move(start, _PREVIOUS)[0], start)

        burn_in = np.empty((self._burn_in, len(drawn)), np.int64)
        rows, burned = start, np.zeros(len(drawn), bool)
        for step in reversed(range(self._burn_in)):
            rows, burned = move(rows, _PREVIOUS)
            burn_in[step] = rows

        # A sequence whose first rows have been overwritten still ends where it did.
        reach = self.length - self._links[start, _POSITION] % self.length + self._n_step - 1
        ahead, lengths = [start], np.ones(len(drawn), np.int64)
        for _ in range(reach.max() - 1):
            rows, exists = move(ahead[-1], _FOLLOWING)
            exists &= lengths < reach
            if not exists.any():
                break
            ahead.append(np.where(exists, rows, ahead[-1]))
            lengths += exists
        ahead += ahead[-1:] * padded * (self.length + self._n_step - 1 - len(ahead))
        return Windows(np.array(ahead), lengths, burn_in, burned)

    def targets(
        self, windows: Windows, rewards: np.ndarray, dones: np.ndarray, gamma: float
    ) -> Targets:
        """n-step sums over the windows' own `rewards` and `dones`, both (time, batch)."""
        room = self.length - self._links[windows.rows[0], _POSITION] % self.length
        learned = np.arange(len(rewards))[:, None] < np.minimum(windows.lengths, room)
        time, column = np.nonzero(learned)
        steps = np.minimum(self._n_step, windows.lengths[column] - time)
        sums = np.zeros(len(time))
        for k in range(steps.max()):
            sums += (k < steps) * gamma**k * rewards[np.minimum(time + k, len(rewards) - 1), column]
        discounts = gamma**steps * (1 - dones[time + steps - 1, column])
        return Targets(time, column, steps, sums.astype(np.float32), discounts.astype(np.float32))

    def state(self, filled: int) -> Tree:
        return {"links": self._links[:filled], "memory": self.memory[:filled]}

    def restore(self, state: Tree, filled: int) -> None:
        read_into(self._links[:filled], state["links"])
        read_into(self.memory[:filled], state["memory"])
