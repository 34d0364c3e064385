"""Actions as learners see them, to and from an environment's units.

A learner's action is `width` float32 numbers: one from 0 to A - 1, or several in [-1, 1].
"""

import math

from gymnasium import Space, spaces

from rl_training.spaces.mixed_actions import (
    ActionParts,
    Choices,
    CombinedActions,
    MixedActions,
    part_from,
)
from rl_training.spaces.plain_actions import MAX_COMBINATIONS, BoxActions, DiscreteActions
from rl_training.storage.tree import Tree

Actions = DiscreteActions | BoxActions | MixedActions

_FEW_COMBINATIONS = 32


def actions_for(space: Space, continuous: bool | None = None) -> Actions:
    """Several choices suit either kind of learner. `continuous` says which, if that is known."""
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space.n, space.start)
    if isinstance(space, spaces.Box):
        return BoxActions(space.low, space.high, space.dtype)
    if isinstance(space, spaces.MultiDiscrete):  # it may have masks, which need combinations
        is_small = math.prod(space.nvec.ravel().tolist()) <= MAX_COMBINATIONS
        if is_small if continuous is None else not continuous:
            return DiscreteActions(space.nvec, space.start)
    parts = ActionParts.of(space)
    if continuous is None:
        continuous = parts.combinations() > _FEW_COMBINATIONS
    has_box = parts.combinations() == math.inf
    return MixedActions(parts) if continuous or has_box else CombinedActions(parts)


def actions_from(description: Tree) -> Actions:
    if description["type"] == "Discrete":
        return DiscreteActions(description["n"], description["start"])
    if "parts" in description:
        parts = ActionParts({tuple(part["at"]): part_from(part) for part in description["parts"]})
        return MixedActions(parts) if description["type"] == "Mixed" else CombinedActions(parts)
    if isinstance(box := part_from(description), Choices):
        raise ValueError("its actions are not valid")
    return box


def boxes_in(actions: Actions) -> list[tuple[BoxActions, slice]]:
    """The parts that take amounts, each with the learner's columns for it."""
    if isinstance(actions, MixedActions):
        return [(box, columns) for _, box, columns in actions.boxes]
    return [(actions, slice(0, actions.size))] if isinstance(actions, BoxActions) else []
