"""A sampled batch, split into one shard for each thread."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.data.agent_replay import Draw
from rl_training.data.normalizer import LIMIT, SCALE, SHIFT
from rl_training.data.replay import RowLayout
from rl_training.fused.buffers import LINE, aligned, split, stride_for
from rl_training.fused.simd import LANES, clip, load, prefetch, store


class Batch(NamedTuple):
    replay: np.ndarray  # (capacity, row): one transition in each row
    layout: RowLayout  # where a field is in a replay row, and so in `fields`
    indices: np.ndarray  # (batch,): the rows that were drawn
    weights: np.ndarray  # (batch,): their importance weights
    losses: np.ndarray  # (batch,): for the update to fill
    scaling: np.ndarray  # (2, features): a normalizer's, or empty
    bounds: np.ndarray  # (shards + 1,): the samples of each shard
    fields: np.ndarray  # (shards, row, samples): the drawn rows, transposed
    shares: np.ndarray  # (shards, samples): each sample's share of a mean; 0 for padding
    weighted: np.ndarray  # `shares` times the importance weights
    stats: np.ndarray  # (shards, a cache line): each shard's part of the reported means


def make_batch(draw: Draw, shards: int) -> Batch:
    size = len(draw.indices)
    bounds = split(size, shards)
    stride = stride_for(int(np.diff(bounds).max()))
    shares = aligned(shards, stride)
    for shard, samples in enumerate(np.diff(bounds)):
        shares[shard, :samples] = 1 / size
    return Batch(
        replay=draw.rows,
        layout=draw.layout,
        indices=draw.indices,
        weights=draw.weights,
        losses=draw.losses,
        scaling=aligned(2, 0) if draw.normalizer is None else draw.normalizer.scaling,
        bounds=bounds,
        fields=aligned(shards, draw.rows.shape[1], stride),
        shares=shares,
        weighted=aligned(shards, stride),
        stats=aligned(shards, LINE),
    )


@kernel
def samples_in(batch: Batch, shard: int) -> int:
    return batch.bounds[shard + 1] - batch.bounds[shard]


@kernel
def gather(batch: Batch, shard: int) -> None:
    """Copy a shard's transitions out of replay. Its discounts become 0 where an episode ended."""
    indices = batch.indices[batch.bounds[shard] : batch.bounds[shard + 1]]
    replay, fields, layout = batch.replay, batch.fields[shard], batch.layout
    for index in indices:  # ask for all rows first, so that their cache misses overlap
        for field in range(0, replay.shape[1], LINE):
            prefetch(replay, (index, field))
        prefetch(replay, (index, replay.shape[1] - 1))
    for sample in range(len(indices)):
        row = replay[indices[sample]]
        for field in range(len(row)):
            fields[field, sample] = row[field]
        fields[layout.discount, sample] *= 1 - row[layout.done]
        weight = batch.weights[batch.bounds[shard] + sample]
        batch.weighted[shard, sample] = weight * batch.shares[shard, sample]
    for feature in range(batch.scaling.shape[1]):
        shift, scale = batch.scaling[SHIFT, feature], batch.scaling[SCALE, feature]
        for first in (layout.obs, layout.next_obs):
            for column in range(0, len(indices), LANES):
                at = (first + feature, column)
                store(fields, at, clip((load(fields, at) - shift) * scale, -LIMIT, LIMIT))


@kernel
def report(batch: Batch, stats: np.ndarray) -> None:
    """Add up the shards' parts of the means."""
    for stat in range(len(stats)):
        stats[stat] = 0.0
        for shard in range(len(batch.stats)):
            stats[stat] += batch.stats[shard, stat]
