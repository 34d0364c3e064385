"""From observations to feature vectors: convolutions for images, or the user's own module."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rl_training.errors import ConfigError, InputError, describe, suggest
from rl_training.networks.impala import impala
from rl_training.networks.mlp import require_trainable
from rl_training.networks.motion import OnDifferences
from rl_training.spaces.layout import Image, ObsLayout

Inputs = Tensor | Sequence[Tensor]  # features, or features and then each uint8 image
EncoderFactory = Callable[[tuple[int, ...]], nn.Module]

NATURE_KERNELS = ((8, 4), (4, 2), (3, 1))  # size and stride
NATURE_SMALLEST_SIDE = 36

_KEY = ("algo_kwargs", "encoder")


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


def _nature(image: Image) -> nn.Module:
    return convolutions(image.shape, (32, 64, 64), NATURE_KERNELS, image.padded)


def _wide(image: Image) -> nn.Module:
    return convolutions(image.shape, (128, 128, 512), NATURE_KERNELS, image.padded)


def _small(image: Image) -> nn.Module:
    if min(image.shape[1:]) >= 25:
        return convolutions(image.shape, (32, 64), ((5, 5), (5, 5)), image.padded)
    return convolutions(image.shape, (16,), ((3, 1),), image.padded)


def _auto(image: Image) -> nn.Module:
    return (_nature if min(image.shape[1:]) >= NATURE_SMALLEST_SIDE else _small)(image)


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


_FOR_IMAGES: dict[str, Callable[[Image], nn.Module]] = {
    "auto": _auto,
    "nature": _nature,
    "small": _small,
    "wide": _wide,
    "flatten": lambda image: nn.Flatten(),
}
# Users may have registered these names before we did, and theirs then count.
_WITH_WIDTH: dict[str, Callable[..., nn.Module]] = {
    "impala": lambda image, width: impala(image.shape[0], width),
    "motion": _motion,
}
_REGISTERED: dict[str, EncoderFactory] = {}


def register_encoder(name: str, factory: EncoderFactory) -> None:
    """Let `algo_kwargs.encoder` name `factory(shape)`, a module from (B, *shape) to (B, features).

    It gets each image, as (channels, height, width) floats from 0 to 1. If there are no images it
    gets the feature vector. It stays in eval mode, so that runs repeat.
    """
    if not isinstance(name, str) or not callable(factory):
        raise InputError("register_encoder takes a name, and a function from a shape to a module.")
    key = name.strip().lower().replace("-", "_")
    if key in _FOR_IMAGES or _REGISTERED.setdefault(key, factory) is not factory:
        raise InputError(f"An encoder named {name!r} is registered already.")


class Encoder(nn.Module):
    """Inputs with any leading dimensions to (..., size): encoded images beside plain features."""

    def __init__(self, obs: ObsLayout, name: str, width: float = 1) -> None:
        super().__init__()
        ours = _FOR_IMAGES | {key: partial(make, width=width) for key, make in _WITH_WIDTH.items()}
        names, self.built_in = [*ours, *_REGISTERED], name not in _REGISTERED
        if name not in names:
            raise ConfigError(
                f"algo_kwargs.encoder: there is no encoder {name!r}. {suggest(name, names)} "
                "If a module of yours registers it, add --import MODULE.",
                _KEY,
            )
        if not obs.images and self.built_in and name != "auto":
            raise ConfigError(
                f"algo_kwargs.encoder: {name} is for images, and there are none.", _KEY
            )
        self._of_features = not obs.images and not self.built_in
        self.size = 0 if self._of_features else obs.features
        self.parts = nn.ModuleList()
        for image in [None] if self._of_features else obs.images:
            shape = image.shape if image else (obs.features,)
            try:
                part = ours[name](image) if image and self.built_in else _REGISTERED[name](shape)
                self.parts.append(part.eval())
                with torch.no_grad():
                    self.size += self.parts[-1](torch.zeros(2, *shape)).flatten(1).shape[1]
            except Exception as error:
                problem = (
                    f"algo_kwargs.encoder: {name} fails on the shape {shape}. {describe(error)}"
                )
                raise ConfigError(problem, _KEY) from error

    def forward(self, obs: Inputs) -> Tensor:
        features, *images = [obs] if isinstance(obs, Tensor) else obs
        leading = features.shape[:-1]
        if self._of_features:
            return self.parts[0](features.flatten(0, -2)).reshape(*leading, -1)
        encoded = [features] if features.shape[-1] else []
        for part, image in zip(self.parts, images, strict=True):
            pixels = image.flatten(0, -4)
            if self.built_in:  # quicker, but a `view` in a user's module would not take it
                pixels = pixels.contiguous(memory_format=torch.channels_last)
            # `float()` copies bytes, but would return the caller's own floats.
            pixels = pixels / 255 if pixels.is_floating_point() else pixels.float().div_(255)
            encoded.append(part(pixels).reshape(*leading, -1))
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=-1)
