"""Layer normalisation between a hidden layer's product and its activation. A ReLU is applied here.

From `layer.norm` on, the parameters hold a gain for each unit and then a shift for each. From row
`layer.normalized` on, `values` keeps each unit's standard score and then 1 / their deviation.
"""

from typing import Any

import numpy as np

from rl_training.compiling import kernel
from rl_training.fused.simd import LANES, load, splat, sqrt, store, total, where

EPSILON = 1e-5  # torch's


@kernel
def norm_forward(layer: Any, params: np.ndarray, values: np.ndarray, samples: int) -> None:
    out, scores, units = values[layer.output :], values[layer.normalized :], layer.n_out
    gains, shifts = params[layer.norm :], params[layer.norm + units :]
    lowest = -np.inf if layer.elu else 0.0
    for column in range(0, samples, LANES):
        mean, variance = splat(0.0), splat(0.0)
        for unit in range(units):
            mean += load(out, (unit, column))
        mean *= 1 / units
        for unit in range(units):
            distance = load(out, (unit, column)) - mean
            variance += distance * distance
        scale = 1 / sqrt(variance * (1 / units) + EPSILON)
        store(scores, (units, column), scale)
        for unit in range(units):
            score = (load(out, (unit, column)) - mean) * scale
            store(scores, (unit, column), score)
            value = score * gains[unit] + shifts[unit]
            store(out, (unit, column), where(value < lowest, lowest, value))


@kernel
def norm_backward(
    layer: Any, params: np.ndarray, values: np.ndarray, deltas: np.ndarray, samples: int
) -> None:
    """Carry the layer's deltas back through the norm, and keep the old ones beside the scores."""
    out, kept, units = deltas[layer.output :], deltas[layer.normalized :], layer.n_out
    gains, scores = params[layer.norm :], values[layer.normalized :]
    for column in range(0, samples, LANES):
        mean, tilt = splat(0.0), splat(0.0)
        for unit in range(units):
            delta = load(out, (unit, column))
            store(kept, (unit, column), delta)
            mean += delta * gains[unit]
            tilt += delta * gains[unit] * load(scores, (unit, column))
        mean, tilt, scale = mean * (1 / units), tilt * (1 / units), load(scores, (units, column))
        for unit in range(units):
            delta = load(out, (unit, column)) * gains[unit] - mean
            store(out, (unit, column), (delta - tilt * load(scores, (unit, column))) * scale)


@kernel
def norm_gradients(
    layer: Any, grads: np.ndarray, values: np.ndarray, deltas: np.ndarray, samples: int
) -> None:
    for unit in range(layer.n_out):
        row, gain, shift = layer.normalized + unit, splat(0.0), splat(0.0)
        for column in range(0, samples, LANES):
            gain += load(deltas, (row, column)) * load(values, (row, column))
            shift += load(deltas, (row, column))
        grads[layer.norm + unit] = total(gain)
        grads[layer.norm + layer.n_out + unit] = total(shift)
