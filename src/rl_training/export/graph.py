"""An agent's whole greedy policy as one torch module, from raw observations to actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_training.agents.agent import Agent
from rl_training.backends.batches import normalized
from rl_training.envs.actions import BoxActions, DiscreteActions
from rl_training.envs.leaves import Categories, Leaf, Pixels
from rl_training.envs.observations import MASK_KEY, Place

MEMORY = "memory"


def input_name(place: Place) -> str:
    return ".".join(["obs", *map(str, place)])


def input_dtype(leaf: Leaf) -> type:
    if isinstance(leaf, Pixels) and leaf.high == 255:
        return np.uint8
    return np.int64 if isinstance(leaf, Categories) else np.float32


def _encoded(leaf: Leaf, values: Tensor) -> Tensor:
    """The leaf's `encode`, without its checks."""
    if isinstance(leaf, Pixels):
        values = values if leaf.high == 255 else (values * (255 / leaf.high)).round()
        return (values.movedim(-1, -3) if leaf.channels_last else values).reshape(
            -1, *leaf.image.shape
        )
    if isinstance(leaf, Categories):
        counts, starts = leaf.counts.ravel(), np.broadcast_to(leaf.starts, leaf.shape).ravel()
        entries = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
        choices = np.concatenate(
            [start + np.arange(n) for start, n in zip(starts, counts, strict=True)]
        )
        return (values.reshape(-1, len(counts))[:, entries] == torch.from_numpy(choices)).float()
    return values.reshape(-1, leaf.size)


def _decoded(actions: BoxActions | DiscreteActions, outputs: Tensor) -> Tensor:
    if isinstance(actions, DiscreteActions):
        return torch.from_numpy(actions.decode_batch(np.arange(actions.size)))[outputs.argmax(1)]
    low, high = (torch.tensor(bound) for bound in (actions.low, actions.high))
    centre, half_range = (torch.tensor(array) for array in (actions.center, actions.half_range))
    scaled = outputs.reshape(-1, *low.shape) * half_range + centre
    scaled = scaled if low.is_floating_point() else scaled.round()
    return scaled.maximum(low.to(scaled)).minimum(high.to(scaled)).to(low.dtype)


class PolicyGraph(nn.Module):
    """It takes the tensors of `input_names` and gives those of `output_names`, all as batches."""

    def __init__(self, agent: Agent, masked: bool) -> None:
        super().__init__()
        self._actions = agent.actions
        self._leaves, self._normalizer = agent.observations.leaves, agent.normalizer
        self._learner: Any = agent.executor.learner
        self.networks = nn.ModuleList(part.online for part in self._learner.trainables.values())
        discrete, recurrent = not self._actions.continuous, bool(self._learner.memory_size)
        in_obs, key = agent.observations.has_mask, agent.observations.mask_key
        parts = [input_name(place) for place in self._leaves if place[:1] == (key,)]
        self.mask_names = (parts or [MASK_KEY] * masked) if discrete else []
        self.input_names = list(map(input_name, self._leaves))
        self.input_names += [MASK_KEY] * (masked and not in_obs) + [MEMORY] * recurrent
        self.output_names = ["action"] + ["q_values"] * discrete
        self.output_names += ["support", "probabilities"] * self._learner.distributional
        self.output_names += ["next_memory"] * recurrent

    def _forbidden(self, masks: list[Tensor]) -> Tensor:
        """From a flag for each action, or for each choice of each entry of a MultiDiscrete one."""
        assert isinstance(self._actions, DiscreteActions)
        forbidden = torch.cat([(mask == 0).flatten(1).float() for mask in masks], dim=1)
        if len(masks) > 1 or masks[0].shape[1:] != (self._actions.size,):
            forbidden = forbidden[:, torch.from_numpy(self._actions.joined_columns)].sum(-1)
        return forbidden > 0

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        features: list[Tensor] = []
        images: list[Tensor] = []
        for place, leaf in self._leaves.items():
            encoded = _encoded(leaf, inputs[input_name(place)])
            (images if isinstance(leaf, Pixels) else features).append(encoded)
        flat = torch.cat(features, dim=1) if features else torch.zeros(images[0].shape[0], 0)
        if self._normalizer is not None:
            flat = normalized(flat, torch.from_numpy(self._normalizer.scaling))
        obs, memory = [flat, *images] if images else flat, inputs.get(MEMORY)

        outputs, next_memory = self._learner.outputs(obs, None, memory)
        results = {"q_values": self._learner.unscaled(outputs), "next_memory": next_memory}
        if self._learner.distributional:
            support, results["probabilities"] = self._learner.distribution(obs, memory)
            results["support"] = self._learner.unscaled(support)
        if self.mask_names:
            forbidden = self._forbidden([inputs[name] for name in self.mask_names])
            outputs = outputs.masked_fill(forbidden, -torch.inf)
        results["action"] = _decoded(self._actions, outputs)
        return tuple(results[name].clone() for name in self.output_names)
