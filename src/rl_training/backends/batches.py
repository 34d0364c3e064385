"""From a sampler's rows of replay to the tensors that a learner takes, for both backends.

`gather` does what needs NumPy. `learn` is all in torch, so it is compiled with the update. Of its
three parts, `compute` runs on the learner's device, and `inputs` and `keep` on the host.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch, Learner, SequenceBatch
from rl_training.networks.encoders import Inputs
from rl_training.replay.replay import MASK_BITS
from rl_training.replay.sampler import Sampler
from rl_training.spaces.normalizer import LIMIT, SCALE, SHIFT


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    """`tree` is a tensor, None, or a list, tuple or named tuple of such trees."""
    if not isinstance(tree, list | tuple):
        return None if tree is None else function(tree)
    items = [map_tensors(item, function) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def send(tree: Any, device: torch.device) -> Any:
    if device.type == "cuda":  # a copy from ordinary memory would wait for the device
        return map_tensors(tree, lambda x: x.pin_memory().to(device, non_blocking=True))
    return tree if device.type == "cpu" else map_tensors(tree, lambda x: x.to(device))


def copied(tensor: Tensor) -> Tensor:
    """A copy, which the learner is free to change."""
    return tensor.clone(memory_format=torch.contiguous_format)


def as_inputs(parts: list[Tensor]) -> Inputs:
    return parts[0] if len(parts) == 1 else parts


def normalized(features: Tensor, scaling: Tensor | None) -> Tensor:
    if scaling is None:
        return features
    shift, scale = scaling[SHIFT], scaling[SCALE]
    clipped = ((features - shift) * scale).clamp(-LIMIT, LIMIT)
    return torch.where((shift == 0) & (scale == 1), features, clipped)  # unscaled ones stay whole


class Batches(ABC):
    """`scaling` is a normalizer's."""

    gathers = True  # whether `gather` has anything to do

    def __init__(self, learner: Learner, sampler: Sampler, scaling: np.ndarray | None) -> None:
        self._learner, self._sampler, self._replay = learner, sampler, sampler.replay
        self._layout = self._replay.layout
        arrays = (self._replay.rows, sampler.noise, sampler.layer_noise, sampler.losses)
        self._rows, self._noise, self._layer_noise, self._losses = map(torch.from_numpy, arrays)
        self._scaling = None if scaling is None else torch.from_numpy(scaling)
        extremes = self._replay.return_range
        self._return_range = None if extremes is None else torch.from_numpy(extremes)
        self.batch_axes = [(self._noise, 1)]  # of the tensors that `learn` starts from

    @abstractmethod
    def gather(self) -> None: ...

    @abstractmethod
    def batch(self) -> Batch: ...

    def _sample_losses(self, losses: Tensor) -> Tensor:
        return losses

    def learn(self) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self.keep(self.compute(*send(self.inputs(), self._learner.device)))

    def inputs(self) -> tuple[Tensor | None, Batch]:
        return None if self._return_range is None else copied(self._return_range), self.batch()

    def compute(self, return_range: Tensor | None, batch: Batch) -> list[Tensor]:
        losses = self._learner.learn(self._learner.prepared(batch, return_range))
        return [losses.detach()] if self._learner.settings.prioritized else []

    def keep(self, results: list[Tensor]) -> None:
        for losses in results:  # priorities are on the host, so this waits
            self._losses.copy_(self._sample_losses(losses.cpu()))

    def _observations(self, features: Tensor, images: list[Tensor]) -> Inputs:
        return as_inputs([copied(normalized(features, self._scaling)), *images])

    def _with_actions(self, rows: Tensor, last_rows: Tensor, noise: Tensor, **fields: Any) -> Batch:
        """`rows` begin the samples' n-step windows, and `last_rows` end them."""
        actions, allowed = rows[:, self._layout.action : self._layout.next_obs], None
        if self._replay.masked:
            bits = last_rows[:, self._layout.mask :, None].long() >> torch.arange(MASK_BITS) & 1
            allowed = copied(bits.flatten(1)[:, : self._replay.action_size] == 0)
        noisy = self._layer_noise.numel()
        return Batch(
            actions=copied(actions if self._learner.settings.continuous else actions[:, 0].long()),
            next_allowed=allowed,
            noise=copied(noise.T),
            layer_noise=tuple(copied(self._layer_noise)) if noisy else (None, None),
            **fields,
        )


class _Transitions(Batches):
    def __init__(self, learner: Learner, sampler: Sampler, scaling: np.ndarray | None) -> None:
        super().__init__(learner, sampler, scaling)
        self._indices, self._weights = map(torch.from_numpy, (sampler.indices, sampler.weights))
        self._images = [torch.from_numpy(images) for images in sampler.images]
        self.gathers = bool(self._images)
        self.batch_axes += [(self._indices, 0), (self._weights, 0), *((x, 1) for x in self._images)]

    def gather(self) -> None:
        self._replay.gather_images(self._sampler.indices, self._sampler.images)

    def batch(self) -> Batch:
        rows, at = self._rows.index_select(0, self._indices), self._layout
        following = rows[:, at.next_obs : at.reward]
        return self._with_actions(
            rows,
            rows,
            self._noise,
            obs=self._observations(rows[:, : at.action], [x[0] for x in self._images]),
            next_obs=self._observations(following, [x[1] for x in self._images]),
            rewards=copied(rows[:, at.reward]),
            discounts=copied(rows[:, at.discount] * (1 - rows[:, at.done])),
            weights=copied(self._weights),
        )


