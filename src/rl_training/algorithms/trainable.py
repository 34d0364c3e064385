"""A network with its target copy and its Adam state, each in one flat buffer."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from rl_training.native.pages import zeroed_bytes
from rl_training.storage.tree import Tree, read_into

_VECTOR = 16  # float32 numbers in the widest SIMD register


class Trainable:
    """The parameters of `online` and `target` are views of `params` and `target_params`."""

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        learning_rate: float,
        max_grad_norm: float | None,
    ) -> None:
        self.max_grad_norm, self._full_rate = max_grad_norm, learning_rate
        self.learning_rate = np.array([learning_rate], float)
        self._rate = torch.from_numpy(self.learning_rate)[0]  # so compiled code reads it in place
        self.online: Any = network.to(device)
        self.target: Any = copy.deepcopy(self.online).requires_grad_(False).eval()
        self._named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.parameters = list(self._named.values())
        self._size = sum(parameter.numel() for parameter in self.parameters)
        length = (self._size // _VECTOR + 2) * _VECTOR
        self.params, self.target_params, self.first_moment, self.second_moment, self.grads = (
            torch.from_numpy(memory.view(np.float32)).to(device)
            for memory in zeroed_bytes([4 * length] * 5)
        )
        for module, flat in ((self.online, self.params), (self.target, self.target_params)):
            for name, view in self.views(flat).items():
                parameter = module.get_parameter(name)
                parameter.data = view.copy_(parameter.detach())
        self._step = torch.zeros((), dtype=torch.float32, device=device)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A flat buffer's parts, with the names and shapes of the parameters."""
        parts = flat[: self._size].split([parameter.numel() for parameter in self.parameters])
        named = zip(self._named.items(), parts, strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in named}

    def descend(self, loss: Tensor, step: int) -> None:
        """Take Adam's `step`-th step, counted from 1."""
        self.step(gradients(loss, self)[0], step)

    def step(self, grads: list[Tensor], step: int) -> None:
        with torch.no_grad():
            torch.cat([grad.reshape(-1) for grad in grads], out=self.grads[: self._size])
            clipped = self.grads
            if self.max_grad_norm is not None:
                clipped = clipped * (self.max_grad_norm / (clipped.norm() + 1e-6)).clamp(max=1)
            adam(
                [self.params],
                [clipped],
                [self.first_moment],
                [self.second_moment],
                [],
                [self._step.fill_(step - 1)],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._rate if self.params.is_cpu else self.learning_rate.item(),
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )

    def scale_rate(self, fraction: float) -> None:
        self.learning_rate[0] = fraction * self._full_rate

    def move_target(self, tau: float) -> None:
        self.target_params.lerp_(self.params, tau)

    def copy_to_target(self) -> None:
        self.target_params.copy_(self.params)

    def buffers(self) -> dict[str, Tensor]:
        return {
            "online": self.params,
            "target": self.target_params,
            "first_moment": self.first_moment,
            "second_moment": self.second_moment,
        }

    def _fixed(self, module: nn.Module) -> dict[str, Tensor]:
        """What a user's encoder holds but does not train: frozen parameters and buffers."""
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        return {name: tensor.data for name, tensor in tensors.items() if name not in self._named}

    def _modules(self) -> list[nn.Module]:
        return [*self.online.modules(), *self.target.modules()]

    def state(self) -> Tree:
        parts = {role: self.views(flat.cpu()) for role, flat in self.buffers().items()}
        parts |= {"fixed": self._fixed(self.online), "target_fixed": self._fixed(self.target)}
        return {
            role: {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
            for role, tensors in parts.items()
        } | {"training": [module.training for module in self._modules()]}

    def restore(self, state: Tree) -> None:
        parts = [(role, self.views(flat)) for role, flat in self.buffers().items()]
        parts.append(("fixed", self._fixed(self.online)))
        parts.append(
            ("target_fixed" if "target_fixed" in state else "fixed", self._fixed(self.target))
        )
        for module, training in zip(self._modules(), state.get("training", ()), strict=False):
            module.training = bool(training)
        for role, tensors in parts:
            for name, tensor in tensors.items():
                on_host = tensor.cpu().contiguous()
                read_into(on_host.numpy(), state[role][name])
                if on_host is not tensor:
                    tensor.copy_(on_host)


def gradients(loss: Tensor, *parts: Trainable) -> list[list[Tensor]]:
    """For each part, the gradient of each of its parameters."""
    parameters = [parameter for part in parts for parameter in part.parameters]
    grads = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return [list(itertools.islice(grads, len(part.parameters))) for part in parts]
