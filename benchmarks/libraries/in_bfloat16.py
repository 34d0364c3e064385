import functools

from benchmarks.libraries import managed

train = functools.partial(managed.train, precision="bfloat16")
