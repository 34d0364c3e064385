"""Where a learner's arithmetic runs: its device, its threads and the two backends."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_training.agents.batches import TorchUpdate, send, send_inputs
from rl_training.algorithms.learner import Learner, Memory, Outputs
from rl_training.config.train import AgentOptions
from rl_training.data.agent_replay import AgentReplay, Draw
from rl_training.errors import ConfigError
from rl_training.machine import usable_cores

# A thread pays for itself from about this much work, in multiply-adds of one pass over the batch.
_WORK_PER_THREAD = {"fused": 300_000, "torch": 2_000_000}
_USES_PER_THREAD = 32  # of each parameter, which has to travel between the cores in every update
_SAMPLES_PER_THREAD = 16


@dataclass(frozen=True)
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


def place(options: AgentOptions, learner: Learner) -> Placement:
    obstacle = learner.fused_obstacle()
    if obstacle and options.backend == "fused":
        raise ConfigError(f"backend: fused cannot be used: {obstacle}. Use torch.", ("backend",))
    if options.backend != "auto":
        backend, reason = options.backend, "as asked"
    else:
        backend, reason = ("torch", obstacle) if obstacle else ("fused", "built-in layers on a CPU")
    samples = learner.settings.batch_size
    work = samples * learner.multiply_adds()
    uses = work // sum(len(part.params) for part in learner.trainables.values())
    worthwhile = min(
        usable_cores(),
        work // _WORK_PER_THREAD[backend],
        uses // _USES_PER_THREAD,
        samples // _SAMPLES_PER_THREAD,
    )
    return Placement(str(learner.device), backend, reason, options.threads or max(1, worthwhile))


@contextlib.contextmanager
def torch_threads(threads: int) -> Iterator[None]:
    """Torch's thread count is global, so it is put back after each use."""
    found = torch.get_num_threads()
    if found == threads:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(found)


class TorchBackend:
    def __init__(self, learner: Learner, threads: int) -> None:
        self._learner, self._threads = learner, threads

    def call(self, function: Callable[..., Any], obs: np.ndarray, *others: Memory) -> Any:
        """A method of the learner that takes observations and gives several tensors, on arrays."""
        learner, device = self._learner, self._learner.device
        with torch_threads(self._threads), torch.no_grad():
            results = function(
                send_inputs(learner.obs.split(obs), device),
                *(None if other is None else send(other, device) for other in others),
            )
        return [None if result is None else result.cpu().numpy() for result in results]

    def outputs(self) -> Outputs:
        return functools.partial(self.call, self._learner.outputs)

    def update(self, replay: AgentReplay, draw: Draw) -> Callable[[int], None]:
        learn = TorchUpdate(self._learner, replay, draw)

        def update(number: int) -> None:
            with torch_threads(self._threads), torch.inference_mode(False), torch.enable_grad():
                learn()

        return update


class FusedBackend:
    def __init__(self, learner: Learner, threads: int) -> None:
        self._learner, self._threads = learner, threads

    def outputs(self) -> Outputs:
        return self._learner.fused_outputs()

    def update(self, replay: AgentReplay, draw: Draw) -> Callable[[int], None]:
        fused = self._learner.fused_update(draw, self._threads)

        def with_images(number: int) -> None:
            replay.draw_images(draw)
            fused(number)

        return with_images if draw.images else fused


BACKENDS: dict[str, type[TorchBackend | FusedBackend]] = {
    "torch": TorchBackend,
    "fused": FusedBackend,
}
