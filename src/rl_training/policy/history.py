"""`history`: traces of an episode's past, which the network reads beside the features.

For each time constant there is a trace of each feature and of each action. A feature's is its
distance from its own running mean, and an action's is its running mean, with discrete actions as
one-hot vectors. All are 0 when an episode begins.
"""

import numpy as np
import torch
from torch import Tensor

from rl_training.config.settings import Settings
from rl_training.spaces.actions import Actions
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.mixed_actions import MixedActions
from rl_training.spaces.units import OVERLOAD


def time_constants(steps: int) -> list[int]:
    """1, 2, 4 and so on, ending at `steps`."""
    return [min(2**power, steps) for power in range((steps - 1).bit_length() + 1)]


class History:
    """`layout` is what the network reads: the features, then each time constant's traces."""

    def __init__(self, steps: int, obs: ObsLayout, actions: Actions) -> None:
        if obs.images:
            problem = "cannot be used with images. Use FrameStackObservation or recurrent."
            raise Settings.error("history", problem)
        self.features, self._actions = obs.size, actions.size
        self._discrete = not actions.continuous
        # Each column of a mixed action that makes a choice is traced as that choice, -1 or 1.
        self._choices = actions.choices if isinstance(actions, MixedActions) else []
        self._rivals = np.zeros((actions.size, 2), np.int64)  # the columns of each one's choice
        for choice in self._choices:
            self._rivals[choice.columns] = choice.columns.start, choice.columns.stop
        self._rates = 1 / np.array(time_constants(steps), float)
        self.layout = ObsLayout(obs.size + len(self._rates) * (obs.size + actions.size))

    def _applied(self, action: np.ndarray, column: int) -> float:
        if self._discrete:
            return float(action[0] == column)
        first, stop = self._rivals[column, 0], self._rivals[column, 1]
        if stop == first:
            return float(action[column])
        best = first
        for rival in range(first + 1, stop):
            best = rival if action[rival] > action[best] else best
        return 1.0 if (best == column if stop > first + 1 else action[column] > 0) else -1.0

    def _applied_in_torch(self, actions: Tensor) -> Tensor:
        if self._discrete:
            return (actions == torch.arange(self._actions).float()).float()
        if not self._choices:
            return actions
        is_on, columns = actions > 0, torch.arange(self._actions)
        for rivals in (choice.columns for choice in self._choices if choice.options > 2):
            best = rivals.start + actions[:, rivals].argmax(1, keepdim=True)
            is_on = (is_on & ((columns < rivals.start) | (columns >= rivals.stop))) | (
                columns == best
            )
        return torch.where(torch.from_numpy(self._rivals[:, 1] > 0), 2 * is_on.float() - 1, actions)

    def advance(self, seen: np.ndarray, action: np.ndarray, obs: np.ndarray) -> None:
        """Move `seen` on by a step that led to `obs`, in place. It is written to be compiled."""
        for trace in range(len(self._rates)):
            rate, start = self._rates[trace], self.features
            start += trace * (self.features + self._actions)
            for index in range(self.features):
                change = float(obs[index]) - float(seen[index])
                change = change if abs(change) < OVERLOAD else 0.0  # it would never fade
                seen[start + index] = (1 - rate) * seen[start + index] + change
            start += self.features
            for index in range(self._actions):
                value = self._applied(action, index)
                seen[start + index] = (1 - rate) * seen[start + index] + rate * value
        seen[: self.features] = obs

    def advanced(self, seen: Tensor, actions: Tensor, obs: Tensor, begun: Tensor) -> Tensor:
        """The same for N rows in torch. Rows whose episodes have not `begun` have no past."""
        rates = torch.from_numpy(self._rates).float()[:, None]
        changes = obs - seen[:, : self.features]
        changes = torch.where(changes.abs() < OVERLOAD, changes, 0)
        actions = self._applied_in_torch(actions)
        news = [changes[:, None] * torch.ones_like(rates), rates * actions[:, None]]
        traces = seen[:, self.features :].reshape(-1, len(rates), self.features + self._actions)
        traces = (1 - rates) * traces + torch.cat(news, dim=2)
        return torch.cat([obs, torch.where(begun, traces.flatten(1), 0)], dim=1)
