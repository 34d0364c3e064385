"""Windows of consecutive steps, over a replay that holds single steps and their links."""

import numpy as np

from rl_training.compiler.scalar.methods import compiled
from rl_training.replay.n_step import NStepReturn
from rl_training.replay.replay import AgentReplay

Arrays = dict[str, np.ndarray]


class Windows:
    """From each of up to `samples` rows, the next `length` steps and the n-step transition.

    Both stop at the end of the episode, or at its newest step if it is still running.
    """

    def __init__(self, replay: AgentReplay, samples: int, length: int) -> None:
        assert replay.links is not None
        self._after, self._columns = replay.links.after, replay.columns
        self._n_step, self._length = replay.settings.n_step, length
        self._return = NStepReturn(replay.settings.gamma, self._n_step)
        self._rows = np.zeros((max(length, self._n_step), samples), np.int64)
        self._valid = np.ones(self._rows.shape, np.float32)
        self._last_rows, self._steps = np.zeros((2, samples), np.int64)
        self._rewards, self._discounts = np.zeros((2, samples), np.float32)
        self._info = np.zeros((replay.info.width, samples), np.float32)
        self._values = np.zeros(self._n_step)
        self._fill = compiled(self._fill_samples)

    def _sum(self, field: np.ndarray, column: int, sample: int) -> float:
        for k in range(self._steps[sample]):
            self._values[k] = field[self._rows[k, sample], column]
        return self._return.of(self._values, 0, self._steps[sample])

    def _fill_samples(self, count: int) -> None:
        rows, columns = self._rows, self._columns
        for sample in range(count):
            length = 1
            for time in range(1, len(rows)):
                rows[time, sample] = self._after[rows[time - 1, sample]]
                is_real = rows[time, sample] != rows[time - 1, sample]
                self._valid[time, sample], length = is_real, length + is_real
            self._steps[sample] = steps = min(length, self._n_step)
            self._last_rows[sample] = last = rows[steps - 1, sample]
            going_on = 1 - columns.terminated[last, 0]
            self._discounts[sample] = self._return.discounts[steps] * going_on
            self._rewards[sample] = self._sum(columns.rewards, 0, sample)
            for column in range(len(self._info)):
                self._info[column, sample] = self._sum(columns.info, column, sample)

    def gather(self, first_rows: np.ndarray) -> Arrays:
        """Arrays whose last axes have the shape of `first_rows`. The next call reuses them."""
        count = first_rows.size
        self._rows[0, :count] = first_rows.ravel()
        self._fill(count)
        arrays: Arrays = {"last_rows": self._last_rows, "steps": self._steps}
        arrays |= {"rewards": self._rewards, "discounts": self._discounts}
        if self._info.size:
            arrays["info"] = self._info
        if self._length:
            arrays |= {"window": self._rows[: self._length], "valid": self._valid[: self._length]}
        return {"first_rows": first_rows} | {
            name: array[..., :count].reshape(array.shape[:-1] + first_rows.shape)
            for name, array in arrays.items()
        }
