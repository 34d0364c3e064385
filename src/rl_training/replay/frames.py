"""Images in replay, each channel stored once however many observations show it."""

import numpy as np

from rl_training.compiler.scalar.methods import compiled, counters
from rl_training.machine import require_memory
from rl_training.spaces.layout import Image
from rl_training.storage.tree import Tree, count, read_into

USED, FREE = range(2)  # slots up to the last that has held a frame, and the free ones among them
_GOLDEN = 0x1E3779B97F4A7C15  # an odd number whose multiples spread over all 64 bits


def _hash(frame: np.ndarray) -> int:
    """Compiled, its sums wrap around."""
    whole = len(frame) // 8 * 8
    words, key = frame[:whole].view(np.int64), 0
    for index in range(len(words)):
        word, weight = words[index], (index + 1) * _GOLDEN
        key += (word ^ word >> 29) * (weight ^ weight >> 32 | 1)
    for index in range(whole, len(frame)):
        key = (key + frame[index]) * _GOLDEN
    return (key ^ key >> 32) * _GOLDEN >> 32 & 0x7FFFFFFF


class FrameStore:
    """The `obs` and `next_obs` images of a ring of transitions.

    A frame is one channel. Repeats are found by content, in a hash table of all frames, so nothing
    is assumed about how frames are stacked, and what is read back is always what was put in.
    `start` is where the image begins in an encoded observation.
    """

    def __init__(self, capacity: int, image: Image, start: int = 0) -> None:
        self._channels, height, width = self._shape = image.shape
        self._start, self._pixels = start, height * width
        size = self.frames_for(capacity, image)
        self._frames = np.zeros((size, self._pixels), np.uint8)
        self._slots = np.zeros((capacity, 2, self._channels), np.int32)  # each transition's frames
        self._new = np.zeros(self._channels, np.int32)
        # The table's chains count slots from 1, and end with 0.
        self._chain_starts = np.zeros(size, np.int32)
        self._chains, self._chain_of = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._users, self._free = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self.counts = counters(2)

    @staticmethod
    def frames_for(capacity: int, image: Image) -> int:
        """A frame a step, and some for the starts of episodes. The store grows if it needs more."""
        return (capacity + capacity // 100 + 64) * (image.shape[0] // image.stack)

    @classmethod
    def bytes_for(cls, capacity: int, image: Image) -> int:
        channels, height, width = image.shape
        return cls.frames_for(capacity, image) * (height * width + 20) + capacity * channels * 8

    def put(self, row: int, side: int, obs: np.ndarray, replacing: bool) -> None:
        """Keep an encoded observation's image as the row's `obs` (side 0) or `next_obs` (1)."""
        for channel in range(self._channels):
            start = self._start + channel * self._pixels
            self._new[channel] = self._slot_for(obs[start : start + self._pixels])
        if replacing:
            for channel in range(self._channels):
                self._release(self._slots[row, side, channel])
        self._slots[row, side] = self._new

    def _slot_for(self, frame: np.ndarray) -> int:
        chain = _hash(frame) % len(self._chain_starts)
        slot = self._chain_starts[chain] - 1
        while slot >= 0 and not np.array_equal(self._frames[slot], frame):
            slot = self._chains[slot] - 1
        if slot < 0:
            if self.counts[FREE]:
                self.counts[FREE] -= 1
                slot = self._free[self.counts[FREE]]
            else:
                slot = self.counts[USED]
                self.counts[USED] += 1
            self._frames[slot] = frame
            self._link(slot, chain)
        self._users[slot] += 1
        return slot

    def _link(self, slot: int, chain: int) -> None:
        self._chains[slot], self._chain_of[slot] = self._chain_starts[chain], chain
        self._chain_starts[chain] = slot + 1

    def _release(self, slot: int) -> None:
        self._users[slot] -= 1
        if self._users[slot]:
            return
        before = self._chain_starts[self._chain_of[slot]] - 1
        if before == slot:
            self._chain_starts[self._chain_of[slot]] = self._chains[slot]
        else:
            while self._chains[before] != slot + 1:
                before = self._chains[before] - 1
            self._chains[before] = self._chains[slot]
        self._free[self.counts[FREE]] = slot
        self.counts[FREE] += 1

    def get(self, rows: np.ndarray, following: bool) -> np.ndarray:
        """The rows' `obs`, or their `next_obs`: (*rows.shape, channels, height, width)."""
        slots = self._slots[rows, int(following)]
        return self._frames[slots].reshape(*slots.shape[:-1], *self._shape)

    def get_both(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[0]` with the rows' `obs`, and `out[1]` with their `next_obs`."""
        slots = self._slots[rows].swapaxes(0, 1)
        self._frames.take(slots, axis=0, out=out.reshape(*slots.shape, -1), mode="clip")

    def reserve(self, images: int) -> bool:
        """Make room for this many new images, and say whether that has moved the arrays."""
        needed = self.counts[USED] - self.counts[FREE] + images * self._channels
        if moving := needed > len(self._frames):
            self._resize(needed + needed // 50)
        return moving

    def _resize(self, size: int) -> None:
        require_memory(size * self._pixels, "Replay's images", "Lower buffer_capacity.")
        # In place, where the system can move pages without copying them. No view is ever kept.
        for array in (self._frames, self._chains, self._chain_of, self._users, self._free):
            array.resize((size, *array.shape[1:]), refcheck=False)

    def state(self, filled: int) -> Tree:
        return {
            "frames": self._frames[: self.counts[USED]].reshape(-1, *self._shape[1:]),
            "slots": self._slots[:filled],
            "free": self._free[: self.counts[FREE]],
        }

    def restore(self, state: Tree, filled: int) -> None:
        self.counts[USED] = used = count(state["frames"].shape[0])
        if used > len(self._frames):
            self._resize(used)
        read_into(self._frames[:used].reshape(used, *self._shape[1:]), state["frames"])
        read_into(self._slots[:filled], state["slots"])
        slots = self._slots[:filled].ravel()
        count(int(slots.max(initial=-1)) + 1, used)
        self._users[:used] = np.bincount(slots, minlength=used)
        unused = np.flatnonzero(self._users[:used] == 0)
        self.counts[FREE], free = len(unused), self._free[: len(unused)]
        read_into(free, state["free"])
        if not np.array_equal(np.sort(free), unused):
            raise ValueError("a frame that is in use is listed as free")
        compiled(self._link_all)()

    def _link_all(self) -> None:
        for slot in range(self.counts[USED]):
            if self._users[slot]:
                self._link(slot, _hash(self._frames[slot]) % len(self._chain_starts))
