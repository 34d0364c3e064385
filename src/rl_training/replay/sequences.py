"""Sequences for recurrent networks, over a replay of single steps (Kapturowski et al., 2019).

An episode is cut into sequences of `length` steps from its start. Drawing a step draws its
sequence, whose loss is the mean over its steps, so every step carries the same weight.
"""

import functools
from typing import NamedTuple

import numpy as np

from rl_training.replay.links import Links
from rl_training.replay.windows import Arrays, Windows


class Spans(NamedTuple):
    """Rows of replay, (time, batch). Past the end of its episode, a column repeats its last row."""

    rows: np.ndarray  # the sequence, then the further steps that its n-step targets need
    lengths: np.ndarray  # (batch,): how many of `rows` are the sequence's own
    burn_in: np.ndarray  # the steps before the sequence
    burned: np.ndarray  # (batch,): whether all of those exist


def _follow(neighbours: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    chain = [rows]
    for _ in range(count - 1):
        chain.append(neighbours[chain[-1]])
    return np.array(chain)


@functools.lru_cache(maxsize=8)
def _repeats(length: int) -> tuple[np.ndarray, np.ndarray]:
    """For sequences of 1 to `length` steps, each a column: the step in each row, and its share."""
    counts = np.arange(1, length + 1)
    time = np.arange(length)[:, None] % counts
    return time, (1 / (counts * ((length - 1 - time) // counts + 1))).astype(np.float32)


class Sequences:
    def __init__(self, links: Links, length: int, burn_in: int, n_step: int) -> None:
        self._links, self.length, self._burn_in, self._n_step = links, length, burn_in, n_step

    def spans(self, drawn: np.ndarray, padded: bool = False) -> Spans:
        """If `padded`, they have as many rows as the longest could."""
        links, columns = self._links, np.arange(len(drawn))
        behind = links.positions[drawn] % self.length
        back = _follow(links.before, drawn, behind.max() + self._burn_in + 1)
        back = back[behind + np.arange(self._burn_in, -1, -1)[:, None], columns]
        burned = back[0] != back[min(1, self._burn_in)]

        # A sequence whose first rows have been overwritten still ends where it did.
        room = self.length - links.positions[back[-1]] % self.length
        reach = room + (self._n_step - 1)
        ahead = _follow(links.after, back[-1], reach.max())
        lengths = np.minimum(reach, 1 + (ahead[1:] != ahead[:-1]).sum(0))
        times = np.arange(self.length + self._n_step - 1 if padded else lengths.max())[:, None]
        rows = ahead[np.minimum(times, lengths - 1), columns]
        return Spans(rows, np.minimum(lengths, room), back[:-1], burned)

    def gather(
        self, drawn: np.ndarray, weights: np.ndarray, windows: Windows, padded: bool
    ) -> Arrays:
        """The samples are the steps of the drawn sequences, (steps, sequences).

        A short sequence fills its column by repeating its steps, which then share their weight.
        """
        spans, width = self.spans(drawn, padded), len(drawn)
        length = self.length if padded else int(spans.lengths.max())
        time, shares = (table.take(spans.lengths - 1, axis=1) for table in _repeats(length))
        positions = time * width + np.arange(width)
        arrays = windows.gather(spans.rows.take(positions))
        arrays |= {"rows": spans.rows, "burn_in": spans.burn_in, "burned": spans.burned[None]}
        arrays |= {"positions": positions, "next_positions": positions + arrays["steps"] * width}
        return arrays | {"shares": shares, "weights": shares * (length * weights)}
