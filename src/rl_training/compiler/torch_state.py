"""Torch's global generators and thread count, set for a while and then put back."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_SEEDING = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the generators of the CPU and of `device`. With no seed, it does nothing."""
    if seed is None:
        yield
        return
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        number = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[number])
    with _SEEDING:
        found = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, found, strict=True):
                generator.set_state(state)


@contextlib.contextmanager
def torch_threads(threads: int) -> Iterator[None]:
    found = torch.get_num_threads()
    if found == threads:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(found)
