"""The CPU that code is compiled for."""

import ctypes
import functools
import os
import sys
from typing import NamedTuple

from llvmlite import binding

from rl_training.errors import ConfigError

FLOAT32, BFLOAT16 = "float32", "bfloat16"
EMULATED = "This CPU has no bfloat16 instructions, so they are emulated. float32 is faster here."
PAIRS, TILES = "avx512bf16", "amx-bf16"  # LLVM's names for the instructions that multiply bfloat16


@functools.cache
def _host_features() -> str:
    return binding.get_host_cpu_features().flatten()


@functools.cache
def _present(features: str) -> set[str]:
    return {word[1:] for word in features.split(",") if word.startswith("+")}


@functools.cache
def _may_use_tiles() -> bool:
    """Linux saves AMX's registers only for a process that has asked it to."""
    request = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, request)) == 0


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 numbers in a vector register
    registers: int  # vector registers
    products: str = ""  # the instructions that large products take bfloat16 for, if they do

    @classmethod
    def of(cls, triple: str, cpu: str = "generic", features: str = "") -> "Target":
        """From LLVM's names. The features, such as `+avx2,+fma`, decide the vector width."""
        if "avx512f" in _present(features):
            return cls(triple, cpu, features, 16, 32)
        if _present(features) & {"avx", "avx2"}:
            return cls(triple, cpu, features, 8, 16)
        return cls(triple, cpu, features, 4, 16 if triple.startswith("x86_64") else 32)

    def has(self, feature: str) -> bool:
        return feature in _present(self.features)

    def in_bfloat16(self) -> "Target":
        """The same CPU, for programs that round the factors of their large products."""
        return self._replace(products=TILES if self.has(TILES) and _may_use_tiles() else PAIRS)

    @property
    def emulates(self) -> bool:
        """Whether the CPU lacks the instructions for its `products`."""
        return bool(self.products) and not self.has(self.products)

    def lacking_here(self) -> str:
        """What this process would need to run the code, if anything."""
        if self.triple != binding.get_process_triple():
            return self.triple
        return ", ".join(sorted(_present(self.features) - _present(_host_features())))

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


@functools.cache
def host_target() -> Target:
    """This machine's CPU, unless RL_TRAINING_CPU_NAME or RL_TRAINING_CPU_FEATURES says another."""
    named = os.environ.get("RL_TRAINING_CPU_NAME")
    features = os.environ.get("RL_TRAINING_CPU_FEATURES", "" if named else _host_features())
    target = Target.of(binding.get_process_triple(), named or binding.get_host_cpu_name(), features)
    if lacking := target.lacking_here():
        raise ConfigError(f"RL_TRAINING_CPU_FEATURES: this CPU has no {lacking}.")
    return target


def target_for(precision: str) -> Target:
    return host_target().in_bfloat16() if precision == BFLOAT16 else host_target()
