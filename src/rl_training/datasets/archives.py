"""A `.npz` file with the arrays of `add_transitions`, under their names or other usual ones."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rl_training.datasets import dataset
from rl_training.datasets.motion import Motion, require_one_machine
from rl_training.datasets.names import has_role
from rl_training.errors import InputError, describe

_NAMES = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated", "done")


def _role(array: str) -> str | None:
    """`observations` is `obs`, but `obs_2` is nothing."""
    roles = (x for x in _NAMES if has_role(array, "reward" if x == "rewards" else x))
    return None if array[-1:].isdigit() else next(roles, None)


def _chosen(names: list[str]) -> dict[str, str]:
    """For each role, the array that has it. Our own name wins."""
    arrays = sorted({name.partition(".")[0] for name in names}, key=lambda x: (x in _NAMES, x))
    return {role: array for array in arrays if (role := _role(array))}


def _require_room(path: Path) -> None:
    """From the arrays' headers alone."""
    rows = size = 0
    with zipfile.ZipFile(path) as archive:
        arrays = _chosen(archive.namelist()).values()
        for name in archive.namelist():
            if name.partition(".")[0] in arrays:
                with archive.open(name) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    read = np.lib.format.read_array_header_1_0
                    shape, _, dtype = (read if old else np.lib.format.read_array_header_2_0)(file)
                rows, size = max([rows, *shape[:1]]), size + math.prod(shape) * dtype.itemsize
    dataset.require_room(str(path), rows, size)


def _load(
    path: Path, account: dataset.Account, info_fields: Sequence[str]
) -> dict[str, dataset.Parts]:
    """A part of a Dict observation is named like `obs.position`."""
    found: dict[str, dataset.Parts] = {}
    try:
        _require_room(path)
        with np.load(path, allow_pickle=False) as archive:
            roles = {array: role for role, array in _chosen(archive.files).items()}
            for name in archive.files:
                array, *keys = name.split(".")
                if (role := roles.get(array)) and (role.endswith("obs") or not keys):
                    place = tuple(int(key) if key.isdigit() else key for key in keys)
                    found.setdefault(role, {})[place] = archive[name]
                    account.roles.setdefault(role, []).append(name)
                elif name not in info_fields:
                    account.unused.append(name)
            for key in info_fields:
                if key not in archive.files:
                    raise dataset.no_info(key, "it has no array", archive.files)
                found[f"info {key!r}"] = {(): archive[key]}
                account.roles.setdefault("info", []).append(key)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise dataset.DatasetError(f"it cannot be read as .npz. {describe(error)}") from None
    needed = ["obs", "actions", "rewards", *(() if "done" in found else _NAMES[4:6])]
    if missing := [name for name in needed if name not in found]:
        has = [name for names in account.roles.values() for name in names] + account.unused
        problem = f"it has no array {', '.join(missing)}. It has {', '.join(has)}."
        raise dataset.DatasetError(problem)
    return found


def _require_rows(found: dict[str, dataset.Parts]) -> None:
    rows = (shape := found["rewards"][()].shape)[:1]
    for role, parts in found.items():
        for values in parts.values():
            if values.dtype.kind not in "biuf":
                raise dataset.DatasetError(f"{role} must be numbers, not {values.dtype}.")
            one_each = role not in ("obs", "actions", "next_obs")
            if not rows or values.shape[:1] != rows or (one_each and values.size != rows[0]):
                problem = f"{role} has shape {values.shape}, and rewards {shape}"
                raise dataset.DatasetError(f"{problem}. Each array needs one row for each step.")
            if role in _NAMES[4:] and (wrong := (values != 0) & (values != 1)).any():
                where = f"row {wrong.argmax()}, column 0 of {role} has {values[wrong][0]:g}"
                raise dataset.DatasetError(f"{where}, which is not true or false.")


def read_archive(path: Path, info_fields: Sequence[str]) -> dataset.Dataset:
    found = _load(path, account := dataset.Account(), info_fields)
    _require_rows(found)
    obs, actions, rewards = found["obs"], found["actions"][()], found["rewards"][()].ravel()
    terminated, truncated, done = (
        found[role][()].ravel() != 0 if role in found else np.zeros(len(rewards), bool)
        for role in _NAMES[4:]
    )
    if "terminated" not in found:
        terminated = done & ~truncated
    truncated |= done & ~terminated
    following, steps = found.get("next_obs"), None
    if following is None:
        following = {place: np.roll(part, -1, axis=0) for place, part in obs.items()}
        truncated[-1:] = True
        episodes = np.append(0, np.cumsum(terminated | truncated)[:-1])
        features = [part for part in obs.values() if part.ndim < 3]
        require_one_machine(Motion(features), episodes, np.arange(len(rewards)))
        steps, truncated = dataset.steps_among(terminated, terminated | truncated)
    arrays = obs, actions, rewards, following, terminated, truncated
    info = {key: found[f"info {key!r}"][()].ravel() for key in info_fields}
    return dataset.Dataset(str(path), *arrays, steps=steps, account=account, info=info)
