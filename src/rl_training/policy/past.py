"""What `history`, `action_repeat` and `max_action_change` carry from step to step, in torch."""

import torch
from torch import Tensor

from rl_training.config.constraints import UNCONSTRAINED, Constraints
from rl_training.config.settings import Settings
from rl_training.policy.history import History
from rl_training.policy.moves import within_reach
from rl_training.spaces.actions import Actions
from rl_training.spaces.layout import ObsLayout


class Past:
    """Its state (N, size) is all zeros when an episode starts, and has no columns if it is unused.

    It holds the number of steps that the last action has lasted, that action, and what the network
    last read. `layout` is the form of that.
    """

    def __init__(
        self,
        settings: Settings,
        obs: ObsLayout,
        actions: Actions,
        constraints: Constraints = UNCONSTRAINED,
    ) -> None:
        # The shortest trace of an action is the last action.
        steps = settings.history or int(constraints.needs_last_action and not obs.images)
        self.history = History(steps, obs, actions) if steps else None
        self._max_moves = constraints.max_moves
        self.layout = self.history.layout if self.history else obs
        self.repeat, self._end = settings.action_repeat, 1 + actions.width
        self.size = self._end if self.repeat > 1 or self._max_moves else 0
        if self.history:
            self.size = self._end + self.layout.size

    def held(self, state: Tensor) -> Tensor:
        return state[:, 1 : self._end]

    def seen(self, obs: Tensor, state: Tensor) -> Tensor:
        """What the network reads now."""
        if self.history is None:
            return obs
        return self.history.advanced(state[:, self._end :], self.held(state), obs, state[:, :1] > 0)

    def deciding(self, state: Tensor, forbidden: Tensor | None) -> Tensor:
        """The rows (N, 1) whose action has lasted long enough, or is no longer allowed."""
        due = (state[:, :1] == 0) | (state[:, :1] >= self.repeat)
        return due if forbidden is None else due | forbidden.gather(1, self.held(state).long())

    def following(self, state: Tensor, seen: Tensor, chosen: Tensor, deciding: Tensor) -> Tensor:
        """The next state. The learner's `chosen` counts only in the rows that are `deciding`."""
        if self._max_moves:
            reached = within_reach(chosen, self.held(state), self._max_moves)
            chosen = reached.where(state[:, :1] > 0, chosen)
        parts = [
            torch.where(deciding, 0, state[:, :1]) + 1,
            chosen.where(deciding, self.held(state)),
        ]
        return torch.cat([*parts, seen] if self.history else parts, dim=1)
