"""Drawing a batch from replay, into arrays of a fixed shape."""

import numpy as np

from rl_training.compiler.scalar.methods import compiled
from rl_training.config.settings import Memory
from rl_training.replay.priorities import Priorities
from rl_training.replay.replay import AgentReplay
from rl_training.replay.sequences import Sequences
from rl_training.replay.windows import Windows


def fill_layer_noise(rng: np.random.Generator, out: np.ndarray) -> np.ndarray:
    """sign(x) * sqrt(|x|) of standard normal x, as in Fortunato et al. (2018).

    It is written to be compiled.
    """
    rng.standard_normal(None, np.float32, out)
    return np.copysign(np.sqrt(np.abs(out)), out, out)


class Uniform:
    """Draws every row with the same probability, to within 1e-9."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def draw(self, filled: int, rows: np.ndarray, weights: np.ndarray, beta: float) -> None:
        for sample in range(len(rows)):
            rows[sample] = self._rng.bit_generator.random_raw() % filled


class Prioritized:
    """Draws rows in proportion to their priorities, and gives them importance weights."""

    def __init__(self, rng: np.random.Generator, priorities: Priorities, samples: int) -> None:
        self._rng, self._priorities, self._points = rng, priorities, np.zeros(samples)

    def draw(self, filled: int, rows: np.ndarray, weights: np.ndarray, beta: float) -> None:
        for sample in range(len(rows)):
            self._points[sample] = self._rng.random()
        self._priorities.draw(self._points, rows, weights, beta)


class Sampler:
    """All that one update reads and writes, apart from replay's rows. It is refilled in place.

    One part draws the rows, and its `draw` is compiled. If replay holds single steps, `sequences`
    and `windows` then find the steps around them.
    """

    def __init__(
        self,
        replay: AgentReplay,
        batch_size: int,
        noise_size: int = 0,
        layer_noise_size: int = 0,
        window_length: int = 0,
    ) -> None:
        replay.open()
        self.replay, self._rng, settings = replay, replay.rng, replay.settings
        self.indices = np.zeros(batch_size, np.int64)
        self.weights = np.ones(batch_size, np.float32)  # importance weights
        self.losses = np.zeros(batch_size, np.float32)  # written by the update
        self.replay_size = np.ones(1, np.float32)
        self._rows: Uniform | Prioritized = Uniform(self._rng)
        if replay.priorities is not None:
            self._rows = Prioritized(self._rng, replay.priorities, batch_size)
            self.reprioritize = compiled(replay.priorities.update, self.indices, self.losses)
        self._draw = compiled(self._draw_rows)

        self.sequences = self.windows = None
        steps = 1
        if replay.links is not None:
            if isinstance(settings, Memory) and settings.recurrent:
                steps = settings.sequence_length
                self.sequences = Sequences(replay.links, steps, settings.burn_in, settings.n_step)
            self.windows = Windows(replay, steps * batch_size, window_length)

        self.noise = np.zeros((noise_size * steps, batch_size), np.float32)  # standard normal
        # For the noisy layers of a network, and of its target.
        self.layer_noise = np.zeros((2, layer_noise_size), np.float32)
        self._noisy, self._noisy_layers = noise_size > 0, layer_noise_size > 0

    def _draw_rows(self, beta: float) -> None:
        self.replay_size[0] = filled = len(self.replay)
        self._rows.draw(filled, self.indices, self.weights, beta)

    def sample(self, beta: float = 1.0) -> None:
        """It is written to be compiled."""
        self._draw(beta)
        if self._noisy:
            self._rng.standard_normal(dtype=np.float32, out=self.noise)
        if self._noisy_layers:
            fill_layer_noise(self._rng, self.layer_noise)
