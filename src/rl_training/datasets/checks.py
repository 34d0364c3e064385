"""A dataset's spaces, and the checks that it fits those of an agent."""

import logging
import math

import numpy as np
from gymnasium import Space, spaces

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.dataset import Chunk, Dataset, Parts, refusal
from rl_training.datasets.kinds import action_space, observation_space
from rl_training.datasets.summary import summary
from rl_training.errors import InputError, warn
from rl_training.spaces.actions import Actions, BoxActions
from rl_training.spaces.observations import Observations, Place, nested
from rl_training.spaces.values import FLOAT32_MAX

_Array = tuple[str, Place]  # such as ("obs", ("position",))
_LARGEST = np.float32(FLOAT32_MAX)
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


def spaces_in(
    dataset: Dataset, settings: DatasetSettings, continuous: bool | None
) -> tuple[Space, Space]:
    """For a run without an environment. `continuous` is what its algorithm takes, if it has one."""
    if dataset.spaces is not None:
        refuse_action_keys(settings, "the dataset lists its spaces")
        return dataset.spaces
    parts = {at: observation_space(x, dataset.next_obs[at]) for at, x in dataset.obs.items()}
    return nested(parts, spaces.Dict, spaces.Tuple), action_space(dataset, settings, continuous)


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
    if bad.any():
        found = _first(dataset, chunk, ("actions", ()), values, bad)
        raise refusal(dataset.name, f"{found}, which is {why}.")


def check(dataset: Dataset, observations: Observations, actions: Actions) -> None:
    """Give the arrays the shapes of these spaces, and check every step before any is stored."""
    dataset.obs = _fitted(dataset, dataset.obs, observations)
    dataset.next_obs = _fitted(dataset, dataset.next_obs, observations)
    dataset.actions = _shaped(dataset, "actions", dataset.actions, actions.space().shape or ())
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
