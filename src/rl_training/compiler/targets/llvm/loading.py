"""From LLVM's language to functions that can be called, through a cache on disk."""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path

from llvmlite import binding

from rl_training.compiler.targets.llvm.builder import PREFIX
from rl_training.compiler.targets.target import Target

_LOCK = threading.Lock()
_DIGEST_BYTES = 32
_loaded: set[str] = set()


def new_machine(target: Target) -> binding.TargetMachine:
    if target.triple == binding.get_process_triple():
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    architecture = binding.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, opt=2, jit=True)


_machine = functools.cache(new_machine)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    """It only links. It takes its machine for its own."""
    machine = new_machine(Target.of(binding.get_process_triple(), ""))
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def object_code(source: str, target: Target, optimise: bool = False) -> bytes:
    """An object file, for any target."""
    module, machine = binding.parse_assembly(source), _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    if optimise:
        passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions(1))
        passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cached_code(source: str, key: str, target: Target, optimise: bool) -> bytes:
    """A cached file begins with its own digest, so a damaged one is compiled again."""
    root = os.environ.get("RL_TRAINING_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = Path(os.path.expanduser(root), "rl-training", "kernels", key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = object_code(source.replace(PREFIX, f"@k{key}."), target, optimise)
    with contextlib.suppress(OSError):  # the cache only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


@functools.lru_cache(maxsize=4096)  # spares hashing the source again
def address(source: str, name: str, target: Target, optimise: bool = False) -> int:
    """Where the function `PREFIX + name` of a module begins. It stays loaded."""
    identity = f"{target}{binding.llvm_version_info}{source}"
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    with _LOCK:
        if key not in _loaded:
            code = _cached_code(source, key, target, optimise)
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _loaded.add(key)
        return _engine().get_function_address(f"k{key}.{name}")
