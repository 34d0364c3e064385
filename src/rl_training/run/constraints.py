"""From a config's `limits` and `max_action_change` to an agent's constraints."""

from collections.abc import Mapping

import numpy as np

from rl_training.config.constraints import ACTION_TRAVEL, Constraints, Limit
from rl_training.config.train import TrainConfig
from rl_training.errors import suggest
from rl_training.run.environments import Environments
from rl_training.run.progress import SCORED_STEPS
from rl_training.spaces.actions import Actions, actions_from, boxes_in
from rl_training.spaces.mixed_actions import ActionParts
from rl_training.spaces.names import Names, command_names
from rl_training.spaces.plain_actions import BoxActions

_KEY = "max_action_change"
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # of an action's size, on its way to a command
_PRICE_STEPS = 1_000, 10_000


def _changes(config: TrainConfig, names: list[str]) -> np.ndarray:
    """One for each of the continuous actions, which have these names. NaN is no bound."""
    given = config.max_action_change
    if isinstance(given, Mapping):
        parts = [name.rpartition("[")[0] or name for name in names]
        for key in given.keys() - {*names, *parts}:
            problem = f"has {key!r}, which is no continuous action. {suggest(key, names)}"
            raise config.error(_KEY, problem)
        given = [given.get(name, given.get(x)) for name, x in zip(names, parts, strict=True)]
    if isinstance(given, list) and len(given) != len(names):
        raise config.error(
            _KEY,
            f"has {len(given)} entries, but the continuous actions are {', '.join(names)}. Give "
            "one number, or one for each.",
        )
    return np.broadcast_to(np.array(given, float), len(names))


def _moves(config: TrainConfig, box: BoxActions, changes: np.ndarray) -> np.ndarray:
    """In the learner's units, and so much less that rounding cannot break the bound."""
    half = box.half_range.astype(float).ravel()
    rounding = max(_ROUNDING, 4 * float(np.finfo(box.half_range.dtype).eps))
    slack = rounding * (np.abs(box.center.astype(float)).ravel() + 2 * half)
    usable = (np.floor(changes) if box.whole_steps().any() else changes) - slack
    if (small := usable < 4 * slack).any():
        problem = f"has {changes[small][0]:g}, which is too small a move for {box.space()}."
        raise config.error(_KEY, problem)
    return np.fmin(np.where(changes >= 2 * half, np.nan, usable / half), 2)


def _max_moves(config: TrainConfig, commands: Actions, names: Names) -> tuple[float, ...]:
    if config.max_action_change is None:
        return ()
    parts = ActionParts.of(commands.space())
    every = command_names(names, parts)
    amounts = [x for p in parts if isinstance(p.kind, BoxActions) for x in every[p.entries]]
    changes, moves = _changes(config, amounts), np.full(commands.width, 2.0)
    for box, columns in boxes_in(commands):
        moves[columns], changes = _moves(config, box, changes[: box.size]), changes[box.size :]
    return tuple(moves.tolist())


def constraints_of(config: TrainConfig, environments: Environments, names: Names) -> Constraints:
    rescaled = environments.wrapping and environments.wrapping.commands
    commands = actions_from(rescaled) if rescaled else environments.spaces[1]
    needing = [_KEY] * (config.max_action_change is not None)
    needing += [key for key in ("limits", "info_keys") if ACTION_TRAVEL in getattr(config, key)]
    if needing and not boxes_in(commands):
        what = "" if needing[0] == _KEY else f"has {ACTION_TRAVEL}, which "
        problem = f"{what}needs continuous actions, and these are {commands.space()}."
        raise config.error(needing[0], problem)
    moves = _max_moves(config, commands, names)
    if not config.limits:
        return Constraints(max_moves=moves)
    limits = tuple(Limit(name, x, config.measures[name]) for name, x in config.limits.items())
    length = environments.time_limit or config.eval_max_steps or SCORED_STEPS
    return Constraints(limits, moves, length, int(np.clip(config.length // 30, *_PRICE_STEPS)))
