"""The built-in encoders of images."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rl_training.errors import InputError
from rl_training.networks.mlp import require_trainable
from rl_training.spaces.layout import Image

NATURE_KERNELS = ((8, 4), (4, 2), (3, 1))  # size and stride
NATURE_SMALLEST_SIDE = 36

_IMPALA_CHANNELS = (16, 32, 32)  # of each stage, at a width of 1
_GAIN = 4  # differences between frames are sparse and faint beside a frame


def _padding(side: int, size: int, stride: int) -> int:
    """The fewest zeros at both ends with which a kernel's last position reaches the last input."""
    return next(
        zeros
        for zeros in itertools.count()
        if side + 2 * zeros >= size and (side + 2 * zeros - size) % stride <= zeros
    )


def convolutions(
    shape: tuple[int, ...], widths: Sequence[int], kernels: Sequence[tuple[int, int]], pad: bool
) -> nn.Sequential:
    """Without `pad`, rows and columns that do not fill a stride are left out.

    With it, the last layer's kernel grows in place of padding, so the head gets no more features.
    """
    layers: list[nn.Module] = []
    sides = list(shape[1:])
    for n_in, n_out, (size, stride) in zip([shape[0], *widths], widths, kernels, strict=False):
        grows = pad and len(layers) == 2 * (len(widths) - 1)
        height, width = sizes = [size + grows * (max(side - size, 0) % stride) for side in sides]
        axes = list(zip(sides, sizes, strict=True))
        rows, columns = zeros = [_padding(*axis, stride) if pad else 0 for axis in axes]
        layers.append(nn.Conv2d(n_in, n_out, (height, width), stride, (rows, columns)))
        layers.append(nn.ReLU(inplace=True))
        sides = [(side + 2 * n - k) // stride + 1 for (side, k), n in zip(axes, zeros, strict=True)]
    return nn.Sequential(*layers, nn.Flatten())


def _nature(image: Image, width: float) -> nn.Module:
    return convolutions(image.shape, (32, 64, 64), NATURE_KERNELS, image.padded)


def _wide(image: Image, width: float) -> nn.Module:
    return convolutions(image.shape, (128, 128, 512), NATURE_KERNELS, image.padded)


def _small(image: Image, width: float) -> nn.Module:
    if min(image.shape[1:]) >= 25:
        return convolutions(image.shape, (32, 64), ((5, 5), (5, 5)), image.padded)
    return convolutions(image.shape, (16,), ((3, 1),), image.padded)


def _auto(image: Image, width: float) -> nn.Module:
    return (_nature if min(image.shape[1:]) >= NATURE_SMALLEST_SIDE else _small)(image, width)


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def _impala(image: Image, width: float) -> nn.Sequential:
    """Three stages of a convolution, a pooling and two residual blocks (Espeholt et al., 2018)."""
    widths = [max(1, round(width * size)) for size in _IMPALA_CHANNELS]
    require_trainable(sum(5 * 9 * size**2 for size in widths))
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise([image.shape[0], *widths]):
        layers += [nn.Conv2d(n_in, n_out, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [_Block(n_out), _Block(n_out)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten())


class OnDifferences(nn.Module):
    """`convolution` of the newest frame and of each frame's difference from the one before it.

    It can express no more than a plain one, but learns small moving things from far fewer samples.
    Differences are linear, so they are taken of the few weights and not of the many pixels.
    """

    def __init__(self, convolution: nn.Conv2d, frames: int) -> None:
        super().__init__()
        self.convolution, self._channels = convolution, convolution.in_channels // frames

    def forward(self, x: Tensor) -> Tensor:
        layer, n = self.convolution, self._channels
        newest, changes = layer.weight[:, :n], _GAIN * layer.weight[:, n:]
        gains = torch.cat([torch.zeros_like(newest), changes], 1)
        weight = gains + torch.cat([-changes, newest], 1)
        return nn.functional.conv2d(x, weight, layer.bias, layer.stride, layer.padding)


def _motion(image: Image, width: float) -> nn.Module:
    """Half of `nature`'s filters, on frame differences, and pooled so that the head is cheap."""
    if image.stack < 2:
        raise InputError("It needs a stack of frames, as FrameStackObservation gives.")
    first, rest = (max(1, round(width * size)) for size in (16, 32))
    require_trainable(17 * rest**2)
    stem, *layers, flatten = convolutions(image.shape, (first, rest), NATURE_KERNELS, image.padded)
    assert isinstance(stem, nn.Conv2d)
    layers += [nn.Conv2d(rest, rest, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.ReLU(), flatten]
    return nn.Sequential(OnDifferences(stem, image.stack), *layers)


IMAGE_ENCODERS: dict[str, Callable[[Image, float], nn.Module]] = {
    "auto": _auto,
    "nature": _nature,
    "small": _small,
    "wide": _wide,
    "flatten": lambda image, width: nn.Flatten(),
    "impala": _impala,
    "motion": _motion,
}
