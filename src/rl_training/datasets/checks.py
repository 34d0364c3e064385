"""A dataset's spaces, and the checks that it fits those of an agent."""

import logging
import math

import numpy as np
from gymnasium import Space, spaces

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.dataset import Chunk, Dataset, Parts, refusal
from rl_training.datasets.summary import summary
from rl_training.errors import InputError, warn
from rl_training.spaces.actions import Actions
from rl_training.spaces.mixed_actions import ActionParts
from rl_training.spaces.nesting import Place, nested
from rl_training.spaces.observations import Observations
from rl_training.spaces.plain_actions import MAX_COMBINATIONS, BoxActions
from rl_training.spaces.values import FLOAT32_MAX

_Array = tuple[str, Place]  # such as ("obs", ("position",))
_LARGEST = np.float32(FLOAT32_MAX)
_MOST_CHOICES = 64  # that are taken for choices without being told
_FEW = 8  # so few values may be the positions of a switch, whatever they are
_log = logging.getLogger(__name__)


def _first(dataset: Dataset, chunk: Chunk, at: _Array, values: np.ndarray, bad: np.ndarray) -> str:
    """The first bad value, and its place in the file."""
    row, column = np.argwhere(bad.reshape(len(bad), -1))[0]
    value = values.reshape(len(bad), -1)[row, column]
    return f"{dataset.cell(int(chunk.rows[row]), *at, int(column))} has {value:g}"


def require_numbers(dataset: Dataset) -> None:
    if dataset.obs.keys() != dataset.next_obs.keys() or any(
        part.shape != dataset.next_obs[place].shape for place, part in dataset.obs.items()
    ):
        raise refusal(dataset.name, "obs and next_obs must have the same shape.")
    for chunk in dataset.chunks():
        arrays = {("obs", at): x for at, x in chunk.obs.items()}
        arrays |= {("actions", ()): chunk.actions, ("rewards", ()): chunk.rewards}
        arrays |= {("next_obs", at): x for at, x in chunk.next_obs.items()}
        arrays |= {("info", (key,)): x for key, x in dataset.info_at(chunk.rows).items()}
        for at, values in arrays.items():
            if values.dtype.kind == "f" and not (fine := np.abs(values) <= _LARGEST).all():
                found = _first(dataset, chunk, at, values, ~fine)
                raise refusal(dataset.name, f"{found}, which is missing or not finite.")


def _observation_space(values: np.ndarray, following: np.ndarray) -> Space:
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


def _action_space(dataset: Dataset, settings: DatasetSettings, continuous: bool | None) -> Space:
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
    settings.refuse(("action_low", "action_high", "num_actions"), reason)


def _shaped(dataset: Dataset, what: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Columns may stand for any shape of their number."""
    found = values.shape[1:]
    if found != shape and (len(found) > 1 or math.prod(found) != math.prod(shape)):
        raise refusal(dataset.name, f"each row of {what} has shape {found}, but needs {shape}.")
    return values.reshape(len(values), *shape)


def _fitted(dataset: Dataset, parts: Parts, observations: Observations) -> Parts:
    if parts.keys() != observations.leaves.keys():
        both = parts, observations.leaves
        found, needed = ([".".join(map(str, ("obs", *at))) for at in x] for x in both)
        raise refusal(dataset.name, f"it has {found}, but the observations are {needed}.")
    leaves = observations.leaves.items()
    return {at: _shaped(dataset, "obs", parts[at], leaf.shape) for at, leaf in leaves}


def _require_actions(dataset: Dataset, chunk: Chunk, actions: Actions) -> None:
    values = chunk.actions.reshape(len(chunk.actions), -1)
    bad = np.zeros(values.shape, bool)
    for part in ActionParts.of(actions.space()):
        own = values[:, part.entries].astype(float)
        if isinstance(kind := part.kind, BoxActions):
            wrong = np.abs((own - kind.center.ravel()) / kind.half_range.ravel()) > 1.001
            why = f"outside the bounds {kind.low.tolist()} to {kind.high.tolist()}"
        else:
            own -= kind.starts.ravel()
            wrong = (own < 0) | (own >= kind.counts.ravel()) | (own % 1 != 0)
            why = f"not in {kind.space()}"
        if wrong.any():
            bad[:, part.entries] = wrong
            found = _first(dataset, chunk, ("actions", ()), values, bad)
            raise refusal(dataset.name, f"{found}, which is {why}.")


def check(dataset: Dataset, observations: Observations, actions: Actions) -> None:
    """Give the arrays the shapes of these spaces, and check every step before any is stored."""
    dataset.obs = _fitted(dataset, dataset.obs, observations)
    dataset.next_obs = _fitted(dataset, dataset.next_obs, observations)
    shape = actions.space().shape  # actions of several parts have a column for each entry
    shape = (ActionParts.of(actions.space()).size,) if shape is None else shape
    dataset.actions = _shaped(dataset, "actions", dataset.actions, shape)
    for chunk in dataset.chunks():
        _require_actions(dataset, chunk, actions)
        try:
            for name in ("obs", "next_obs"):
                observations.encode_batch(nested(getattr(chunk, name)), name)
        except InputError as error:
            raise refusal(dataset.name, str(error)) from None


def fit(dataset: Dataset, observations: Observations, actions: Actions) -> None:
    """`check` the dataset for a run, and say what was taken from it."""
    check(dataset, observations, actions)
    lines = summary(dataset)
    for line in lines:
        _log.info("%s: %s.", line.title, line.text)
    if losses := [f"{line.title}: {line.text}." for line in lines if line.is_loss]:
        warn(f"dataset {dataset.name}: {' '.join(losses)}")
