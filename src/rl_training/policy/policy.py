"""The way from readings to commands, for `predict`, evaluation and exports.

    readings -> wrappers -> encoding -> history -> scaling -> network -> choice -> bound -> hold
    -> commands

Training steps its environments through the wrappers themselves, and acts with the same encoding,
history, scaling, network and bounds.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_training.backends.executor import Executor
from rl_training.envs.statistics import Statistics
from rl_training.envs.wrapping import Wrapping
from rl_training.errors import InputError
from rl_training.policy.exploration import explorer_for
from rl_training.policy.past import Past
from rl_training.policy.wrappers import Wrappers
from rl_training.spaces.actions import Actions
from rl_training.spaces.normalizer import Normalizer
from rl_training.spaces.observations import Observations
from rl_training.spaces.values import flags_of

Memory = np.ndarray | None


class _Carried(NamedTuple):
    """What one `predict` leaves for the next."""

    memory: Memory = None  # a recurrent network's, and then the state of the policy's `Past`
    history: Memory = None  # the wrappers'
    actions: Memory = None  # which are held while a wrapper skips steps


class _Seen(NamedTuple):
    obs: Any  # as the wrappers give it: a batch, if there are any
    encoded: np.ndarray
    is_batch: bool
    past: _Carried  # with the history after these readings
    deciding: np.ndarray | None


@dataclass(eq=False)
class Policy:
    """It shares the agent's live networks and statistics. Callers hold the agent's lock."""

    algo: str
    observations: Observations
    past: Past
    normalizer: Normalizer | None
    executor: Executor
    actions: Actions
    rng: np.random.Generator
    mutex: Any = field(default_factory=threading.RLock)  # an agent gives it its own
    wrappers: Wrappers = field(default_factory=lambda: Wrappers(Wrapping(), dict))

    _carried: _Carried = field(default=_Carried(), init=False)  # a copy begins without

    def __post_init__(self) -> None:
        settings, size, rng = self.executor.learner.settings, self.actions.size, self.rng
        self._explorer = functools.lru_cache(maxsize=4)(
            lambda rows: explorer_for(settings, np.zeros((rows, size), np.float32), rng)
        )

    def behind(self, wrapping: Wrapping, statistics: Callable[[], Statistics]) -> "Policy":
        """The same networks, for the bare environment beneath these wrappers."""
        return replace(self, wrappers=Wrappers(wrapping, statistics))

    @property
    def readings(self) -> Observations:
        return self.wrappers.readings or self.observations

    @property
    def commands(self) -> Actions:
        return self.wrappers.commands or self.actions

    def _inputs(
        self, obs: np.ndarray, memory: Memory
    ) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
        """What the network reads, its memory, and the state of `past`."""
        size = self.executor.learner.memory_size
        if memory is None:
            memory = np.zeros((len(obs), size + self.past.size), np.float32)
        state = torch.from_numpy(memory[:, size:])
        if self.past.history:
            obs = self.past.seen(torch.tensor(obs), state).numpy()
        return obs, memory[:, :size], state

    def choose(
        self, obs: np.ndarray, allowed: Any, memory: Memory, step: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for encoded observations, and the new memory. With a `step`, it explores."""
        if not self.past.size:
            return self._decide(obs, allowed, memory, step)
        (obs, memory, state), forbidden = self._inputs(obs, memory), None
        if not self.actions.continuous:
            forbidden = torch.from_numpy(~np.broadcast_to(allowed, (len(obs), self.actions.size)))
        deciding, chosen = self.past.deciding(state, forbidden), self.past.held(state)
        if deciding.any():
            actions, following = self._decide(obs, allowed, memory, step)
            chosen, memory = torch.from_numpy(actions), np.where(deciding, following, memory)
        state = self.past.following(state, torch.tensor(obs), chosen, deciding)
        return self.past.held(state).numpy().copy(), np.hstack([memory, state.numpy()])

    def _decide(
        self, obs: np.ndarray, allowed: Any, memory: Memory, step: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rng = None if step is None else self.rng
        with self.mutex:
            outputs, memory = self.executor.outputs(obs, memory, rng)
            explorer = self._explorer(len(obs))
            explorer.outputs[:], explorer.allowed[:] = outputs, allowed
            explorer.greedy() if step is None else explorer.explore(step)
            return explorer.actions.copy(), memory

    def distribution(self, obs: np.ndarray, memory: Memory) -> list[np.ndarray]:
        """Returns and their probabilities, with the arguments of `choose`."""
        return self.executor.distribution(*self._inputs(obs, memory)[:2])

    def _see(self, readings: Any, episode_start: Any = False) -> _Seen:
        """The past counts if it belongs to as many rows, and its episode goes on."""
        self.wrappers.require_held()
        memory, history, actions = self._carried
        encoded, is_batch = self.readings.encode_any(readings)
        obs, starts, deciding = readings, None, None
        if episode_start is not False:
            rows = len(encoded) if np.ndim(episode_start) else 1
            starts = flags_of(episode_start, rows, "episode_start")
        if self.wrappers.readings is not None:
            obs, history, deciding = self.wrappers.apply(readings, history, starts)
            encoded = self.observations.encode_batch(obs, "What the wrappers make of it")
        if memory is None or actions is None or len(memory) != len(encoded):
            memory = actions = None
        elif starts is not None:
            memory = memory * ~starts[:, None]
        return _Seen(obs, encoded, is_batch, _Carried(memory, history, actions), deciding)

    def _allowed(self, seen: _Seen, mask: Any) -> Any:
        is_batch = seen.is_batch
        if mask is None and self.observations.has_mask and self.actions.has_choices:
            mask = seen.obs[self.observations.mask_key]
            is_batch |= self.wrappers.readings is not None
        if mask is None:
            return True
        if is_batch:
            return self.actions.allowed_batch(mask, np.zeros(len(seen.encoded), bool))
        return self.actions.allowed(mask, False)

    def predict(
        self, readings: Any, step: int | None = None, mask: Any = None, episode_start: Any = False
    ) -> Any:
        seen = self._see(readings, episode_start)
        past = seen.past
        chosen, memory = self.choose(seen.encoded, self._allowed(seen, mask), past.memory, step)
        if seen.deciding is not None and past.memory is not None:
            chosen = np.where(seen.deciding, chosen, past.actions)  # type: ignore[arg-type]
            memory = np.where(seen.deciding, memory, past.memory)
        self._carried = _Carried(memory, past.history, chosen)
        commands = self.commands
        return commands.decode_batch(chosen) if seen.is_batch else commands.decode(chosen[0])

    def q_values(self, readings: Any) -> np.ndarray:
        if self.actions.continuous:
            raise InputError(f"{self.algo} has continuous actions, so no q_values.")
        seen = self._see(readings)
        values = self.executor.outputs(*self._inputs(seen.encoded, seen.past.memory)[:2])[0]
        if (scale := self.executor.learner.reward_scale) is not None:
            values /= scale.item()
        return values if seen.is_batch else values[0]

    def return_distribution(self, readings: Any) -> tuple[np.ndarray, np.ndarray]:
        if not self.executor.learner.distributional:
            raise InputError(
                f"This {self.algo} agent learns no return distribution. "
                "Use c51, qr_dqn or a categorical critic."
            )
        seen = self._see(readings)
        support, probabilities = self.distribution(seen.encoded, seen.past.memory)
        if seen.is_batch:
            return support, probabilities
        return support if support.ndim == 1 else support[0], probabilities[0]
