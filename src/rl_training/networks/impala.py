"""The residual encoder of IMPALA (Espeholt et al., 2018)."""

import itertools

from torch import Tensor, nn

from rl_training.networks.mlp import require_trainable

_CHANNELS = (16, 32, 32)  # of each stage, at a width of 1


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def impala(channels: int, width: float) -> nn.Sequential:
    """Three stages, each a convolution, a pooling that halves the sides, and two blocks."""
    widths = [max(1, round(width * size)) for size in _CHANNELS]
    require_trainable(sum(5 * 9 * size**2 for size in widths))
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise([channels, *widths]):
        layers += [nn.Conv2d(n_in, n_out, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [_Block(n_out), _Block(n_out)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten())
