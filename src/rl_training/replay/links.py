"""Which rows of replay follow each other in an episode."""

import numpy as np

from rl_training.storage.tree import Tree, read_into

NONE = -1
_PREVIOUS, _FOLLOWING, _POSITION = range(3)


class Links:
    """Links each row to its neighbours in its episode, by their numbers among all rows added."""

    def __init__(self, capacity: int, memory_size: int = 0) -> None:
        self._capacity, self._links = capacity, np.zeros((capacity, 3), np.int64)
        self.positions = self._links[:, _POSITION]  # in the episode
        # The links again, as rows of the ring. A row with no such neighbour points to itself.
        self.before, self.after = np.zeros((2, capacity), np.int64)
        # A recurrent network's state before the row's `obs`.
        self.memory = np.zeros((capacity, memory_size), np.float32)

    def add(self, number: int, previous: int, memory: np.ndarray) -> None:
        """It is written to be compiled."""
        row, position = number % self._capacity, 0
        if number >= self._capacity:  # what followed the overwritten row has lost its past
            self.before[self.after[row]] = self.after[row]
        self.before[row] = self.after[row] = row
        if previous != NONE and previous > number - self._capacity:
            earlier = previous % self._capacity
            self.before[row], self.after[earlier] = earlier, row
            links = self._links[earlier]
            links[_FOLLOWING], position = number, links[_POSITION] + 1
        own = self._links[row]
        own[_PREVIOUS], own[_FOLLOWING], own[_POSITION] = previous, NONE, position
        self.memory[row] = memory

    def state(self, filled: int) -> Tree:
        return {"links": self._links[:filled], "memory": self.memory[:filled]}

    def restore(self, state: Tree, added: int) -> None:
        filled = min(added, self._capacity)
        read_into(self._links[:filled], state["links"])
        read_into(self.memory[:filled], state["memory"])
        for neighbours, column in ((self.before, _PREVIOUS), (self.after, _FOLLOWING)):
            numbers = self._links[:filled, column]
            held = numbers >= added - filled
            neighbours[:filled] = np.where(held, numbers % self._capacity, np.arange(filled))
