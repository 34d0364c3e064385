"""A dataset's spaces, and the checks that it fits those of an agent."""

import math

import numpy as np
from gymnasium import Space, spaces

from rl_training.config.dataset import DatasetSettings
from rl_training.data.datasets.dataset import Chunk, Dataset, Parts, refusal
from rl_training.envs.actions import Actions, BoxActions
from rl_training.envs.observations import Observations, Place, nested
from rl_training.envs.values import FLOAT32_MAX
from rl_training.errors import InputError, warn

_MOST_GUESSED_ACTIONS = 64


def _refuse_any(
    dataset: Dataset,
    chunk: Chunk,
    at: tuple[str, Place],
    values: np.ndarray,
    bad: np.ndarray,
    why: str,
) -> None:
    if bad.any():
        row, column = np.argwhere(bad.reshape(len(bad), -1))[0]
        value = values.reshape(len(bad), -1)[row, column]
        where = dataset.cell(int(chunk.rows[row]), *at, int(column))
        raise refusal(dataset.name, f"{where} has {value:g}, which is {why}.")


def require_numbers(dataset: Dataset) -> None:
    if dataset.obs.keys() != dataset.next_obs.keys() or any(
        part.shape != dataset.next_obs[place].shape for place, part in dataset.obs.items()
    ):
        raise refusal(dataset.name, "obs and next_obs must have the same shape.")
    for chunk in dataset.chunks():
        for name in ("obs", "actions", "rewards", "next_obs", "terminated", "truncated"):
            found = getattr(chunk, name)
            for place, values in (found if isinstance(found, dict) else {(): found}).items():
                if name in ("terminated", "truncated"):
                    bad, why = (values != 0) & (values != 1), "not true or false"
                elif values.dtype.kind == "f":
                    bad, why = ~(np.abs(values) <= np.float32(FLOAT32_MAX)), "missing or not finite"
                else:
                    continue
                _refuse_any(dataset, chunk, (name, place), values, bad, why)


def _observation_space(values: np.ndarray, following: np.ndarray) -> Space:
    if values.ndim == 1 and values.dtype.kind in "iu" and min(values.min(), following.min()) >= 0:
        return spaces.Discrete(int(max(values.max(), following.max())) + 1)
    if values.dtype == np.uint8:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,))


def _action_space(dataset: Dataset, settings: DatasetSettings, continuous: bool | None) -> Space:
    actions = dataset.actions if dataset.steps is None else dataset.actions[dataset.steps]
    if settings.num_actions:
        return spaces.Discrete(settings.num_actions)
    bounds = settings.action_low, settings.action_high
    if not any(bounds) and not continuous and actions[0].size == 1:
        seen, is_whole = np.unique(actions), actions.dtype.kind != "f"
        counted = len(seen) <= _MOST_GUESSED_ACTIONS and (seen == np.arange(len(seen))).all()
        if (is_whole or counted or continuous is False) and seen[0] >= 0 and not (seen % 1).any():
            return spaces.Discrete(int(seen[-1]) + 1)
    actions = actions.reshape(len(actions), -1)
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


def spaces_in(
    dataset: Dataset, settings: DatasetSettings, continuous: bool | None
) -> tuple[Space, Space]:
    """For a run without an environment. `continuous` is what its algorithm takes, if it has one."""
    if dataset.spaces is not None:
        refuse_action_keys(settings, "the dataset lists its spaces")
        return dataset.spaces
    parts = {at: _observation_space(x, dataset.next_obs[at]) for at, x in dataset.obs.items()}
    return nested(parts, spaces.Dict, spaces.Tuple), _action_space(dataset, settings, continuous)


def refuse_action_keys(settings: DatasetSettings, reason: str) -> None:
    for key in ("action_low", "action_high", "num_actions"):
        if getattr(settings, key) is not None:
            raise settings.error(key, f"would be ignored, because {reason}. Remove it.")


def _shaped(dataset: Dataset, what: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Columns may stand for any shape of their number."""
    found = values.shape[1:]
    if found != shape and (len(found) > 1 or math.prod(found) != math.prod(shape)):
        raise refusal(dataset.name, f"each row of {what} has shape {found}, but needs {shape}.")
    return values.reshape(len(values), *shape)


def _fitted(dataset: Dataset, parts: Parts, observations: Observations) -> Parts:
    if parts.keys() != observations.leaves.keys():
        found, needed = (
            [".".join(map(str, ("obs", *at))) for at in x] for x in (parts, observations.leaves)
        )
        raise refusal(dataset.name, f"it has {found}, but the observations are {needed}.")
    leaves = observations.leaves.items()
    return {at: _shaped(dataset, "obs", parts[at], leaf.shape) for at, leaf in leaves}


def _require_actions(dataset: Dataset, chunk: Chunk, actions: Actions) -> None:
    values, space = chunk.actions, actions.space()
    if isinstance(actions, BoxActions):
        bad = np.abs((values.astype(float) - actions.center) / actions.half_range) > 1.001
        why = f"outside the bounds {actions.low.tolist()} to {actions.high.tolist()}"
    else:
        numbers = values - space.start  # type: ignore[attr-defined]
        counts = np.reshape(actions.sides, space.shape or ())
        bad, why = (numbers < 0) | (numbers >= counts) | (numbers % 1 != 0), f"not in {space}"
    _refuse_any(dataset, chunk, ("actions", ()), values, bad, why)


def _gaps(dataset: Dataset, chunk: Chunk) -> tuple[int, str]:
    """The steps that do not end their episodes but are not continued, and where the first is."""
    going_on = ~np.logical_or(chunk.terminated, chunk.truncated)[:-1]
    gaps, where = np.zeros(len(going_on), bool), ""
    for place, part in chunk.obs.items() if len(going_on) else ():
        differs = (part[1:] != chunk.next_obs[place][:-1]).reshape(len(going_on), -1)
        if (here := differs.any(1) & going_on).any() and not where:
            row = int(here.argmax())
            where = dataset.cell(int(chunk.rows[row + 1]), "obs", place, int(differs[row].argmax()))
        gaps |= here
    return int(gaps.sum()), where


def fit(dataset: Dataset, observations: Observations, actions: Actions) -> None:
    """Give the arrays the shapes of these spaces, and check every step before any is stored."""
    dataset.obs = _fitted(dataset, dataset.obs, observations)
    dataset.next_obs = _fitted(dataset, dataset.next_obs, observations)
    dataset.actions = _shaped(dataset, "actions", dataset.actions, actions.space().shape or ())
    gaps, first = 0, ""
    for chunk in dataset.chunks():
        _require_actions(dataset, chunk, actions)
        try:
            for name in ("obs", "next_obs"):
                observations.encode_batch(nested(getattr(chunk, name)), name)
        except InputError as error:
            raise refusal(dataset.name, str(error)) from None
        count, where = _gaps(dataset, chunk)
        gaps, first = gaps + count, first or where
    if gaps:
        warn(
            f"dataset {dataset.name}: there is a gap before {first}, which is not the last row's "
            f"next_obs, though no episode ended. Gaps: {gaps:,}. Each cuts its episode short."
        )
