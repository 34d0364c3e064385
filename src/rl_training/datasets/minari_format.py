"""Reading and writing Minari's datasets. Nothing is downloaded."""

import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import Space
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from rl_training.datasets.dataset import Dataset, DatasetError, no_info, require_room
from rl_training.datasets.recording import Trajectory
from rl_training.errors import InputError, describe
from rl_training.spaces.mixed_actions import ActionParts
from rl_training.spaces.nesting import parts_of


def _require_whole(episode: dict[str, Any]) -> None:
    steps = len(episode["rewards"])
    for key in ("observations", "actions", "terminations", "truncations"):
        needed = steps + (key == "observations")
        for part in parts_of(episode[key]).values():
            if len(part) != needed:
                problem = f"episode {episode['id']} has {len(part):,} {key} for {steps:,} rewards"
                raise DatasetError(f"{problem}, and needs {needed:,}. Mend it or remove it.")


def _info_column(episode: dict[str, Any], key: str) -> np.ndarray:
    """Minari's collector also keeps the reset's `info`, before those of the steps."""
    infos, steps = episode.get("infos") or {}, len(episode["rewards"])
    if key not in infos:
        raise no_info(key, f"episode {episode['id']} has no info", infos)
    values = np.asarray(infos[key])
    if values.dtype.kind not in "biuf" or not steps <= values.size == len(values) <= steps + 1:
        problem = f"episode {episode['id']} has {values.dtype}{values.shape} as info {key!r}"
        raise DatasetError(f"{problem}, and needs one number for each of its {steps:,} steps.")
    return values.ravel()[len(values) - steps :]


def _read(name: str, folder: Path, info_fields: Sequence[str]) -> Dataset:
    described = json.loads((folder / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= described.keys():
        raise DatasetError("it does not list its spaces, and its environment is never imported.")
    storage = MinariStorage.read(folder)
    rows, sample = storage.total_steps, parts_of(storage.observation_space.sample())
    parts = ActionParts.of(storage.action_space) if storage.action_space.shape is None else None
    action = np.asarray(storage.action_space.sample()) if parts is None else np.zeros(parts.size)
    size = 2 * sum(np.asarray(part).nbytes for part in sample.values()) + action.nbytes + 10
    require_room(name, rows, rows * size)

    def room_for(one: np.ndarray) -> np.ndarray:
        return np.zeros((rows, *one.shape), one.dtype)

    obs, following = ({at: room_for(np.asarray(x)) for at, x in sample.items()} for _ in range(2))
    flags = np.zeros(rows, bool), np.zeros(rows, bool)
    spaces = storage.observation_space, storage.action_space
    found = Dataset(name, obs, room_for(action), np.zeros(rows), following, *flags, spaces)
    found.info, start = {key: np.zeros(rows) for key in info_fields}, 0
    for episode in storage.get_episodes(range(storage.total_episodes)):
        span = slice(start, start := start + len(episode["rewards"]))
        _require_whole(episode)
        if start > rows:
            continue
        for place, part in parts_of(episode["observations"]).items():
            obs[place][span], following[place][span] = part[:-1], part[1:]
        actions, found.rewards[span] = episode["actions"], episode["rewards"]
        steps = span.stop - span.start
        found.actions[span] = actions if parts is None else parts.flatten(actions, steps, "actions")
        for key in info_fields:
            found.info[key][span] = _info_column(episode, key)
        found.terminated[span] = episode["terminations"]
        found.truncated[span], found.truncated[start - 1] = episode["truncations"], True
    if start != rows:
        raise DatasetError(f"its episodes have {start:,} steps, and its metadata says {rows:,}.")
    return found


def read_minari(name: str, folder: Path, info_fields: Sequence[str]) -> Dataset:
    try:
        return _read(name, folder, info_fields)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AssertionError, ImportError) as error:
        raise DatasetError(f"Minari cannot read it. {describe(error)}") from None


def write_minari(path: Path, spaces: tuple[Space, Space], episodes: Iterable[Trajectory]) -> None:
    """The folder appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch) / "dataset"
        folder.mkdir()
        storage = MinariStorage.new(folder.absolute() / "data", *spaces, jpeg_encoding=False)
        storage.update_episodes(map(_buffer, episodes))
        if not storage.total_steps:
            raise InputError("Replay has no episode to write. That of version 0.1.0 keeps none.")
        storage.update_metadata({"dataset_id": path.name, "minari_version": minari.__version__})
        os.replace(folder, path)


def _buffer(episode: Trajectory) -> EpisodeBuffer:
    last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return EpisodeBuffer(
        observations=episode.obs,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=last & episode.terminated,
        truncations=last & (not episode.terminated),
    )
