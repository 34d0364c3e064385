"""Choosing a batch from replay, into arrays of a fixed shape."""

import numpy as np

from rl_training.compiler.scalar.methods import compiled
from rl_training.replay.replay import AgentReplay


def fill_layer_noise(rng: np.random.Generator, out: np.ndarray) -> np.ndarray:
    """sign(x) * sqrt(|x|) of standard normal x, as in Fortunato et al. (2018)."""
    rng.standard_normal(dtype=np.float32, out=out)
    return np.copysign(np.sqrt(np.abs(out)), out, out=out)


class Sampler:
    """All that one update reads and writes, apart from replay's rows. It is refilled in place."""

    def __init__(
        self, replay: AgentReplay, batch_size: int, noise_size: int = 0, layer_noise_size: int = 0
    ) -> None:
        replay.open()
        self.replay, self._rng = replay, replay.rng
        self.indices = np.zeros(batch_size, np.int64)
        self.weights = np.ones(batch_size, np.float32)  # importance weights
        steps = 1 if replay.sequences is None else replay.sequences.length
        self.noise = np.zeros((noise_size * steps, batch_size), np.float32)  # standard normal
        # For the noisy layers of a network, and of its target.
        self.layer_noise = np.zeros((2, layer_noise_size), np.float32)
        self.images = [  # of `obs` and `next_obs`
            np.zeros((2, batch_size, *image.shape), np.uint8) for image in replay.obs_layout.images
        ]
        self.losses = np.zeros(batch_size, np.float32)  # written by the update
        self._noisy, self._noisy_layers = noise_size > 0, layer_noise_size > 0
        self._points = np.zeros(batch_size)
        self._choose = compiled(self._choose_rows)
        if replay.priorities is not None:
            self.reprioritize = compiled(replay.priorities.update, self.indices, self.losses)

    def _choose_rows(self, beta: float) -> None:
        priorities, filled = self.replay.priorities, len(self.replay)
        for sample in range(len(self.indices)):
            if priorities is None:  # with a bias below 1e-9
                self.indices[sample] = self._rng.bit_generator.random_raw() % filled
            else:
                self._points[sample] = self._rng.random()
        if priorities is not None:
            priorities.draw(self._points, self.indices, self.weights, beta)

    def sample(self, beta: float = 1.0) -> None:
        self._choose(beta)
        if self._noisy:
            self._rng.standard_normal(dtype=np.float32, out=self.noise)
        if self._noisy_layers:
            fill_layer_noise(self._rng, self.layer_noise)
