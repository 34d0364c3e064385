"""From LLVM's language to functions that can be called, through a cache on disk."""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path

from llvmlite import binding

from rl_training.compiler.targets.target import target

PREFIX = "@rl_training."  # of each function that `address` can find

_LOCK = threading.Lock()
_DIGEST_BYTES = 32


@functools.cache
def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return _new_machine()


def _new_machine() -> binding.TargetMachine:
    triple, cpu, features, *_ = target()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    _machine()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())


def cache_folder() -> Path:
    names = ("RL_TRAINING_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    root = next(filter(None, map(os.environ.get, names)), "~/.cache")
    return Path(os.path.expanduser(root), "rl-training", "kernels")


def _object_code(source: str, key: str, optimise: bool) -> bytes:
    """A cached file begins with its own digest, so a damaged one is compiled again."""
    path = cache_folder() / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = target().triple, str(_machine().target_data)
    module.verify()
    if optimise:
        passes = binding.create_pass_builder(_machine(), binding.PipelineTuningOptions(1))
        passes.getModulePassManager().run(module, passes)
    code: bytes = _machine().emit_object(module)
    with contextlib.suppress(OSError):  # the cache only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


_loaded: set[str] = set()


def address(source: str, name: str, optimise: bool = False) -> int:
    """Where the function `PREFIX + name` of a module begins. It stays loaded."""
    identity = f"{target()}{binding.llvm_version_info}{source}"
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    with _LOCK:
        if key not in _loaded:
            code = _object_code(source.replace(PREFIX, f"@k{key}."), key, optimise)
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _loaded.add(key)
        found: int = _engine().get_function_address(f"k{key}.{name}")
    return found
