"""Gradient clipping, Adam and the moving target, each on one shard of the parameters."""

import math
from typing import NamedTuple

import numpy as np

from rl_training.compiling import kernel
from rl_training.fused.buffers import LINE, aligned, split
from rl_training.fused.mlp import Mlp, Weights
from rl_training.fused.simd import LANES, absolute, load, splat, sqrt, store, total, where

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

# The moments of a dead unit decay into denormal numbers, which many CPUs handle slowly.
_TINY, _TINY_GRADIENT = 1e-30, 1e-16


class Adam(NamedTuple):
    first_moment: np.ndarray
    second_moment: np.ndarray
    bounds: np.ndarray  # (shards + 1,): the parameters that each shard looks after
    squares: np.ndarray  # (shards, a cache line): each shard's sum of squared gradients
    learning_rate: np.ndarray  # (1,)
    max_grad_norm: float


def make_adam(weights: Weights, shards: int) -> Adam:
    return Adam(
        first_moment=weights.first_moment,
        second_moment=weights.second_moment,
        bounds=split(len(weights.params), shards),
        squares=aligned(shards, LINE),
        learning_rate=weights.learning_rate,
        max_grad_norm=float(weights.max_grad_norm or math.inf),
    )


@kernel
def sum_gradients(adam: Adam, grads: np.ndarray, shard: int) -> None:
    """Add up the shares of the batch's shards, in this shard's own buffer."""
    squares = splat(0.0)
    for at in range(adam.bounds[shard], adam.bounds[shard + 1], LANES):
        grad = load(grads, (0, at))
        for other in range(1, len(grads)):
            grad += load(grads, (other, at))
        store(grads, (shard, at), grad)
        squares += grad * grad
    adam.squares[shard, 0] = total(squares)


@kernel
def adam_step(adam: Adam, mlp: Mlp, shard: int, step: int, tau: float) -> None:
    """Take Adam's `step`-th step, counted from 1, then move the target by `tau`."""
    squares = 0.0
    for other in range(len(adam.squares)):
        squares += adam.squares[other, 0]
    scale = min(1.0, adam.max_grad_norm / (math.sqrt(squares) + 1e-6))
    step_size = adam.learning_rate[0] / (1 - BETA1 ** float(step))
    correction = 1 / math.sqrt(1 - BETA2 ** float(step))

    for at in range(adam.bounds[shard], adam.bounds[shard + 1], LANES):
        grad = load(mlp.grads, (shard, at)) * scale
        grad = where(absolute(grad) < _TINY_GRADIENT, 0.0, grad)
        first = BETA1 * load(adam.first_moment, at) + (1 - BETA1) * grad
        second = BETA2 * load(adam.second_moment, at) + (1 - BETA2) * grad * grad
        store(adam.first_moment, at, where(absolute(first) < _TINY, 0.0, first))
        store(adam.second_moment, at, where(second < _TINY, 0.0, second))
        param = load(mlp.params, at) - step_size * first / (sqrt(second) * correction + EPSILON)
        store(mlp.params, at, param)
        if tau > 0:
            target = load(mlp.target, at)
            store(mlp.target, at, target + tau * (param - target))
