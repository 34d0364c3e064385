"""A `.npz` file with the six arrays of `add_transitions`."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from rl_training.data.datasets.dataset import Dataset, Parts, refusal, require_room
from rl_training.errors import InputError, describe

_NAMES = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")


def _require_room(path: Path) -> None:
    """From the arrays' headers alone."""
    rows = size = 0
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.partition(".")[0] in _NAMES:
                with archive.open(name) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    read = np.lib.format.read_array_header_1_0
                    shape, _, dtype = (read if old else np.lib.format.read_array_header_2_0)(file)
                rows, size = max([rows, *shape[:1]]), size + math.prod(shape) * dtype.itemsize
    require_room(str(path), rows, size)


def read_archive(path: Path) -> Dataset:
    """A part of a Dict observation is named like `obs.position`."""
    found: dict[str, Parts] = {name: {} for name in _NAMES}
    try:
        _require_room(path)
        with np.load(path, allow_pickle=False) as archive:
            names = archive.files
            for name in names:
                array, *place = name.split(".")
                if array in found and (array.endswith("obs") or not place):
                    found[array][tuple(int(k) if k.isdigit() else k for k in place)] = archive[name]
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise refusal(str(path), f"it cannot be read as .npz. {describe(error)}") from None
    if missing := [name for name in _NAMES if not found[name]]:
        raise refusal(
            str(path), f"it has no array {', '.join(missing)}. It has {', '.join(names)}."
        )
    rows = np.shape(found["rewards"][()])[:1]
    for name, parts in found.items():
        for values in parts.values():
            if values.dtype.kind not in "biuf":
                raise refusal(str(path), f"{name} must be numbers, not {values.dtype}.")
            one_each = name in ("rewards", "terminated", "truncated")
            if not rows or values.shape[:1] != rows or (one_each and values.size != rows[0]):
                problem = (
                    f"{name} has shape {values.shape}, and rewards {found['rewards'][()].shape}"
                )
                raise refusal(str(path), f"{problem}. Each array needs one row for each step.")
    obs, actions, rewards, next_obs, terminated, truncated = found.values()
    flags = terminated[()].ravel(), truncated[()].ravel()
    return Dataset(str(path), obs, actions[()], rewards[()].ravel(), next_obs, *flags)
