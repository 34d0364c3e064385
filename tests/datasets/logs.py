"""Small logs, and what reading them gives."""

from pathlib import Path

import numpy as np

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.reading import read_dataset


def lines(header, rows, separator=","):
    return "\n".join([header, *(separator.join(map(str, row)) for row in rows)]) + "\n"


def read(content, name="log.csv", **keys):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(DatasetSettings(path=name, **keys))


def read_table(table, **keys):
    return read_dataset(DatasetSettings(table=table, **keys))


def steps(dataset):
    """A row for each: obs, actions, reward, next_obs, terminated and truncated."""
    found = []
    for _, obs, actions, rewards, following, *flags in dataset.chunks():
        parts = [*obs.values(), actions, rewards, *following.values(), *flags]
        found += np.column_stack(parts).tolist()
    return found


def episodes(dataset):
    """Each as the first feature of its observations, with the one after its last step."""
    found, current = [], []
    for chunk in dataset.chunks():
        obs, following = (x[()].reshape(len(chunk.rows), -1) for x in (chunk.obs, chunk.next_obs))
        for index, ends in enumerate(chunk.terminated | chunk.truncated):
            current.append(obs[index, 0].item())
            if ends:
                found.append([*current, "end" if chunk.terminated[index] else following[index, 0]])
                current = []
    assert not current
    return found
