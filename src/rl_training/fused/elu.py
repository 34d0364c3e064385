"""ELU, in place on a hidden layer's outputs."""

from typing import Any

import numpy as np

from rl_training.compiling import kernel
from rl_training.fused.simd import LANES, exp, load, store, where


@kernel
def elu_forward(layer: Any, values: np.ndarray, samples: int) -> None:
    for row in range(layer.output, layer.output + layer.n_out):
        for column in range(0, samples, LANES):
            value = load(values, (row, column))
            store(values, (row, column), where(value < 0, exp(value) - 1, value))


@kernel
def elu_backward(layer: Any, values: np.ndarray, deltas: np.ndarray, samples: int) -> None:
    for row in range(layer.output, layer.output + layer.n_out):
        for column in range(0, samples, LANES):
            value, delta = load(values, (row, column)), load(deltas, (row, column))
            store(deltas, (row, column), where(value < 0, delta * (value + 1), delta))
