"""Print this process's float32 matrix-product rate in GFLOP/s, at the best of a few sizes."""

import time

import numpy as np


def rate(size: int) -> float:
    left, right, out = np.random.default_rng(0).random((3, size, size), np.float32)
    start, products = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 0.7:
        np.matmul(left, right, out=out)
        products += 1
    return products * 2 * size**3 / seconds / 1e9


if __name__ == "__main__":
    print(max(map(rate, (256, 512, 1024))))
