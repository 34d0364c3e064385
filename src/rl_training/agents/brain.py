"""A learner joined to its backend: the part of an agent that `reset_nets_and_opts` replaces."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from rl_training.agents.backends import (
    BACKENDS,
    TorchBackend,
    choose_device,
    place,
    torch_threads,
)
from rl_training.agents.recipe import Recipe
from rl_training.algorithms.learner import Memory, Outputs
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.data.agent_replay import AgentReplay, Draw
from rl_training.data.normalizer import Normalizer
from rl_training.envs.layout import ObsLayout
from rl_training.errors import TrainingError
from rl_training.machine import require_memory

# Reading the loss from a GPU waits for it. A NaN stays in the parameters, so it is still found.
_DEVICE_CHECK_INTERVAL = 100
_BYTES_PER_FEATURE = 12  # a value, its gradient and a copy, in float32
_ADVICE = "Try a lower learning_rate, or scale the rewards and observations down."


class Brain:
    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        options: AgentOptions,
        obs: ObsLayout,
        action_size: int,
        seed: int,
        normalizer: Normalizer | None,
    ) -> None:
        self._normalizer = normalizer
        device = choose_device(options)
        with torch_threads(1):
            self.learner = recipe.learner_class()(
                settings, obs, action_size, device=device, seed=seed, loss_fn=recipe.loss_fn
            )
        self.placement = place(options, self.learner)
        parameters = [
            p for part in self.learner.trainables.values() for p in part.online.parameters()
        ]
        features = 3 * obs.size + sum(len(p) for p in parameters if p.ndim == 1)
        steps = getattr(settings, "sequence_length", 1) if self.learner.memory_size else 1
        require_memory(
            _BYTES_PER_FEATURE * features * steps * settings.batch_size,
            f"A batch of {settings.batch_size:,} samples",
            "Lower batch_size.",
        )
        self._backend = BACKENDS[self.placement.backend](self.learner, self.placement.threads)
        self._host_stats = self.learner.stats.numpy() if device.type == "cpu" else None
        self._beta_at = settings.beta_at if settings.prioritized else None
        self._rate_at = settings.lr_fraction_at if settings.lr_schedule == "linear" else None
        self._replay: AgentReplay | None = None
        self._draw: Draw
        self._update: Callable[[int], None]

    @cached_property
    def outputs(self) -> Outputs:
        outputs, normalize = self._backend.outputs(), self._normalizer
        if normalize is None:
            return outputs
        return lambda obs, noise, memory: outputs(normalize(obs), noise, memory)

    def update(self, replay: AgentReplay, step: int) -> None:
        learner, beta_at = self.learner, self._beta_at
        if replay is not self._replay:
            noise_sizes = (learner.noise_size, learner.layer_noise_size)
            self._draw = replay.make_draw(
                learner.settings.batch_size, *noise_sizes, self._normalizer
            )
            self._update = self._backend.update(replay, self._draw)
            self._replay = replay
        replay.redraw(self._draw, beta_at(step) if beta_at else 1.0)
        if self._rate_at:
            for part in learner.trainables.values():
                part.scale_rate(self._rate_at(step))
        learner.updates += 1
        self._update(learner.updates)
        if self._host_stats is not None:
            if not math.isfinite(sum(self._host_stats.tolist())):
                self.losses()
        elif learner.updates % _DEVICE_CHECK_INTERVAL == 0:
            self.losses()
        if beta_at:
            replay.reprioritize(self._draw)

    def losses(self) -> dict[str, float]:
        """The last update's figures."""
        learner = self.learner
        stats = learner.stats if self._host_stats is None else self._host_stats
        losses = dict(zip(learner.stat_names, stats.tolist(), strict=True))
        for name, value in losses.items():
            if not math.isfinite(value):
                kind = "NaN" if math.isnan(value) else "infinite"
                raise TrainingError(
                    f"training diverged: {name} is {kind} at update {learner.updates}. {_ADVICE}"
                )
        return losses

    def require_finite(self) -> None:
        """Refuse to go on from, or to save, networks that have diverged."""
        self.losses()
        for name, part in self.learner.trainables.items():
            if not all(np.isfinite(flat.cpu().numpy()).all() for flat in part.buffers().values()):
                raise TrainingError(
                    f"training diverged: the {name} network has NaN or infinite values. {_ADVICE}"
                )

    def distribution(self, obs: np.ndarray, memory: Memory) -> tuple[np.ndarray, np.ndarray]:
        """The learner's `distribution`, on arrays."""
        on_torch = TorchBackend(self.learner, self.placement.threads)
        obs = obs if self._normalizer is None else self._normalizer(obs)
        support, probabilities = on_torch.call(self.learner.distribution, obs, memory)
        return support.copy(), probabilities
