"""A learner joined to its backend: the part of an agent that `reset_nets_and_opts` replaces."""

import math
from collections.abc import Callable

import numpy as np

from rl_training.agents.recipe import Recipe
from rl_training.algorithms.learner import Learner, Memory
from rl_training.backends.choice import choose_device, place, steps_per_sample
from rl_training.backends.compiled.backend import FusedBackend
from rl_training.backends.compiled.function import RefusedError
from rl_training.backends.compiled.sources import is_users
from rl_training.backends.eager import TorchBackend, torch_threads
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.data.agent_replay import AgentReplay, Draw
from rl_training.data.normalizer import Normalizer
from rl_training.envs.layout import ObsLayout
from rl_training.errors import NotCompiledError, TrainingError, warn
from rl_training.machine import require_memory
from rl_training.networks.encoders import Encoder
from rl_training.storage.tree import Tree, count

# Reading the loss from a GPU waits for it. A NaN stays in the parameters, so it is still found.
_DEVICE_CHECK_INTERVAL = 100
_BYTES_PER_FEATURE = 12  # a value, its gradient and a copy, in float32
_ADVICE = "Try a lower learning_rate, or scale the rewards and observations down."


def _acts_with_users_code(learner: Learner) -> bool:
    """If so, `outputs` may draw random numbers, and one row may depend on another."""
    modules = (module for part in learner.trainables.values() for module in part.online.modules())
    encoders = (module for module in modules if isinstance(module, Encoder))
    return is_users(type(learner).__module__) or not all(one.built_in for one in encoders)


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
        self._normalizer, self._options = normalizer, options
        self._seed = seed % 2**32  # of torch's draws. Each update adds its number
        device = choose_device(options)
        with torch_threads(1):
            self.learner = recipe.learner_class()(
                settings, obs, action_size, device=device, seed=seed, loss_fn=recipe.loss_fn
            )
        self._users_acting = self._watched = _acts_with_users_code(self.learner)
        self._settle(None)
        parameters = [
            p for part in self.learner.trainables.values() for p in part.online.parameters()
        ]
        features = 3 * obs.size + sum(len(p) for p in parameters if p.ndim == 1)
        require_memory(
            _BYTES_PER_FEATURE * features * steps_per_sample(self.learner) * settings.batch_size,
            f"A batch of {settings.batch_size:,} samples",
            "Lower batch_size.",
        )
        self._host_stats = self.learner.stats.numpy() if device.type == "cpu" else None
        self._beta_at = settings.beta_at if settings.prioritized else None
        self._rate_at = settings.lr_fraction_at if settings.lr_schedule == "linear" else None
        self._draw: Draw
        self._update: Callable[[int], None]

    def _settle(self, refusal: str | None) -> None:
        """Choose the backend. `refusal` says why the update cannot be compiled."""
        self.placement, self._refusal = place(self._options, self.learner, refusal), refusal
        self._backend: TorchBackend | FusedBackend
        self._backend = self._torch = TorchBackend(self.learner, self.placement.threads)
        if self.placement.backend == "fused":
            self._backend = FusedBackend(self.learner, self.placement.threads, self._watched)
        self._acting = self._backend
        self._replay: AgentReplay | None = None

    def expect_changes(self) -> None:
        """The user has the modules, so compiled code must look out for hooks and other changes."""
        if not self._watched:
            self._watched = True
            self._settle(self._refusal)

    def _fall_back(self, refused: RefusedError, what: str) -> None:
        if self._options.backend == "fused":
            refused.undo()
            raise NotCompiledError(str(refused)) from None
        warn(f"{what} on the torch backend, which is slower: {refused}.")

    def outputs(
        self, obs: np.ndarray, noise: Memory, memory: Memory, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, Memory]:
        """The learner's, on arrays. `rng` seeds torch's draws, which otherwise never vary."""
        obs, acting, seed = self._normalizer(obs) if self._normalizer else obs, self._acting, None
        if self._users_acting:
            seed = self._seed if rng is None else int(rng.bit_generator.random_raw())
            acting = acting if len(obs) == 1 else self._torch
        try:
            return acting.outputs(obs, noise, memory, seed)
        except RefusedError as refused:
            self._fall_back(refused, "Actions are chosen")
            self._acting = self._torch
            if len(obs) == 1:
                return refused.result
            return self._torch.outputs(obs, noise, memory, seed)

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
        draw = self._draw
        try:
            self._update(self._seed + learner.updates)
        except RefusedError as refused:
            learner.updates -= self._options.backend == "fused"
            self._fall_back(refused, "Updates run")
            self._settle(str(refused))
        if self._host_stats is not None:
            if not math.isfinite(sum(self._host_stats.tolist())):
                self.losses()
        elif learner.updates % _DEVICE_CHECK_INTERVAL == 0:
            self.losses()
        if beta_at:
            replay.reprioritize(draw)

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
        obs = obs if self._normalizer is None else self._normalizer(obs)
        support, probabilities = self._torch.call(
            self.learner.distribution, self._seed, obs, memory
        )
        return support.copy(), probabilities

    def state(self) -> Tree:
        return self.learner.state() | {"torch_seed": self._seed, "not_compiled": self._refusal}

    def restore(self, state: Tree) -> None:
        """A run that has left the fused backend stays on torch, so that it goes on bit for bit."""
        self.learner.restore(state)
        self._seed = count(state.get("torch_seed", self._seed))
        if state.get("not_compiled") and self._options.backend == "auto":
            self._settle(str(state["not_compiled"]))
