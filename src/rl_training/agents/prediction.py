"""Actions and values for any observations, apart from training."""

import functools
from typing import Any

import numpy as np

from rl_training.agents.exploration import Explorer, explorer_for
from rl_training.agents.locking import AgentLock
from rl_training.backends.executor import Executor
from rl_training.envs.actions import Actions
from rl_training.envs.observations import Observations
from rl_training.envs.values import flags_of
from rl_training.errors import InputError

Memory = np.ndarray | None


class Predictor:
    def __init__(
        self,
        algo: str,
        executor: Executor,
        spaces: tuple[Observations, Actions],
        rng: np.random.Generator,
        lock: AgentLock,
    ) -> None:
        self.lock = lock
        self._algo, self._executor, self._rng = algo, executor, rng
        self._observations, self._actions = spaces
        self._memory: Memory = None  # a recurrent network's, from one `predict` to the next
        settings, size = executor.learner.settings, self._actions.size

        @functools.lru_cache(maxsize=4)
        def explorer(rows: int) -> Explorer:
            return explorer_for(settings, np.zeros((rows, size), np.float32), rng)

        self._explorer = explorer

    def choose(
        self, obs: np.ndarray, allowed: Any, memory: Memory, step: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for encoded observations, and the new memory. With a `step`, it explores."""
        rng = None if step is None else self._rng
        with self.lock.mutex:
            outputs, memory = self._executor.outputs(obs, memory, rng)
            explorer = self._explorer(len(obs))
            explorer.outputs[:], explorer.allowed[:] = outputs, allowed
            explorer.greedy() if step is None else explorer.explore(step)
            return explorer.actions.copy(), memory

    def _encode(self, state: Any) -> tuple[np.ndarray, bool, Memory]:
        """As `encode_any`, with `predict`'s memory if that belongs to as many rows."""
        obs, is_batch = self._observations.encode_any(state)
        fits = self._memory is not None and len(self._memory) == len(obs)
        return obs, is_batch, self._memory if fits else None

    def predict(self, state: Any, step: int | None, mask: Any, episode_start: Any) -> Any:
        (obs, is_batch, memory), actions = self._encode(state), self._actions
        if mask is None and self._observations.has_mask and not actions.continuous:
            mask = state[self._observations.mask_key]
        if mask is None:
            allowed: Any = True
        elif is_batch:
            allowed = actions.allowed_batch(mask, np.zeros(len(obs), bool))
        else:
            allowed = actions.allowed(mask, False)
        if episode_start is not False:
            rows = len(obs) if np.ndim(episode_start) else 1
            starts = flags_of(episode_start, rows, "episode_start")
            memory = None if memory is None else memory * ~starts[:, None]
        chosen, self._memory = self.choose(obs, allowed, memory, step)
        return actions.decode_batch(chosen) if is_batch else actions.decode(chosen[0])

    def q_values(self, state: Any) -> np.ndarray:
        if self._actions.continuous:
            raise InputError(f"{self._algo} has continuous actions, so no q_values.")
        obs, is_batch, memory = self._encode(state)
        values = self._executor.outputs(obs, memory)[0]
        if (scale := self._executor.learner.reward_scale) is not None:
            values /= scale.item()
        return values if is_batch else values[0]

    def return_distribution(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        if not self._executor.learner.distributional:
            raise InputError(
                f"This {self._algo} agent learns no return distribution. "
                "Use c51, qr_dqn or a categorical critic."
            )
        obs, is_batch, memory = self._encode(state)
        support, probabilities = self._executor.distribution(obs, memory)
        if is_batch:
            return support, probabilities
        return support if support.ndim == 1 else support[0], probabilities[0]
