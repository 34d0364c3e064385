"""The spaces of a dataset that does not list them: which numbers are amounts, and which choices."""

import math

import numpy as np
from gymnasium import Space, spaces

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.dataset import Dataset, refusal
from rl_training.spaces.actions import MAX_COMBINATIONS

_MOST_CHOICES = 64  # that are taken for choices without being told
_FEW = 8  # so few values may be the positions of a switch, whatever they are


def observation_space(values: np.ndarray, following: np.ndarray) -> Space:
    """Integers are states only if they are small and counted from the start."""
    if values.ndim == 1 and values.dtype.kind in "iu":
        low, high = min(values.min(), following.min()), max(values.max(), following.max())
        if low in (0, 1) and high < _MOST_CHOICES:
            return spaces.Discrete(int(high) + 1)
    if values.dtype == np.uint8 and values.ndim > 1:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,))


def _is_counted(seen: np.ndarray) -> bool:
    return bool(seen[0] % 1 == 0 and abs(seen[0]) < 2**24 and (np.diff(seen) == 1).all())


def _choices(dataset: Dataset, actions: np.ndarray, must: bool) -> Space | None:
    """None for amounts. With `must`, the algorithm takes nothing but choices."""
    seen = [np.unique(column).astype(float) for column in actions.T]
    counted = [_is_counted(x) and (must or len(x) <= _MOST_CHOICES) for x in seen]
    if all(counted) and (len(seen) == 1 or math.prod(map(len, seen)) <= MAX_COMBINATIONS):
        counts, starts = [len(x) for x in seen], [int(x[0]) for x in seen]
        if len(seen) == 1:
            return spaces.Discrete(counts[0], start=starts[0])
        if must or min(counts) > 1:
            return spaces.MultiDiscrete(counts, start=starts)
    for index, values in enumerate(seen):
        whole = not (values % 1).any()
        few = 1 < len(values) <= min(2 * _FEW if whole else _FEW, len(actions) / 4)
        if few or (must and whole and len(seen) == 1 and np.ptp(values) < _MOST_CHOICES):
            name = dataset.columns.get(("actions", ()), [f"actions[:, {index}]"] * len(seen))[index]
            raise refusal(
                dataset.name,
                f"{name!r} takes only the values {', '.join(f'{x:g}' for x in values)}, so it is "
                "not known what else it could take. If any amount between two bounds can be "
                "applied, set dataset.action_low and dataset.action_high. If they are choices, "
                "number them 0, 1, 2 and on in one column, or set dataset.num_actions to allow "
                "those that were never logged.",
            )
    return None


def action_space(dataset: Dataset, settings: DatasetSettings, continuous: bool | None) -> Space:
    if settings.num_actions:
        return spaces.Discrete(settings.num_actions)
    actions = dataset.actions if dataset.steps is None else dataset.actions[dataset.steps]
    actions, bounds = actions.reshape(len(actions), -1), (settings.action_low, settings.action_high)
    space = None if any(bounds) or continuous else _choices(dataset, actions, continuous is False)
    if space is not None:
        return space
    for key, bound in zip(("action_low", "action_high"), bounds, strict=True):
        if bound and len(bound) not in (1, actions.shape[1]):
            raise settings.error(key, f"needs 1 or {actions.shape[1]} numbers, not {len(bound)}.")
    low, high = (
        np.broadcast_to(np.array(bound or seen, np.float32), seen.shape)
        for bound, seen in zip(bounds, (actions.min(0), actions.max(0)), strict=True)
    )
    if not (low < high).all():
        problem = f"the actions would range from {low.tolist()} to {high.tolist()}"
        raise refusal(dataset.name, f"{problem}. Set dataset.action_low and dataset.action_high.")
    return spaces.Box(low, high)
