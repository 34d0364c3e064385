"""From a draw of replay to the tensors that a learner takes."""

import numpy as np
import torch
from torch import Tensor

from rl_training.algorithms.learner import Batch, Learner, SequenceBatch
from rl_training.data.agent_replay import AgentReplay, Draw
from rl_training.networks.encoders import Inputs


def send(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # a copy from ordinary memory would wait for the device
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def send_inputs(parts: list[np.ndarray], device: torch.device) -> Inputs:
    tensors = [send(part, device) for part in parts]
    return tensors[0] if len(tensors) == 1 else tensors


class TorchUpdate:
    def __init__(self, learner: Learner, replay: AgentReplay, draw: Draw) -> None:
        self._learner, self._replay, self._draw = learner, replay, draw

    def __call__(self) -> None:
        draw = self._draw
        batch, columns = (
            self._transitions() if self._replay.sequences is None else self._sequences()
        )
        losses = self._learner.learn(batch)
        if self._learner.settings.prioritized:  # priorities are on the host, so this waits
            on_host = losses.detach().cpu().numpy()
            draw.losses[:] = np.bincount(columns, on_host) / np.bincount(columns)

    def _send(self, array: np.ndarray) -> Tensor:
        return send(array, self._learner.device)

    def _parts(self, rows: np.ndarray, following: bool) -> list[np.ndarray]:
        features, *images = self._replay.observations(rows, following)
        normalizer = self._draw.normalizer
        return [features if normalizer is None else normalizer.features(features), *images]

    def _observations(self, rows: np.ndarray, following: bool) -> Inputs:
        return send_inputs(self._parts(rows, following), self._learner.device)

    def _batch(self, rows: np.ndarray, last_rows: np.ndarray, **fields: object) -> Batch:
        """`rows` begin the samples' n-step windows, and `last_rows` end them."""
        draw, allowed = self._draw, self._replay.allowed(last_rows)
        actions = draw.rows[rows, draw.layout.action : draw.layout.next_obs]
        noisy = draw.layer_noise.size
        return Batch(
            actions=self._send(
                actions if self._learner.settings.continuous else actions[:, 0].astype(np.int64)
            ),
            next_allowed=None if allowed is None else self._send(allowed),
            noise=self._send(draw.noise.T),
            layer_noise=tuple(self._send(draw.layer_noise)) if noisy else (None, None),
            **fields,  # type: ignore[arg-type]
        )

    def _transitions(self) -> tuple[Batch, np.ndarray]:
        draw, rows = self._draw, self._draw.indices
        rewards, discounts, dones = draw.rows[rows, draw.layout.reward : draw.layout.mask].T
        batch = self._batch(
            rows,
            rows,
            obs=self._observations(rows, False),
            next_obs=self._observations(rows, True),
            rewards=self._send(rewards),
            discounts=self._send(discounts * (1 - dones)),
            weights=self._send(draw.weights),
        )
        return batch, np.arange(len(rows))

    def _sequences(self) -> tuple[Batch, np.ndarray]:
        """The samples are all steps of the drawn sequences. Also returns each one's sequence."""
        draw, replay, sequences = self._draw, self._replay, self._replay.sequences
        assert sequences is not None
        windows, width = sequences.windows(draw.indices, replay.added), len(draw.indices)
        rows, burn_in = windows.rows, windows.burn_in
        rewards, dones = (draw.rows[rows, at] for at in (draw.layout.reward, draw.layout.done))
        time, column, steps, rewards, discounts = sequences.targets(
            windows, rewards, dones, self._learner.settings.gamma
        )
        parts = zip(self._parts(rows[:1], False), self._parts(rows, True), strict=True)
        burning = windows.burned.any()
        weights = (draw.weights / np.bincount(column))[column] * (len(column) / width)
        batch = self._batch(
            rows[time, column],
            rows[time + steps - 1, column],
            obs=(),
            next_obs=(),
            rewards=self._send(rewards),
            discounts=self._send(discounts),
            weights=self._send(weights.astype(np.float32)),
            sequences=SequenceBatch(
                obs=send_inputs([np.concatenate(part) for part in parts], self._learner.device),
                memory=self._send(sequences.memory[rows[0]]),
                burn_in=self._observations(burn_in, False) if burning else None,
                burned=self._send(windows.burned),
                burn_in_memory=self._send(sequences.memory[burn_in[0]]) if burning else None,
                positions=self._send(time * width + column),
                next_positions=self._send((time + steps) * width + column),
            ),
        )
        return batch, column
