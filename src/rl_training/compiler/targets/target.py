"""The CPU that code is compiled for."""

import functools
import os
from typing import NamedTuple

from llvmlite import binding

from rl_training.errors import ConfigError


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 numbers in a vector register
    registers: int  # vector registers

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def neon(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def masks(self) -> bool:
        """Whether a load or a store can leave lanes out. NEON's and SSE's cannot."""
        return self.lanes > 4

    @property
    def quick_masked_stores(self) -> bool:
        """AVX-512's are. On AMD's cores, AVX2's take as long as several plain ones."""
        return self.lanes > 8


def _setting(name: str) -> str | None:
    return os.environ.get(f"RL_TRAINING_{name}", os.environ.get(f"NUMBA_{name}"))


@functools.cache
def target() -> Target:
    """This machine's CPU, unless RL_TRAINING_CPU_NAME or RL_TRAINING_CPU_FEATURES says another."""
    triple, host = binding.get_process_triple(), binding.get_host_cpu_features()
    named, features = _setting("CPU_NAME"), _setting("CPU_FEATURES")
    cpu = named or binding.get_host_cpu_name()
    if features is None:
        features = "" if named else host.flatten()
    present = {word[1:] for word in features.split(",") if word.startswith("+")}
    if absent := sorted(name for name in present if not host.get(name)):
        raise ConfigError(f"RL_TRAINING_CPU_FEATURES: this CPU has no {', '.join(absent)}.")
    if "avx512f" in present:
        return Target(triple, cpu, features, 16, 32)
    if present & {"avx", "avx2"}:
        return Target(triple, cpu, features, 8, 16)
    return Target(triple, cpu, features, 4, 16 if triple.startswith("x86_64") else 32)
