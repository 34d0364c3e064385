"""A learner joined to its backend: the part of an agent that `reset_nets_and_opts` replaces."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_training.algorithms.attributes.inventory import is_built_in
from rl_training.algorithms.attributes.keeper import Keeper
from rl_training.algorithms.learner import Learner
from rl_training.algorithms.own_optimizers import RateSchedule, require_applied, schedules_own_rates
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.backends.acting import ActingArrays, Forward
from rl_training.backends.batches import batches_for
from rl_training.backends.choice import on_chosen_device, place
from rl_training.backends.eager import Seeded, TorchBackend
from rl_training.backends.fused import FusedBackend
from rl_training.backends.memory import require_room
from rl_training.backends.precision import wanted_precision
from rl_training.backends.users_code import acts_with_users_code, has_users_loss
from rl_training.compiler.errors import RefusedError
from rl_training.compiler.function import shortcut_of
from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.scalar.methods import compiled
from rl_training.compiler.shortcut import NO_SEED, Shortcut, no_shortcut
from rl_training.compiler.targets.target import BFLOAT16, EMULATED, FLOAT32, target_for
from rl_training.compiler.torch_state import torch_threads
from rl_training.compiler.trace.sources import is_users
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.errors import InputError, NotCompiledError, TrainingError, warn
from rl_training.replay.replay import AgentReplay
from rl_training.replay.sampler import Sampler
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.normalizer import Normalizer
from rl_training.storage.tree import Tree, count

# Reading the loss from a GPU waits for it. A NaN stays in the parameters, so it is still found.
_DEVICE_CHECK_INTERVAL = 100
COPIES_BEFORE_COMPILING = 200  # of the targets
_SEED_BITS = 2**63 - 1
_LONGEST_WINDOW = 10_000
_MOST_FORWARDS = 8  # kept, each for one set of arrays
_LARGEST_COPY_ON_ONE_THREAD = 30_000  # above about this, torch wakes its own threads
ATTRIBUTES = "own_attributes"  # the key of a user's learner's attributes, in its state
_ADVICE = "Try a lower learning_rate, or scale the rewards and observations down."


def _overrides(learner: Learner, method: str) -> bool:
    return getattr(getattr(learner, method), "__func__", None) is not getattr(Learner, method)


def _warn_once(given: set[str], what: str, cause: str) -> None:
    if cause not in given:
        given.add(cause)
        warn(f"{what} on the torch backend, which is slower: {cause}.")


def _check_window(learner: Learner) -> None:
    length, settings = learner.window_length, learner.settings
    if not isinstance(length, int) or not 0 <= length <= _LONGEST_WINDOW:
        raise InputError(
            f"{type(learner).__name__}.window_length is {length!r}, but must be a whole number "
            f"from 0 to {_LONGEST_WINDOW:,}."
        )
    if length and settings.hindsight:
        raise settings.error("hindsight", "cannot be used with a learner that reads windows.")
    if length and settings.n_step_start:
        raise settings.error("n_step_start", "cannot be used with a learner that reads windows.")


class Executor:
    """Runs a learner's acting and updates, and moves them to torch if they cannot be compiled.

    `act`, `update` and `sync_targets` are written to be compiled. Each tries a shortcut to its
    program first, and leaves anything unusual to Python.
    """

    def __init__(
        self,
        spec: AlgorithmSpec,
        settings: Settings,
        options: AgentOptions,
        obs: ObsLayout,
        action_size: int,
        seed: int,
        normalizer: Normalizer | None,
    ) -> None:
        self._scaling = None if normalizer is None else normalizer.scaling
        if options.precision == BFLOAT16:
            options = options.replace(device="cpu")
        self._options, self._action_size = options, action_size
        self._seed = seed % 2**32  # of torch's draws. Each update adds its number
        make = functools.partial(
            spec.learner_class(), settings, obs, action_size, seed=seed, loss_fn=spec.loss_fn
        )
        with torch_threads(1):
            self.learner = on_chosen_device(options, make)
            self.keeper = None if is_built_in(self.learner) else Keeper(self.learner)
        if getattr(settings, "recurrent", None) and not self.learner.memory_size:
            raise settings.error("recurrent", "would be ignored, as this learner has no memory.")
        _check_window(self.learner)
        device = self.learner.device
        self.lent = False  # whether the user has been given the modules
        self._users_acting = self._watched = acts_with_users_code(self.learner)
        self._acts_on_torch = False  # because `outputs` cannot be compiled
        self._warned: set[str] = set()
        self._wanted_precision = wanted_precision(options, self.learner)
        self._choose_backend(None)
        self._trainables = parts = tuple(self.learner.trainables.values())
        parameters = [p for part in parts for p in part.online.parameters()]
        parameters += self.learner.own_parameters()
        is_checked = self._watched or has_users_loss(self.learner)
        require_room(self.learner, parameters, is_checked and self.placement.backend == "fused")
        self._host_stats = self.learner.stats.numpy().data if device.type == "cpu" else None
        self._beta_at = settings.beta_at if settings.prioritized else None
        self._rate_at = settings.lr_fraction_at if settings.lr_schedule == "linear" else None
        self._own_rates = None
        if self.keeper and schedules_own_rates(self.learner, self.keeper):
            self._own_rates = RateSchedule(self.learner, self.keeper)
        # It may give noise in some steps and none in others.
        self._has_users_noise = is_users(
            getattr(self.learner.acting_noise, "__module__", None) or ""
        )
        self._averages = settings.weight_averaging > 0
        self._is_small = sum(map(torch.numel, parameters)) < _LARGEST_COPY_ON_ONE_THREAD
        self._one_row = self.arrays_for(1)

    def require_supported(self) -> None:
        """Refuse state that cannot be saved, and settings that would be ignored.

        It is for new agents. A stored one opens, however it was trained.
        """
        if target_for(self.precision).emulates:
            warn(EMULATED)
        if self.keeper:
            for refusal in self.keeper.refusals:
                raise refusal
            require_applied(self.learner, self.keeper)

    def networks(self) -> dict[str, nn.Module]:
        """Each trainable and its target, and a user's other modules under their attributes."""
        modules = self.keeper.inventory().networks() if self.keeper else {}
        for name, part in self.learner.trainables.items():
            modules |= {name: part.online, f"{name}_target": part.target}
        return modules

    def own_tensors(self) -> dict[str, torch.Tensor]:
        """Those that a user's learner holds outside trainables and optimizers, by path."""
        return self.keeper.inventory().tensors() if self.keeper else {}

    def _choose_backend(self, refusal: str | None) -> None:
        """`refusal` says why the update cannot be compiled."""
        self.placement, self._refusal = place(self._options, self.learner, refusal), refusal
        self._backend: TorchBackend | FusedBackend
        self._backend = self._torch = TorchBackend(self.learner, self.placement.threads)
        self.precision = FLOAT32
        if self.placement.backend == "fused":
            warning = functools.partial(_warn_once, self._warned, "Some updates run")
            on_torch = None if self._options.backend == "fused" else warning
            threads = self.placement.threads
            self.precision = self._wanted_precision
            self._backend = FusedBackend(
                self.learner, threads, self._watched, on_torch, self.precision
            )
        self._acting = self._torch if self._acts_on_torch else self._backend
        self._forwards: dict[tuple[ActingArrays, bool, bool], tuple[Forward, Seeded]] = {}
        self._replay: AgentReplay | None = None
        self._masked = False
        self._exploring: ActingArrays | None = None  # those that `_outputs` explores with
        self._copy: Seeded | None = None
        self._copy_shortcut: Shortcut = no_shortcut
        self._copies = 0

    def is_all_compiled(self) -> bool:
        return self.placement.backend == "fused" and not self._acts_on_torch

    def expect_changes(self) -> None:
        """The user has the modules, so compiled code must look out for hooks and other changes."""
        self.lent = True
        if not self._watched:
            self._watched = True
            self._choose_backend(self._refusal)

    def adopt(self, other: "Executor") -> None:
        """Take over modules with the same weights, which the user may hold or have hooks on."""
        self.expect_changes()
        for name, part in self.learner.trainables.items():
            part.adopt(other.learner.trainables[name])

    @in_python
    def follow_edits(self) -> None:
        if self.lent:
            for part in self.learner.trainables.values():
                part.follow_edits()

    def _fall_back(self, refused: RefusedError, what: str) -> None:
        if self._options.backend == "fused":
            refused.undo()
            raise NotCompiledError(str(refused)) from None
        _warn_once(self._warned, what, str(refused))

    def explain(self) -> str:
        if not isinstance(self._backend, FusedBackend):
            return f"The update runs on torch: {self.placement.reason}."
        return self._backend.explain()

    def _diverged(self, problem: str) -> TrainingError:
        origins = self._backend.nan_origins if isinstance(self._backend, FusedBackend) else []
        traced = "".join(f" Traced back, {origin}." for origin in origins[:1])
        return TrainingError(f"training diverged: {problem}.{traced} {_ADVICE}")

    # Acting

    def _act_on_torch(self) -> None:
        self._acts_on_torch, self._acting, self._forwards = True, self._torch, {}
        self._exploring = None

    def arrays_for(self, rows: int) -> ActingArrays:
        return ActingArrays(self.learner, self._action_size, rows)

    def act(
        self, arrays: ActingArrays, rng: np.random.Generator | None, once: bool = False
    ) -> None:
        """Fill in the outputs and the next memory, greedily if there is no `rng`.

        Nothing is compiled for arrays that are used only `once`.
        """
        if current(self.lent):
            self.follow_edits()
        if rng is None or self._has_users_noise or current(self._exploring) is not arrays:
            self._prepare_outputs(arrays, rng, once)
        elif current(self._noise) is not None:
            self._put_noise(arrays, self.learner.acting_noise(rng, arrays.rows))
        seed = NO_SEED
        if self._users_acting:
            seed = self._seed if rng is None else rng.bit_generator.random_raw() & _SEED_BITS
        if not current(self._outputs_shortcut)(seed):
            self._compute_outputs(seed)
        if not math.isfinite(arrays.first_outputs[0]):
            self._refuse_outputs()

    @in_python
    def _prepare_outputs(
        self, arrays: ActingArrays, rng: np.random.Generator | None, once: bool
    ) -> None:
        noise = None if rng is None else self.learner.acting_noise(rng, arrays.rows)
        averaged = self._averages and rng is None and self.learner.updates > 0
        if (found := self._forwards.get((arrays, noise is None, averaged))) is None:
            found = self._forward_for(arrays, noise, averaged, once)
        forward, self._outputs = found
        self._outputs_shortcut = shortcut_of(self._outputs)
        self._exploring = None if rng is None or once else arrays
        self._noise: Any = forward.noise
        if noise is not None:
            self._put_noise(arrays, noise)

    def _put_noise(self, arrays: ActingArrays, noise: np.ndarray | None) -> None:
        operator.setitem(current(self._noise), ..., noise)
        if arrays.hold:
            arrays.hold(current(self._noise))

    @in_python
    def _compute_outputs(self, seed: int) -> None:
        try:
            self._outputs(None if seed == NO_SEED else seed)
        except RefusedError as refused:  # this call has run on torch
            self._fall_back(refused, "Actions are chosen")
            self._act_on_torch()
        finally:
            self._outputs_shortcut = shortcut_of(self._outputs)

    @in_python
    def _refuse_outputs(self) -> None:
        self.require_finite()
        raise TrainingError("the network's output is not finite. Scale the observations down.")

    def _forward_for(
        self, arrays: ActingArrays, noise: np.ndarray | None, averaged: bool, once: bool
    ) -> tuple[Forward, Seeded]:
        forward = Forward(self.learner, arrays, self._scaling, noise)
        call = (self._torch if once else self._acting).outputs(forward)
        if averaged:
            call = self.learner.greedy_weights()(call)
        if not once:
            if len(self._forwards) == _MOST_FORWARDS:
                del self._forwards[next(iter(self._forwards))]
            self._forwards[arrays, noise is None, averaged] = forward, call
        return forward, call

    def holding(self, obs: np.ndarray, memory: np.ndarray | None) -> ActingArrays:
        arrays = self.arrays_for(len(obs))
        arrays.obs[:], arrays.memory[:] = obs, 0 if memory is None else memory
        return arrays

    def outputs(
        self, obs: np.ndarray, memory: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`act` for any number of rows, as new arrays.

        Compiled code takes them one at a time, so each gets the same numbers in any batch.
        """
        if len(obs) > 1 and (self._users_acting or self._acting is self._torch):
            self.act(arrays := self.holding(obs, memory), rng, once=True)
            return arrays.outputs, arrays.next_memory
        one, results = self._one_row, []
        for row in range(len(obs)):
            one.obs[0], one.memory[0] = obs[row], 0 if memory is None else memory[row]
            self.act(one, rng)
            results.append((one.outputs.copy(), one.next_memory.copy()))
        if len(results) == 1:
            return results[0]
        outputs, memories = zip(*results, strict=True)
        return np.concatenate(outputs), np.concatenate(memories)

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        """For a rare call to torch, whose idle threads would then spin on the update's cores."""
        usual, self._torch = self._torch, TorchBackend(self.learner, 1)
        try:
            with torch_threads(1):
                yield
        finally:
            self._torch = usual

    def distribution(self, obs: np.ndarray, memory: np.ndarray | None) -> list[np.ndarray]:
        """The learner's `distribution`, on arrays."""
        forward = Forward(self.learner, self.holding(obs, memory), self._scaling, None)
        self.follow_edits()
        with self.learner.greedy_weights():
            return self._torch.seeded(forward.distribution)(self._seed)

    # Learning

    @in_python
    def _learn_from(self, replay: AgentReplay) -> None:
        learner = self.learner
        sizes = (learner.settings.batch_size, learner.noise_size, learner.layer_noise_size)
        sampler = Sampler(replay, *sizes, learner.window_length)
        batches = batches_for(learner, sampler, self._scaling, self._backend.fixed_shapes)
        self._sample = compiled(sampler.sample)
        if self._beta_at:
            self._reprioritize = sampler.reprioritize
        self._gather = batches.gather if batches.gathers else None
        self._update, self._batches = self._backend.update(batches), batches
        self._update_shortcut: Shortcut = no_shortcut
        self._replay, self._masked = replay, replay.masked

    def update(self, replay: AgentReplay, step: int) -> None:
        learner, beta_at = self.learner, self._beta_at
        if current(self.lent):
            self.follow_edits()
        if current(self._replay) is not replay or current(replay.masked) != current(self._masked):
            self._learn_from(replay)
        current(self._sample)(float(beta_at(step)) if beta_at else 1.0)
        if current(self._gather):
            current(self._gather)()  # type: ignore[misc]
        if self._rate_at and self.keeper:
            self._lower_users_rates(float(self._rate_at(step)))
        elif self._rate_at:
            for part in self._trainables:
                part.scale_rate(float(self._rate_at(step)))
        learner.updates += 1
        seed = self._seed + current(learner.updates)
        if not current(self._update_shortcut)(seed):
            self._make_update(seed)
        elif self._own_rates:
            self._after_users_update()
        if self._host_stats is not None:
            for index in range(len(self._host_stats)):
                if not math.isfinite(self._host_stats[index]):
                    self.losses()
        elif current(learner.updates) % _DEVICE_CHECK_INTERVAL == 0:
            self.losses()
        if beta_at:
            current(self._reprioritize)()

    @in_python
    def _lower_users_rates(self, fraction: float) -> None:
        for part in self.learner.trainables.values():
            part.scale_rate(fraction)
        if self._own_rates:
            self._own_rates.lower(fraction)

    @in_python
    def _make_update(self, seed: int) -> None:
        try:
            self._update(seed)
        except RefusedError as refused:
            self.learner.updates -= self._options.backend == "fused"
            in_float32 = " in float32" * (self.precision == BFLOAT16)
            self._fall_back(refused, f"Updates run{in_float32}")
            self._choose_backend(str(refused))
        finally:
            self._update_shortcut = shortcut_of(self._update)
        if self.keeper:
            self._after_users_update()

    @in_python
    def _after_users_update(self) -> None:
        if self._own_rates:
            self._own_rates.put_back()
        if self._batches.has_run:
            self._batches.has_run = False
            self._after_users_code()

    def _after_users_code(self) -> None:
        """It may have replaced a layer, or have stored something that cannot be saved."""
        if self.keeper:
            for part in self.learner.trainables.values():
                part.follow_edits()
            self.keeper.check()

    def sync_targets(self) -> None:
        if current(self.lent):
            self.follow_edits()
        if not current(self._copy_shortcut)(NO_SEED):
            self._copy_targets()

    @in_python
    def _copy_targets(self) -> None:
        """Frequent copies are compiled, unless the learner has a way of its own to make them."""
        is_own, self._copies = _overrides(self.learner, "sync_targets"), self._copies + 1
        is_due = self._copies == COPIES_BEFORE_COMPILING and not is_own
        if is_due and isinstance(self._backend, FusedBackend):
            self._copy = self._backend.target_copy()
        if self._copy is None:
            with self._copying():
                self.learner.sync_targets()
        else:
            try:
                self._copy(None)
            except RefusedError:  # torch has made this copy, and makes the same ones
                self._copy = None
            self._copy_shortcut = shortcut_of(self._copy) if self._copy else no_shortcut
        if is_own:
            self._after_users_code()

    @in_python
    def end_episode(self, total_reward: float) -> None:
        self.follow_edits()
        with self._copying():
            self.learner.end_episode(total_reward)
        self._after_users_code()

    def _copying(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._is_small else torch_threads(1)

    @in_python
    def losses(self) -> dict[str, float]:
        """The last update's figures."""
        learner = self.learner
        stats = learner.stats if self._host_stats is None else self._host_stats
        losses = dict(zip(learner.stat_names, stats.tolist(), strict=True))
        for name, value in losses.items():
            if not math.isfinite(value):
                kind = "NaN" if math.isnan(value) else "infinite"
                raise self._diverged(f"{name} is {kind} at update {learner.updates}")
        if learner.reward_scale is not None and "q_mean" in losses:
            losses["q_mean"] /= learner.reward_scale.item()
        return losses

    def require_finite(self) -> None:
        """Refuse to go on from, or to save, networks that have diverged."""
        self.losses()
        for name, part in self.learner.trainables.items():
            if not all(np.isfinite(flat.cpu().numpy()).all() for flat in part.buffers().values()):
                raise self._diverged(f"the {name} network has NaN or infinite values")
        if self.keeper and (path := self.keeper.diverged()):
            raise self._diverged(f"{path} has NaN or infinite values")

    def state(self) -> Tree:
        self.follow_edits()
        self.require_finite()
        own: Tree = {"torch_seed": self._seed, "not_compiled": self._refusal}
        own["acts_on_torch"] = self._acts_on_torch
        if self._own_rates:
            self._own_rates.put_back()  # after an update that failed
        if self.keeper:
            own[ATTRIBUTES] = self.keeper.state()
        return self.learner.state() | own

    def restore(self, state: Tree) -> None:
        """A run that has left the fused backend stays on torch, so that it goes on bit for bit."""
        if self.keeper:
            self.keeper.restore(state.get(ATTRIBUTES))
            self._after_users_code()
        self.learner.restore(state)
        if state["torch_seed"] is not None:
            self._seed = count(state["torch_seed"])
        if state["not_compiled"] and self._options.backend == "auto":
            self._choose_backend(str(state["not_compiled"]))
        if state["acts_on_torch"] and self._options.backend == "auto":
            self._act_on_torch()
