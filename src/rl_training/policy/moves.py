"""`max_action_change`: the learner chooses within the window that the last action can reach.

Its -1 is the lowest action in that window, and its 1 the highest. So whatever it gives, with any
noise, keeps the bound. An episode's first action has the whole range.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rl_training.compiler.scalar.methods import compiled


def within_reach(choices: Tensor, last: Tensor, max_moves: tuple[float, ...]) -> Tensor:
    """The actions (N, width) that the learner's `choices` stand for."""
    most = torch.tensor(max_moves)
    low, high = (last - most).clamp(min=-1), (last + most).clamp(max=1)
    return (low + (choices + 1) / 2 * (high - low)).maximum(low).minimum(high)


class Windows:
    """The same in training, for the rows of `actions`. Its methods are written to be compiled."""

    def __init__(self, max_moves: tuple[float, ...], actions: np.ndarray) -> None:
        self._most, self._actions = np.array(max_moves), actions
        self.low, self.high = np.full(actions.shape, -1.0), np.ones(actions.shape)
        self.choice = np.zeros(actions.shape[1], np.float32)

    def begin(self, row: int) -> None:
        self.low[row], self.high[row] = -1, 1

    def _place_rows(self) -> None:
        for row in range(len(self._actions)):
            action, low, high = self._actions[row], self.low[row], self.high[row]
            for at in range(len(action)):
                share = min(max((action[at] + 1) / 2, 0), 1)
                action[at] = low[at] + share * (high[at] - low[at])

    @functools.cached_property
    def place(self) -> Callable[[], int]:
        """Turn the learner's choices in `actions` into actions."""
        return compiled(self._place_rows)

    def advance(self, row: int, action: np.ndarray) -> None:
        """Move on to the window around `action`, and put what stands for that into `choice`.

        An action that was not the policy's can be out of reach, and `choice` is then beyond 1.
        """
        low, high = self.low[row], self.high[row]
        for at in range(len(action)):
            self.choice[at] = 2 * (action[at] - low[at]) / (high[at] - low[at]) - 1
            low[at] = max(action[at] - self._most[at], -1)
            high[at] = min(action[at] + self._most[at], 1)
