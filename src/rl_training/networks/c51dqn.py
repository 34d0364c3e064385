"""A stand-alone C51 network with DI-engine's signature and outputs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_training.errors import InputError
from rl_training.networks.images import NATURE_KERNELS, NATURE_SMALLEST_SIDE, convolutions
from rl_training.networks.mlp import Mlp


def _image_encoder(shape: tuple[int, ...], sizes: Sequence[int]) -> nn.Sequential:
    depth = len(NATURE_KERNELS)
    if min(shape[1:]) < NATURE_SMALLEST_SIDE or len(sizes) < depth:
        raise InputError(
            f"An image needs the shape (channels, height, width) with sides of at least "
            f"{NATURE_SMALLEST_SIDE}, and three encoder sizes. Got {shape} and {tuple(sizes)}."
        )
    layers = convolutions(shape, sizes[:depth], NATURE_KERNELS, pad=False)  # as DI-engine's
    features = layers(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(layers, Mlp([features, *(sizes[depth:] or sizes[-1:])]), nn.ReLU())


class C51DQN(nn.Module):
    """A return distribution for each action, from vectors or channels-first images.

    Args:
        obs_shape: `(features,)` or `(channels, height, width)`. uint8 pixels are scaled to [0, 1].
        action_shape: The number of actions.
        encoder_hidden_size_list: The layers' widths. For images, the first three are channels.
        v_min: The lowest atom.
        v_max: The highest atom.
        n_atom: The number of atoms.

    Examples:
        >>> values = C51DQN(obs_shape=4, action_shape=2)(torch.zeros(1, 4))["logit"]
    """

    support: Tensor

    def __init__(
        self,
        obs_shape: int | Sequence[int],
        action_shape: int | Sequence[int],
        encoder_hidden_size_list: Sequence[int] = (128, 128, 64),
        v_min: float = -10,
        v_max: float = 10,
        n_atom: int = 51,
    ) -> None:
        super().__init__()
        shape = tuple(obs_shape) if isinstance(obs_shape, Sequence) else (int(obs_shape),)
        actions = math.prod(action_shape) if isinstance(action_shape, Sequence) else action_shape
        sizes = list(encoder_hidden_size_list)
        if n_atom < 2 or not v_min < v_max:
            problem = f"C51 needs n_atom >= 2 and v_min < v_max, not {n_atom}, {v_min} and {v_max}."
            raise InputError(problem)
        if len(shape) not in (1, 3) or not sizes:
            raise InputError(
                "C51DQN needs an obs_shape of (features,) or (channels, height, width) and at "
                f"least one encoder size. Got {shape} and {sizes}."
            )
        self._images = len(shape) == 3
        if self._images:
            self.encoder = _image_encoder(shape, sizes)
        else:
            self.encoder = nn.Sequential(Mlp([*shape, *sizes]), nn.ReLU())
        self.head = Mlp([sizes[-1], sizes[-1], int(actions) * n_atom])
        self.register_buffer("support", torch.linspace(v_min, v_max, n_atom))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """`logit`: expected values (B, A). `distribution`: probabilities (B, A, n_atom)."""
        x = x / 255 if self._images and x.dtype == torch.uint8 else x
        logits = self.head(self.encoder(x.to(self.support.dtype)))
        distribution = logits.unflatten(-1, (-1, len(self.support))).softmax(-1)
        return {"logit": distribution @ self.support, "distribution": distribution}
