"""Fully connected networks, plain and residual."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from rl_training.config.groups import Network
from rl_training.machine import require_memory

# Parameters, target, two Adam moments, gradient, and room for a step: six float32 in all.
_BYTES_PER_PARAMETER = 24


def require_trainable(parameters: int) -> None:
    what = f"Training a network of {parameters:,} parameters"
    require_memory(parameters * _BYTES_PER_PARAMETER, what, "Use smaller hidden_sizes.")


class Mlp(nn.Module):
    """Linear layers of `sizes` (input, hidden layers, output) with a ReLU, or else an ELU, between.

    The last `noisy_layers` also learn a scale for factorised noise on each weight and bias
    (Fortunato et al., 2018). With `layer_norm`, each hidden layer is normalised (Ba et al., 2016).
    Its weights then only grow, which slows learning, unless `weight_norm` has the optimizer
    rescale them after each step (Lyle et al., 2024).
    """

    def __init__(
        self,
        sizes: Sequence[int],
        noisy_layers: int = 0,
        layer_norm: bool = False,
        elu: bool = False,
        weight_norm: bool = False,
    ) -> None:
        super().__init__()
        self.sizes, self.elu, self.weight_norm = tuple(sizes), elu, weight_norm
        shapes = list(itertools.pairwise(sizes))
        noisy = shapes[len(shapes) - noisy_layers :]
        require_trainable(sum((n_in + 1) * n_out for n_in, n_out in shapes + noisy))
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in sizes[1:-1] if layer_norm)
        self.layers = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in shapes)
        self.scales = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in noisy)
        for scale, (n_in, _) in zip(self.scales, noisy, strict=True):
            for parameter in scale.parameters():
                nn.init.constant_(parameter, 0.5 / n_in**0.5)
        self._noise_sizes = [size for shape in noisy for size in shape]
        self.noise_size = sum(self._noise_sizes)
        if weight_norm:
            self.normalize_weights()

    def normalize_weights(self) -> None:
        """Give each hidden unit's weights a norm of 1, unless they are frozen."""
        with torch.no_grad():
            for layer in itertools.islice(self.layers, len(self.norms)):
                weight = cast(Tensor, layer.weight)
                if weight.requires_grad:
                    weight.mul_((weight.square().sum(1, keepdim=True) + 1e-12).rsqrt())

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` is (noise_size,) or (B, noise_size): by layer, inputs and then outputs."""
        activation = nn.functional.elu if self.elu else nn.functional.relu
        first_noisy = len(self.layers) - len(self.scales)
        factors = iter(() if noise is None else noise.split(self._noise_sizes, dim=-1))
        for depth, layer in enumerate(self.layers):
            if depth and self.norms:
                x = self.norms[depth - 1](x)
            inputs = activation(x) if depth else x
            x = layer(inputs)
            if noise is not None and depth >= first_noisy:
                x = x + self.scales[depth - first_noisy](inputs * next(factors)) * next(factors)
        return x


class ResidualMlp(nn.Module):
    """`sizes` are the input, the blocks' width, each block's inner width, and the output.

    A block adds two layers of its normalised input to that input, as in SimBa (Lee et al., 2025).
    """

    noise_size = 0

    def __init__(self, sizes: Sequence[int], elu: bool = False) -> None:
        super().__init__()
        n_in, width, *inner, n_out = sizes
        require_trainable(width * (n_in + 2 * sum(inner) + n_out))
        self.first = nn.Linear(n_in, width)
        self.blocks, activation = nn.ModuleList(), nn.ELU if elu else nn.ReLU
        for size in inner:
            layers = nn.Linear(width, size), activation(), nn.Linear(size, width)
            self.blocks.append(nn.Sequential(nn.LayerNorm(width), *layers))
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, n_out))

    def forward(self, x: Tensor, noise: None = None) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def mlp_for(
    settings: Network, sizes: Sequence[int], noisy_layers: int = 0, elu: bool = False
) -> Mlp | ResidualMlp:
    if settings.residual:
        return ResidualMlp(sizes, elu)
    return Mlp(sizes, noisy_layers, settings.layer_norm, elu, settings.weight_norm)
