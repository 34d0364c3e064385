"""What a managed run needs of its N training environments, however they are stepped."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.envs.measures import Measures
from rl_training.envs.statistics import Statistics
from rl_training.envs.steps import Steps
from rl_training.storage.tree import Tree

# Evaluation draws its seeds from below this range. All of them fit in a signed 32-bit integer.
TRAINING_SEEDS = (2**30, 2**31)


class Seeds:
    """The seeds of a run's resets. One is used up only once its reset has succeeded."""

    def __init__(self, run_seed: int) -> None:
        self.rng = np.random.default_rng([run_seed, 1])
        self.advance()

    def advance(self) -> None:
        """This is `rng.integers(*TRAINING_SEEDS)`, in a fraction of the time."""
        bits = self.rng.bit_generator.ctypes
        self.next = TRAINING_SEEDS[0] + (bits.next_uint32(bits.state) >> 2)

    def upcoming(self, count: int) -> list[int]:
        ahead = copy.deepcopy(self.rng)
        return [self.next, *(int(ahead.integers(*TRAINING_SEEDS)) for _ in range(count - 1))]


class EnvBatch(ABC):
    """A round is a `reset` if one is due, and then a step of every row."""

    may_wait = True  # for the user's code or another process, so the agent's lock is not held

    def __init__(self, steps: Steps, measures: Measures) -> None:
        self.steps, self.measures = steps, measures  # an ended episode's stay until the next round
        self.stepped = 0  # rows of this round whose results are in `steps`
        self.reset_due = True
        # Of the episodes that this round has ended, in their rows.
        self.last_returns, self.last_lengths = np.zeros(steps.rows), np.zeros(steps.rows, np.int64)
        # Whether training can have seen an observation, for records that have no checksums.
        self.is_known: Callable[[np.ndarray], bool] | None = None

    def has_ended(self, row: int) -> bool:
        """Whether this round's step has ended the row's episode. It is written to be compiled."""
        return self.steps.ended[row] and self.steps.taken[row]

    def ended_rows(self, start: int, stop: int) -> list[int]:
        return (np.flatnonzero((self.steps.ended & self.steps.taken)[start:stop]) + start).tolist()

    @abstractmethod
    def open(self, make: Callable[[int], list[Any]], discard: Callable[[Any], None]) -> bool:
        """Make what is missing, replay it, and say whether all came back to where it was."""

    @abstractmethod
    def close(self) -> None:
        """Let the environments go, and keep their record."""

    @abstractmethod
    def reset(self, seeds: Seeds) -> None:
        """Begin the episodes that are due, and mark them in `steps.first`."""

    @abstractmethod
    def step(self, actions: np.ndarray, stop: int) -> None:
        """Go on with this round until `stepped` is at least `stop`."""

    @abstractmethod
    def running(self) -> np.ndarray:
        """The rows that have an episode for the agent to act in."""

    @abstractmethod
    def abandon(self) -> None:
        """Give up every episode, so that the next round begins new ones."""

    @abstractmethod
    def statistics(self) -> list[Statistics | None]:
        """The running statistics of each environment's wrappers. A vector environment is one."""

    @abstractmethod
    def take_statistics(self, each: list[Statistics | None]) -> None:
        """For the next episodes of environments that are not open yet."""

    @abstractmethod
    def state(self) -> Tree: ...

    @abstractmethod
    def restore(self, state: Tree) -> None: ...
