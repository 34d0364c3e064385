"""Images in replay, each channel stored once however many observations show it."""

import heapq
from collections import OrderedDict

import numpy as np

from rl_training.envs.layout import Image
from rl_training.machine import require_memory
from rl_training.storage.tree import Tree, count, read, read_into

# How many frames back a repeat is looked for: enough for the n-step windows of many environments.
_RECENT = 4096


class FrameStore:
    """The `obs` and `next_obs` images of a ring of transitions.

    A frame is one channel. Repeats are found by content, so nothing is assumed about how an
    environment stacks its frames, and what is read back is always what was put in.
    """

    def __init__(self, capacity: int, image: Image) -> None:
        channels, self._frame_shape = image.shape[0], image.shape[1:]
        self._frames = np.zeros((self.frames_for(capacity, image), *self._frame_shape), np.uint8)
        self._users = np.zeros(len(self._frames), np.int32)
        self._slots = np.zeros((capacity, 2, channels), np.int32)  # each transition's frames
        self._filled = 0  # transitions
        self._used = 0  # frames, counting the free ones below the last
        self._free: list[int] = []  # a heap
        self._recent: OrderedDict[int, int] = OrderedDict()  # a frame's hash to its slot

    @staticmethod
    def frames_for(capacity: int, image: Image) -> int:
        """A frame a step, and some for the starts of episodes. The store grows if it needs more."""
        return (capacity + capacity // 100 + 64) * (image.shape[0] // image.stack)

    @classmethod
    def bytes_for(cls, capacity: int, image: Image) -> int:
        channels, height, width = image.shape
        return cls.frames_for(capacity, image) * (height * width + 4) + capacity * channels * 8

    def put(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        slots = [[self._slot_for(frame) for frame in image] for image in (obs, next_obs)]
        if row < self._filled:
            for slot in self._slots[row].ravel().tolist():
                self._users[slot] -= 1
                if not self._users[slot]:
                    heapq.heappush(self._free, slot)
                    self._recent.pop(hash(self._frames[slot].tobytes()), None)
        self._slots[row], self._filled = slots, max(self._filled, row + 1)

    def get(self, rows: np.ndarray, following: bool) -> np.ndarray:
        """The rows' `obs`, or their `next_obs`: (*rows.shape, channels, height, width)."""
        return self._frames[self._slots[rows, int(following)]]

    def get_both(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[0]` with the rows' `obs`, and `out[1]` with their `next_obs`."""
        self._frames.take(self._slots[rows].swapaxes(0, 1), axis=0, out=out, mode="clip")

    def _slot_for(self, frame: np.ndarray) -> int:
        content = frame.tobytes()
        key = hash(content)
        slot = self._recent.pop(key, None)
        if slot is None or self._frames[slot].tobytes() != content:
            slot = heapq.heappop(self._free) if self._free else self._extend()
            self._frames[slot] = frame
        self._recent[key] = slot
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)
        self._users[slot] += 1
        return slot

    def _extend(self) -> int:
        if self._used == len(self._frames):
            self._make_room(self._used + self._used // 50 + 16)
        self._used += 1
        return self._used - 1

    def _make_room(self, frames: int) -> None:
        require_memory(frames * self._frames[0].nbytes, "Replay's images", "Lower buffer_capacity.")
        # In place, where the system can move pages without copying them. No view is ever kept.
        self._frames.resize((frames, *self._frame_shape), refcheck=False)
        self._users.resize(frames, refcheck=False)

    def state(self) -> Tree:
        return {
            "frames": self._frames[: self._used],
            "slots": self._slots[: self._filled],
            "recent": np.array(list(self._recent.values()), np.int32),
        }

    def restore(self, state: Tree, filled: int) -> None:
        self._filled, self._used = filled, count(state["frames"].shape[0])
        if self._used > len(self._frames):
            self._frames = np.zeros((self._used, *self._frame_shape), np.uint8)
        read_into(self._frames[: self._used], state["frames"])
        read_into(self._slots[:filled], state["slots"])
        slots = self._slots[:filled].ravel()
        count(int(slots.max(initial=-1)) + 1, self._used)
        self._users = np.bincount(slots, minlength=len(self._frames)).astype(np.int32)
        self._free = np.flatnonzero(self._users[: self._used] == 0).tolist()
        for slot in read(state["recent"], state["recent"].shape[:1], np.int32).tolist():
            self._recent[hash(self._frames[slot].tobytes())] = slot
