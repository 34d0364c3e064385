"""The 32-bit Mersenne Twister (Matsumoto and Nishimura, 1998), which is torch's CPU generator."""

import numpy as np

_STATE, _MIDDLE = 624, 397  # words


class Twister:
    """`memory` has each permutation, and then the generator's first `length` words.

    Each of `shuffles` is where a permutation's words begin, and its size.
    """

    def __init__(self, length: int, shuffles: list[tuple[int, int]]) -> None:
        self._shuffles = np.array(shuffles, np.int64).reshape(-1, 2)
        self._series = np.zeros(_STATE + length, np.uint32)
        self.memory = np.zeros(sum(size for _, size in shuffles) + length, np.uint32)
        self._words = self.memory[-length:]

    def fill(self, seed: int) -> None:
        """Only the lowest 32 bits of the seed count."""
        words, series, x = self._words, self._series, seed & 0xFFFFFFFF
        for at in range(min(_STATE, len(words) + _MIDDLE)):
            series[at] = x
            x = (1812433253 * (x ^ (x >> 30)) + at + 1) & 0xFFFFFFFF
        for at in range(len(words)):
            x = (series[at] & 0x80000000) | (series[at + 1] & 0x7FFFFFFF)
            x = series[at + _MIDDLE] ^ (x >> 1) ^ ((x & 1) * 0x9908B0DF)
            series[at + _STATE] = x
            x ^= x >> 11
            x ^= (x << 7) & 0x9D2C5680
            x ^= (x << 15) & 0xEFC60000
            words[at] = x ^ (x >> 18)
        end = 0
        for number in range(len(self._shuffles)):
            start, size = self._shuffles[number, 0], self._shuffles[number, 1]
            order, end = self.memory[end : end + size], end + size
            for at in range(size):
                order[at] = at
            for at in range(size - 1):
                other = at + words[start + at] % (size - at)
                order[at], order[other] = order[other], order[at]
