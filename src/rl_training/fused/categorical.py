"""Categorical value distributions, for one vector of samples at a time."""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.fused.buffers import aligned
from rl_training.fused.simd import LANES, Vector, exp, floor, load, log, splat, store, where


class Atoms(NamedTuple):
    support: np.ndarray  # (n_atom,)
    probs: np.ndarray  # (shards, n_atom, LANES)
    targets: np.ndarray  # (shards, n_atom, samples): the projected distributions
    moved: np.ndarray  # (shards, 3, LANES): where one atom lands, and the two parts of its mass


def make_atoms(support: np.ndarray, shards: int, samples: int) -> Atoms:
    return Atoms(
        support=support,
        probs=aligned(shards, len(support), LANES),
        targets=aligned(shards, len(support), samples),
        moved=aligned(shards, 3, LANES),
    )


@kernel
def softmax(
    probs: np.ndarray, logits: np.ndarray, column: int, support: np.ndarray
) -> tuple[Vector, Vector, Vector]:
    """Fill `probs`. Return the expected value, the top logit and the sum of exp(logit - top)."""
    top = load(logits, (0, column))
    for atom in range(1, len(support)):
        logit = load(logits, (atom, column))
        top = where(logit > top, logit, top)
    mass, moment = splat(0.0), splat(0.0)
    for atom in range(len(support)):
        weight = exp(load(logits, (atom, column)) - top)
        store(probs, (atom, 0), weight)
        mass += weight
        moment += weight * support[atom]
    scale = 1 / mass
    for atom in range(len(support)):
        store(probs, (atom, 0), load(probs, (atom, 0)) * scale)
    return moment * scale, top, mass


@kernel
def project(atoms: Atoms, shard: int, column: int, reward: Vector, discount: Vector) -> None:
    """`project_distribution`, from `atoms.probs` to the samples at `column` of `atoms.targets`."""
    probs, targets, moved = atoms.probs[shard], atoms.targets[shard], atoms.moved[shard]
    support, last = atoms.support, len(atoms.support) - 1
    atoms_per_unit = last / (support[last] - support[0])
    for atom in range(len(support)):
        store(targets, (atom, column), 0.0)
    for atom in range(len(support)):
        position = (reward + discount * support[atom] - support[0]) * atoms_per_unit
        position = where(position > 0, position, 0.0)  # also makes NaN a valid index
        position = where(position < last, position, last)
        lower = where(position < last, floor(position), last - 1)
        mass = load(probs, (atom, 0))
        store(moved, (0, 0), lower)
        store(moved, (1, 0), mass * (lower + 1 - position))
        store(moved, (2, 0), mass * (position - lower))
        for lane in range(LANES):
            row, sample = np.uint32(moved[0, lane]), np.uintp(column + lane)
            targets[row, sample] += moved[1, lane]
            targets[row + np.uint32(1), sample] += moved[2, lane]


@kernel
def cross_entropy(
    atoms: Atoms, shard: int, column: int, logits: np.ndarray, logits_column: int
) -> tuple[Vector, Vector]:
    """The losses against `atoms.targets` at `column`, and the expected values.

    It leaves the logits' gradient in `atoms.probs`.
    """
    probs = atoms.probs[shard]
    value, top, mass = softmax(probs, logits, logits_column, atoms.support)
    log_mass, losses = log(mass), splat(0.0)
    for atom in range(len(probs)):
        target = load(atoms.targets, (shard, atom, column))
        losses -= target * (load(logits, (atom, logits_column)) - top - log_mass)
        store(probs, (atom, 0), load(probs, (atom, 0)) - target)
    return losses, value
