"""The steps of running episodes that a part holds, in arrays of (environments, steps, ...)."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rl_training.storage.tree import Tree, read, read_into


class PendingSteps(ABC):
    """Each environment has fewer than `longest` between calls. Only those are saved."""

    def __init__(self, rows: int, longest: int) -> None:
        self.lengths, self.longest = np.zeros(rows, np.int64), longest

    @abstractmethod
    def _arrays(self) -> dict[str, np.ndarray]: ...

    def _places(self) -> tuple[Any, ...]:
        return np.nonzero(np.arange(self.longest) < self.lengths[:, None])

    def state(self) -> Tree:
        places = self._places()
        return {"lengths": self.lengths} | {name: a[places] for name, a in self._arrays().items()}

    def restore(self, state: Tree) -> None:
        read_into(self.lengths, state["lengths"])
        if not ((self.lengths >= 0) & (self.lengths < self.longest)).all():
            raise ValueError("a running episode has too many steps")
        places = self._places()
        for name, array in self._arrays().items() if self.lengths.any() else ():
            if array.size:
                array[places] = read(state[name], (len(places[0]), *array.shape[2:]), array.dtype)
