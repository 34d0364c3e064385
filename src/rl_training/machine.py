"""What this machine offers: cores, memory and the versions that decide a run's exact numbers."""

import atexit
import contextlib
import functools
import gc
import os
import platform
from importlib import metadata
from pathlib import Path

from rl_training.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")


def collect_garbage_less() -> None:
    """For a process of our own. Torch's objects stay, so going through them at start and at exit
    only takes time."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _numbers_in(path: Path) -> list[int]:
    """The positive integers of a control-group file; none if it is absent or sets no limit."""
    try:
        numbers = [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def usable_cores() -> int:
    """Cores that this process may use, given its affinity and its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    quota = _numbers_in(_CGROUP / "cpu.max") or (
        _numbers_in(_CGROUP / "cpu/cpu.cfs_quota_us")
        + _numbers_in(_CGROUP / "cpu/cpu.cfs_period_us")
    )
    return max(1, min(cores, quota[0] // quota[1])) if len(quota) == 2 else cores


def seconds_without_a_core(thread_id: int | None) -> float:
    """How long a thread has been ready to run but kept waiting. 0 where the system does not say."""
    try:
        return int(Path(f"/proc/self/task/{thread_id}/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


def peak_memory() -> int | None:
    """The most bytes that this process has had resident. None where the system does not say."""
    try:
        return int(Path("/proc/self/status").read_bytes().split(b"\nVmHWM:")[1].split()[0]) * 1024
    except (OSError, IndexError):
        return None


@functools.cache
def memory_limit() -> int:
    """Bytes of memory that this process could have at most: the machine's, or its container's."""
    import psutil  # here, so that commands which train nothing start sooner

    files = _CGROUP / "memory.max", _CGROUP / "memory/memory.limit_in_bytes"
    return min([psutil.virtual_memory().total, *(n for file in files for n in _numbers_in(file))])


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse `what` now. Pages are claimed lazily, so it would otherwise fail hours into a run."""
    if size > memory_limit():
        raise ConfigError(
            f"{what} needs {size / 1e9:,.1f} GB of memory, but this machine has "
            f"{memory_limit() / 1e9:,.1f} GB. {remedy}"
        )


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        pairs = (line.partition(":") for line in first_core.splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        if "model name" in fields:
            family, model = fields.get("cpu family"), fields.get("model")
            return f"{fields['model name']} (family {family}, model {model})"
    return platform.processor() or platform.machine()


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("rl-training", "torch", "numpy", "llvmlite", "gymnasium"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found
