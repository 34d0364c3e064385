"""Convolutions with ReLUs, for a vector of samples at a time.

Each pixel of each channel is one vector, with a sample in each lane. A filter then finds its
inputs through two small tables of offsets, and no patch is ever copied.
"""

from typing import NamedTuple

import numpy as np

from rl_training.compiling import Entry, kernel
from rl_training.fused.buffers import aligned
from rl_training.fused.matmul import convolve, correlate, matmul, matrix, spread, transpose
from rl_training.fused.mlp import Weights
from rl_training.fused.simd import LANES, load, load_bytes, padded, splat, store, total, where
from rl_training.fused.tiles import BIAS_RELU

# `taps` counts a filter's weights, and `positions` the places where it is applied. `weight` and
# `bias` point into the parameters, `input` and `output` into an arena, `table` into `offsets`.
CONV_LAYER = np.dtype(
    [
        (name, np.intp)
        for name in ("filters", "taps", "positions", "weight", "bias", "input", "output", "table")
    ]
)

_CHUNK = 50  # positions whose inputs fit the first-level cache while their gradient is summed


class Convolutions(NamedTuple):
    layers: np.ndarray
    offsets: np.ndarray  # for each layer, those of its taps and then those of its positions


class ConvNet(NamedTuple):
    layers: np.ndarray
    offsets: np.ndarray
    images: np.ndarray  # (2, batch, pixels) uint8: the draw's `obs` and `next_obs`
    values: np.ndarray  # (shards, vectors of samples, arena, LANES), the pixels first
    deltas: np.ndarray  # (shards, arena, LANES)
    block: np.ndarray  # (shards, LANES, LANES)


def _tables(weights: Weights) -> tuple[Convolutions, int]:
    """The layers and their offsets, and the size of an arena for all of their values."""
    layers, offsets = np.zeros(len(weights.convolutions), CONV_LAYER), []
    shape, parameter, start, table = weights.image_shape, 0, 0, 0
    for depth, (filters, size, stride) in enumerate(weights.convolutions):
        pixels = np.arange(np.prod(shape)).reshape(shape)
        taps = pixels[:, :size, :size]
        positions = pixels[0, : shape[1] - size + 1 : stride, : shape[2] - size + 1 : stride]
        bias, end = parameter + filters * taps.size, start + pixels.size
        layers[depth] = (filters, taps.size, positions.size, parameter, bias, start, end, table)
        offsets += [taps.ravel(), positions.ravel()]
        shape, parameter, start = (filters, *positions.shape), bias + filters, end
        table += taps.size + positions.size
    return Convolutions(layers, np.concatenate(offsets)), start + int(np.prod(shape))


