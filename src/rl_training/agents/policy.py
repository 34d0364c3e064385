"""The half of an agent that needs no episode: predicting and manual learning."""

from typing import Any

import numpy as np
from torch import nn

from rl_training.agents.core import Core, LoggedStep
from rl_training.agents.recipe import Recipe
from rl_training.config.fields import positive_count
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.data.replay import ReplayBuffer
from rl_training.envs.actions import Actions, Mask
from rl_training.envs.observations import Observations
from rl_training.envs.values import flags_of, rewards_of
from rl_training.errors import CallOrderError, InputError


class Policy:
    _core: Core
    _observations: Observations
    _actions: Actions
    _started: bool  # whether `start` has been called since the last `end` or `reset`
    _memory: np.ndarray | None = None  # a recurrent network's, in `predict`

    def _set_up(
        self,
        recipe: Recipe,
        settings: Settings,
        options: AgentOptions,
        observations: Observations,
        actions: Actions,
    ) -> None:
        self._core = Core(recipe, settings, options, observations.layout, actions)
        self._observations, self._actions, self._started = observations, actions, False

    @property
    def total_steps(self) -> int:
        """Environment steps over all environments. Logged steps are not counted."""
        return self._core.total_steps

    @property
    def updates(self) -> int:
        """Updates since the networks were made."""
        return self._core.brain.learner.updates

    @property
    def settings(self) -> Settings:
        return self._core.settings

    @property
    def backend(self) -> str:
        """`fused` or `torch`."""
        return self._core.brain.placement.backend

    @property
    def replay(self) -> ReplayBuffer:
        """The stored transitions, in the learner's units. Sampling it changes what is learned."""
        return self._core.experience.replay

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The live torch modules, on either backend. Each `name` has a `name_target`."""
        modules: dict[str, nn.Module] = {}
        self._core.brain.expect_changes()
        for name, part in self._core.brain.learner.trainables.items():
            modules |= {name: part.online, f"{name}_target": part.target}
        return modules

    def _masks(self, states: Any, given: Any, ended: list[bool]) -> list[Mask]:
        """Each row's allowed actions, from the masks that were given or are in the states."""
        masks = self._observations.mask_in(states, given)
        if masks is None:
            return [None] * len(ended)
        rows = self._actions.rows_of(masks)
        if len(rows) != len(ended):
            raise InputError(f"action_mask has {len(rows)} rows, but N is {len(ended)}.")
        return [self._actions.allowed(*pair) for pair in zip(rows, ended, strict=True)]

    def _memory_for(self, rows: int) -> np.ndarray | None:
        """`predict`'s memory, if it belongs to this many rows."""
        return self._memory if self._memory is not None and len(self._memory) == rows else None

    def predict(
        self,
        state: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """The action for a state, or actions for a batch. Nothing is stored or learned.

        A recurrent agent remembers the states of earlier calls, apart from those of training.
        `episode_start`, one flag or one for each row, clears that memory.
        """
        obs, is_batch = self._observations.encode_any(state)
        mask = self._observations.mask_in(state, action_mask)
        masks = self._masks(state, mask if is_batch or mask is None else [mask], [False] * len(obs))
        memory = self._memory_for(len(obs))
        if episode_start is not False:
            rows = len(obs) if np.ndim(episode_start) else 1
            starts = np.array(flags_of(episode_start, rows, "episode_start"))
            memory = None if memory is None else memory * ~starts[:, None]
        rng = None if deterministic else self._core.rngs["predicting"]
        actions, self._memory = self._core.act(obs, masks, memory, rng)
        return self._actions.decode_batch(actions) if is_batch else self._actions.decode(actions[0])

    def q_values(self, state: Any) -> np.ndarray:
        """Each action's expected return: (num_actions,), or (N, num_actions) for a batch.

        A recurrent agent reads `predict`'s memory, and leaves it as it is.
        """
        if self._actions.continuous:
            raise InputError(f"{self._core.recipe.name} has continuous actions, so no q_values.")
        obs, is_batch = self._observations.encode_any(state)
        values = self._core.brain.outputs(obs, None, self._memory_for(len(obs)))[0]
        return values if is_batch else values[0]

    def return_distribution(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        """Possible returns and their probabilities.

        C51 gives (n_atom,) and (num_actions, n_atom). QR-DQN gives (num_actions, n_quantiles)
        twice. Categorical critics give (n_atom,) twice, for the greedy action.
        """
        if not self._core.brain.learner.distributional:
            raise InputError(
                f"This {self._core.recipe.name} agent learns no return distribution. "
                "Use c51, qr_dqn or a categorical critic."
            )
        obs, is_batch = self._observations.encode_any(state)
        support, probabilities = self._core.brain.distribution(obs, self._memory_for(len(obs)))
        if is_batch:
            return support, probabilities
        return support if support.ndim == 1 else support[0], probabilities[0]

    def add_transitions(
        self,
        obs: Any,
        actions: Any,
        rewards: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        action_mask: Any = None,
    ) -> None:
        """Put logged steps into replay, in time order and in the environment's units.

        An episode also counts as truncated at the last step given, and wherever the next row's
        `obs` is not this row's `next_obs`, so no n-step window spans a gap in the log.
        `action_mask` marks the actions that each `next_obs` allows.
        """
        before = self._observations.encode_batch(obs, "obs")
        rows = len(before)
        after = self._observations.encode_batch(next_obs, "next_obs", rows)
        gaps = np.append((after[:-1] != before[1:]).any(axis=1), True)
        ends = np.array(flags_of(terminated, rows, "terminated"))
        cuts = gaps | flags_of(truncated, rows, "truncated")
        columns = (
            before,
            self._actions.encode_batch(actions, rows, "actions"),
            rewards_of(rewards, rows),
            after,
            self._masks(next_obs, action_mask, (ends | cuts).tolist()),
            ends.tolist(),
            cuts.tolist(),
        )
        self._core.add_logged(list(map(LoggedStep, *columns)))

    def update(self, n: int = 1) -> dict[str, float]:
        """Make `n` updates now, and return the last one's losses."""
        n = positive_count(n, "n")
        if not len(self._core.experience.replay):
            raise CallOrderError("Replay is empty. Call step or add_transitions before update.")
        for _ in range(n):
            self._core.update_now()
        return self._core.brain.losses()

    def reset(self) -> None:
        """Start over: empty replay, no steps, no episode and new networks."""
        self._core.forget()
        self._started = False
        self.reset_nets_and_opts()

    def reset_nets_and_opts(self) -> None:
        """New networks, targets and optimizer state. Replay and `total_steps` stay."""
        self._core.renew_networks()
        self._memory = None
