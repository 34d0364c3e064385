"""A first convolution that sees what moves in a stack of frames."""

import torch
from torch import Tensor, nn

_GAIN = 4  # differences are sparse and faint beside a frame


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
        weight = torch.cat([torch.zeros_like(newest), changes], 1) + torch.cat(
            [-changes, newest], 1
        )
        return nn.functional.conv2d(x, weight, layer.bias, layer.stride, layer.padding)