def make_convnet(weights: Weights, images: np.ndarray, shards: int, samples: int) -> ConvNet:
    tables, arena = _tables(weights)
    return ConvNet(
        *tables,
        images=images.reshape(2, images.shape[1], -1),
        values=aligned(shards, -(-samples // LANES), arena, LANES),
        deltas=aligned(shards, arena, LANES),
        block=aligned(shards, LANES, LANES),
    )


@kernel
def load_images(conv: ConvNet, following: int, shard: int, first: int, samples: int) -> None:
    """Scale the pixels of `samples` images to [0, 1], and put each image in its lane."""
    pixels, block = conv.images.shape[2], conv.block[shard]
    whole, square = pixels - pixels % LANES, (LANES, LANES)
    for start in range(0, samples, LANES):
        images = conv.images[following, first + start : first + min(start + LANES, samples)]
        values = conv.values[shard, start // LANES]
        for pixel in range(0, whole, LANES):
            for lane in range(len(images)):
                store(block, (lane, 0), load_bytes(images, (lane, pixel)) * (1 / 255))
            transpose(
                matrix(values, pixel * LANES, square, (LANES, 1)),
                matrix(block, 0, square, (LANES, 1)),
            )
        for pixel in range(whole, pixels):
            for lane in range(len(images)):
                values[pixel, lane] = images[lane, pixel] / 255


@kernel
def conv_forward(
    conv: ConvNet, params: np.ndarray, shard: int, samples: int, out: np.ndarray
) -> None:
    """Fill `out`, a row for each of the last layer's values and a column for each sample."""
    for column in range(0, samples, LANES):
        values = conv.values[shard, column // LANES]
        for layer in conv.layers:
            table, width = conv.offsets[layer.table :], layer.positions * LANES
            convolve(
                matrix(values, layer.output * LANES, (layer.filters, width), (width, 1)),
                matrix(params, layer.weight, (layer.filters, layer.taps), (layer.taps, 1)),
                (
                    values[layer.input :],
                    table[: layer.taps],
                    table[layer.taps :][: layer.positions],
                ),
                matrix(params, layer.bias, (layer.filters, 1), (1, 1)),
            )
        last = values[conv.layers[-1].output :]
        for row in range(len(last)):
            store(out, (row, column), load(last, (row, 0)))


@kernel
def conv_backward(
    conv: ConvNet,
    params: np.ndarray,
    grads: np.ndarray,
    shard: int,
    samples: int,
    upstream: np.ndarray,
) -> None:
    """Write the parameters' gradient, given that of `conv_forward`'s `out`."""
    deltas, last = conv.deltas[shard], conv.layers[-1]
    for at in range(last.bias + last.filters):
        grads[at] = 0.0
    for column in range(0, samples, LANES):
        values = conv.values[shard, column // LANES]
        for row in range(last.output, len(deltas)):
            store(deltas, (row, 0), load(upstream, (row - last.output, column)))
        for depth in range(len(conv.layers) - 1, -1, -1):
            layer = conv.layers[depth]
            for unit in range(layer.filters):
                first, sums = layer.output + unit * layer.positions, splat(0.0)
                for row in range(first, first + layer.positions):
                    delta = where(load(values, (row, 0)) > 0, load(deltas, (row, 0)), 0.0)
                    store(deltas, (row, 0), delta)
                    sums += delta
                grads[layer.bias + unit] += total(sums)

            table, width = conv.offsets[layer.table :], layer.positions * LANES
            taps, positions = table[: layer.taps], table[layer.taps :][: layer.positions]
            for start in range(0, layer.positions, _CHUNK):
                correlate(
                    matrix(grads, layer.weight, (layer.filters, layer.taps), (layer.taps, 1)),
                    matrix(
                        deltas, (layer.output + start) * LANES, (layer.filters, width), (width, 1)
                    ),
                    (values[layer.input :], taps, positions[start : start + _CHUNK]),
                )
            if depth:
                for row in range(layer.input, layer.output):
                    store(deltas, (row, 0), 0.0)
                spread(
                    (deltas[layer.input :], taps, positions),
                    matrix(params, layer.weight, (layer.taps, layer.filters), (1, layer.taps)),
                    matrix(deltas, layer.output * LANES, (layer.filters, width), (width, 1)),
                )


@Entry
def encode(
    tables: Convolutions, params: np.ndarray, room: np.ndarray, images: np.ndarray, out: np.ndarray
) -> None:
    """For acting: one image at a time, with its patches copied so that positions fill the lanes."""
    x, patches, y = room[0], room[1], room[2]
    for sample in range(len(images)):
        image = images[sample]
        for pixel in range(len(image)):
            x[pixel] = image[pixel] * np.float32(1 / 255)
        for layer in tables.layers:
            table, width = tables.offsets[layer.table :], padded(layer.positions)
            positions = table[layer.taps :][: layer.positions]
            for tap in range(layer.taps):
                source, row = x[table[tap] :], patches[tap * width :]
                for position in range(len(positions)):
                    row[position] = source[np.uintp(positions[position])]
            matmul(
                matrix(y, 0, (layer.filters, width), (width, 1)),
                matrix(params, layer.weight, (layer.filters, layer.taps), (layer.taps, 1)),
                matrix(patches, 0, (layer.taps, width), (width, 1)),
                matrix(params, layer.bias, (layer.filters, 1), (1, 1)),
                BIAS_RELU,
            )
            for unit in range(layer.filters):
                for at in range(0, layer.positions, LANES):
                    store(x, unit * layer.positions + at, load(y, unit * width + at))
        for feature in range(out.shape[1]):
            out[sample, feature] = x[feature]


class ImageEncoder:
    """From uint8 images (N, channels, height, width) to the last convolution's values (N, size)."""

    def __init__(self, weights: Weights) -> None:
        tables, arena = _tables(weights)
        layers = tables.layers
        self._size = arena - int(layers[-1]["output"])
        patches = np.maximum(layers["taps"], layers["filters"]) * (layers["positions"] + LANES)
        room = aligned(3, -(-max(arena, int(patches.max())) // LANES) * LANES + LANES)
        self._fixed = (tables, weights.params, room)
        self._encode = encode.compile_for(*self._fixed, np.zeros((1, 1), np.uint8), room)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        out = np.empty((len(images), self._size), np.float32)
        self._encode(*self._fixed, np.ascontiguousarray(images).reshape(len(images), -1), out)
        return out