@functools.lru_cache(maxsize=8)
def _repeats(length: int) -> tuple[np.ndarray, np.ndarray]:
    """For sequences of 1 to `length` steps, each a column: the step in each row, and its share."""
    counts = np.arange(1, length + 1)
    time = np.arange(length)[:, None] % counts
    return time, (1 / (counts * ((length - 1 - time) // counts + 1))).astype(np.float32)


class _Sequences(Batches):
    """The samples are the steps of the drawn sequences, as (steps, sequences) flattened.

    A short sequence fills its column by repeating its steps, which then share their weight.
    """

    def __init__(
        self, learner: Learner, sampler: Sampler, scaling: np.ndarray | None, fixed: bool
    ) -> None:
        super().__init__(learner, sampler, scaling)
        replay = sampler.replay
        assert replay.sequences is not None
        self._sequences, self._fixed = replay.sequences, fixed
        self._memory = torch.from_numpy(replay.sequences.memory)
        self._arrays: dict[str, np.ndarray] = {}
        self._inputs: dict[str, Tensor] = {}  # the same memory
        self._columns = np.arange(len(sampler.indices))
        self._images = range(len(learner.obs.images))

    def gather(self) -> None:
        sampler, replay, sequences, columns = (
            self._sampler,
            self._replay,
            self._sequences,
            self._columns,
        )
        spans = sequences.spans(sampler.indices, self._fixed)
        rows, width = spans.rows, len(columns)
        rewards, dones = (
            replay.rows[:, at][rows] for at in (replay.layout.reward, replay.layout.done)
        )
        targets = sequences.targets(spans, rewards, dones, self._learner.settings.gamma)
        counts = np.bincount(targets.column)
        length = sequences.length if self._fixed else int(counts.max())
        time, shares = (table.take(counts - 1, axis=1) for table in _repeats(length))
        entries = time + (counts.cumsum() - counts)
        positions = time * width + columns
        next_positions = positions + targets.steps[entries] * width
        arrays = {
            "rows": rows,
            "burn_in": spans.burn_in,
            "burned": spans.burned[None],
            "first_rows": rows.take(positions),
            "last_rows": rows.take(next_positions - width),
            "positions": positions,
            "next_positions": next_positions,
            "rewards": targets.rewards[entries],
            "discounts": targets.discounts[entries],
            "shares": shares,
            "weights": shares * (length * sampler.weights),
        }
        if self._images:
            parts = ((rows[:1], False), (rows, True), (spans.burn_in, False))
            each = zip(*(replay.observations(*part)[1:] for part in parts), strict=True)
            for number, (first, following, before) in enumerate(each):
                arrays[f"image{number}"] = np.concatenate([first, following])
                arrays[f"burn_in_image{number}"] = before
        self._keep(arrays)

    def _keep(self, arrays: dict[str, np.ndarray]) -> None:
        if self._fixed and self._inputs:
            for name, array in arrays.items():
                self._arrays[name][:] = array
            return
        self._arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        self._inputs = {name: torch.from_numpy(array) for name, array in self._arrays.items()}
        self.batch_axes[:] = [(tensor, 1) for tensor in self._inputs.values()]
        self.batch_axes += [(self._noise, 1)] * bool(self._learner.noise_size)

    def batch(self) -> Batch:
        given, at, table = self._inputs, self._layout, self._rows
        rows, before = table[given["rows"]], given["burn_in"]
        features = torch.cat([rows[:1, :, : at.action], rows[:, :, at.next_obs : at.reward]])
        burn_in = burn_in_memory = None
        if len(before):
            images = [given[f"burn_in_image{number}"] for number in self._images]
            burn_in = self._observations(table[:, : at.action][before], images)
            burn_in_memory = copied(self._memory[before[0]])

        noise = self._noise.view(self._learner.noise_size, self._sequences.length, rows.shape[1])

        def by_sample(*names: str) -> dict[str, Any]:
            return {name: copied(given[name].flatten()) for name in names}

        return self._with_actions(
            table[given["first_rows"].flatten()],
            table[given["last_rows"].flatten()],
            noise[:, : len(given["positions"])].flatten(1),
            obs=(),
            next_obs=(),
            **by_sample("rewards", "discounts", "weights"),
            sequences=SequenceBatch(
                obs=self._observations(features, [given[f"image{n}"] for n in self._images]),
                memory=copied(self._memory[given["rows"][0]]),
                burn_in=burn_in,
                burned=copied(given["burned"][0]),
                burn_in_memory=burn_in_memory,
                **by_sample("positions", "next_positions"),
            ),
        )

    def _sample_losses(self, losses: Tensor) -> Tensor:
        shares = self._inputs["shares"]
        return (losses.view_as(shares) * shares).sum(0)


def batches_for(
    learner: Learner, sampler: Sampler, scaling: np.ndarray | None, fixed_shapes: bool
) -> Batches:
    if sampler.replay.sequences is None:
        return _Transitions(learner, sampler, scaling)
    return _Sequences(learner, sampler, scaling, fixed_shapes)
