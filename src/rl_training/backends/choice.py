"""Where a learner's arithmetic runs: its device, its backend and its threads."""

import dataclasses

import torch

from rl_training.algorithms.learner import Learner
from rl_training.backends.compiled import hooks
from rl_training.config.train import AgentOptions
from rl_training.errors import ConfigError, NotCompiledError
from rl_training.machine import usable_cores

# A thread pays for itself from about this much work, in multiply-adds of one pass over the batch.
_WORK_PER_THREAD = {"fused": 300_000, "torch": 2_000_000}
_USES_PER_THREAD = 32  # of each parameter, which has to travel between the cores in every update
_SAMPLES_PER_THREAD = 16


@dataclasses.dataclass(frozen=True)
class Placement:
    device: str
    backend: str
    reason: str  # why this backend
    threads: int


def device_problem(name: str) -> str | None:
    """Why the device cannot be used, if it cannot."""
    if name in ("auto", "cpu"):
        return None
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # torch raises many kinds, by build and device
        return str(error).strip().partition("\n")[0][:100]
    return None


def choose_device(options: AgentOptions) -> torch.device:
    if problem := device_problem(options.device):
        raise ConfigError(
            f"device: {options.device!r} is not available here ({problem}). Use cpu or auto.",
            ("device",),
        )
    if options.device != "auto":
        return torch.device(options.device)
    return torch.device(
        "cuda" if options.backend != "fused" and torch.cuda.is_available() else "cpu"
    )


def steps_per_sample(learner: Learner) -> int:
    return getattr(learner.settings, "sequence_length", 1) if learner.memory_size else 1


def _obstacle(learner: Learner) -> str | None:
    if learner.device.type != "cpu":
        return f"the device is {learner.device}, not a CPU"
    return None if hooks.AVAILABLE else f"torch {torch.__version__} cannot be recorded"


def place(options: AgentOptions, learner: Learner, refusal: str | None = None) -> Placement:
    """`refusal` says why the learner's code cannot be compiled, once that is known."""
    obstacle = refusal or _obstacle(learner)
    if obstacle and options.backend == "fused":
        raise NotCompiledError(obstacle)
    if options.backend != "auto":
        backend, reason = options.backend, "as asked"
    else:
        backend, reason = ("torch", obstacle) if obstacle else ("fused", "compiled for this CPU")
    samples = learner.settings.batch_size
    work = samples * steps_per_sample(learner) * learner.multiply_adds()
    uses = work // sum(len(part.params) for part in learner.trainables.values())
    worthwhile = min(
        usable_cores(),
        work // _WORK_PER_THREAD[backend],
        # A compiled update drops its helper while that is slower, so a second is always tried.
        max(uses // _USES_PER_THREAD, 2 if backend == "fused" else 1),
        samples // _SAMPLES_PER_THREAD,
    )
    return Placement(str(learner.device), backend, reason, options.threads or max(1, worthwhile))
