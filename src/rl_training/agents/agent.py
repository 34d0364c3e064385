"""The step-wise methods. Each checks all of its input before it changes anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_training.agents.policy import Policy
from rl_training.envs.values import as_numbers, flags_of, one_flag, one_reward, rewards_of
from rl_training.errors import CallOrderError, InputError, warn


class Agent(Policy):
    """An agent that is told of each step, in one environment or in N of them."""

    _warned_of_truncated = False

    # One environment

    def start(self, state: Any, deterministic: bool = False) -> Any:
        """Begin an episode and return the first action. An unfinished one counts as truncated."""
        obs = self._observations.encode(state, "state")
        self._core.set_rows(1)
        self._core.begin(0, obs)
        self._started = True
        return self._act(obs, deterministic)

    def step(
        self,
        reward: Any,
        state: Any,
        done: Any = False,
        deterministic: bool = False,
        *,
        applied_action: Any = None,
    ) -> Any:
        """Store the step, update if due, and return the next action.

        `done` means terminated, and `start` must come next. For a time limit, use `truncate`.
        """
        self._require_episode("step")
        obs = self._observations.encode(state, "state")
        self._observe(reward, obs, one_flag(done, "done"), False, applied_action)
        return self._act(obs, deterministic)

    def end(self, reward: Any, *, applied_action: Any = None) -> None:
        """Store the step that terminated the episode, and update if due."""
        self._observe(reward, self._require_episode("end"), True, False, applied_action)

    def truncate(self, reward: Any, state: Any, *, applied_action: Any = None) -> None:
        """End an episode that was only cut short, so that the value of `state` still counts."""
        self._require_episode("truncate")
        obs = self._observations.encode(state, "state")
        self._observe(reward, obs, False, True, applied_action)

    def _require_episode(self, method: str) -> np.ndarray:
        obs = self._core.obs
        if len(obs) != 1 and self._started:
            raise CallOrderError(f"{len(obs)} environments were started. Use {method}_batch.")
        if obs[0] is None:
            raise CallOrderError(f"No episode is running. Call start before {method}.")
        return obs[0]

    def _observe(
        self, reward: Any, obs: np.ndarray, terminated: bool, truncated: bool, applied: Any
    ) -> None:
        reward = one_reward(reward)
        if applied is not None:
            batch = as_numbers(applied, "applied_action")[None]
            self._core.pending = self._actions.encode_batch(batch, 1, "applied_action")
        self._started = not (terminated or truncated)
        self._core.observe(0, reward, obs, terminated, truncated)

    def _act(self, obs: np.ndarray, deterministic: bool) -> Any:
        action = self._core.pending[0] = self._core.choose(obs[None], deterministic)[0]
        return self._actions.decode(action)

    # N environments

    def start_batch(
        self, states: Any, deterministic: bool = False, *, mask: Any = None
    ) -> np.ndarray:
        """`start` for N environments, or for the rows in `mask`. The others keep their actions."""
        core = self._core
        if mask is None or not self._started:
            obs = self._observations.encode_batch(states, "states")
            if mask is not None and not all(flags_of(mask, len(obs), "mask")):
                raise CallOrderError("Call start_batch for all environments before using a mask.")
            core.set_rows(len(obs))
            rows = list(range(len(obs)))
        else:
            obs = self._observations.encode_batch(states, "states", len(core.obs))
            rows = np.flatnonzero(flags_of(mask, len(obs), "mask")).tolist()
        self._started = True
        for row in rows:
            core.begin(row, obs[row])
        if rows:
            for row, action in zip(rows, core.choose(obs[rows], deterministic), strict=True):
                core.pending[row] = action
        return self._actions.decode_batch(core.pending)

    def step_batch(
        self,
        rewards: Any,
        next_states: Any,
        dones: Any,
        deterministic: bool = False,
        *,
        truncated: Any = None,
        final_states: Any = None,
        applied_actions: Any = None,
    ) -> np.ndarray:
        """`step` for N environments. `dones` means terminated, and wins over `truncated`.

        What follows the end of an episode depends on the agent's `autoreset`. With `next_step`,
        that environment's next row is its reset. With `same_step`, `next_states` holds the reset
        and `final_states` the true last state. With `disabled`, call `start_batch(mask=...)`.
        """
        core, rows = self._core, self._require_batch("step_batch")
        mode = core.options.autoreset
        obs = self._observations.encode_batch(next_states, "next_states", rows)
        terminated = flags_of(dones, rows, "dones")
        cut = [False] * rows if truncated is None else flags_of(truncated, rows, "truncated")
        waiting = [row for row in range(rows) if core.obs[row] is None]
        if waiting and mode != "next_step":
            raise CallOrderError(
                f"The episodes of rows {waiting} have ended. Call start_batch(states, mask=...)."
            )
        if mode == "same_step":
            last = self._final_states(obs, final_states, terminated, cut)
        elif final_states is None:
            last = list(obs)
        else:
            raise InputError(f"final_states needs autoreset='same_step', but it is {mode!r}.")
        checked = self._checked_outcomes(rewards, applied_actions)
        if truncated is None and not self._warned_of_truncated:
            self._warned_of_truncated = True
            warn(
                "step_batch was called without truncated=, so it cannot see time limits. Pass the "
                "environment's terminated flags as dones, and its truncated flags as truncated."
            )

        self._observe_batch(*checked, last, terminated, cut)
        for row in range(rows):
            if row in waiting or (mode == "same_step" and core.obs[row] is None):
                core.begin(row, obs[row])
        core.pending = list(core.choose(obs, deterministic))
        return self._actions.decode_batch(core.pending)

    def end_batch(self, rewards: Any, *, applied_actions: Any = None) -> None:
        """`end` for N environments."""
        rows = self._require_batch("end_batch")
        checked = self._checked_outcomes(rewards, applied_actions)
        self._started = False
        self._observe_batch(*checked, list(self._core.obs), [True] * rows, [False] * rows)

    def truncate_batch(self, rewards: Any, states: Any, *, applied_actions: Any = None) -> None:
        """`truncate` for N environments."""
        rows = self._require_batch("truncate_batch")
        obs = self._observations.encode_batch(states, "states", rows)
        checked = self._checked_outcomes(rewards, applied_actions)
        self._started = False
        self._observe_batch(*checked, list(obs), [False] * rows, [True] * rows)

    def _require_batch(self, method: str) -> int:
        if not self._started:
            raise CallOrderError(f"No episodes are running. Call start_batch before {method}.")
        return len(self._core.obs)

    def _final_states(
        self, obs: np.ndarray, final_states: Any, terminated: list[bool], truncated: list[bool]
    ) -> list[np.ndarray]:
        last = list(obs)
        if final_states is not None and len(final_states) != len(obs):
            raise InputError(f"final_states has {len(final_states)} rows, but N is {len(obs)}.")
        for row in range(len(obs)):
            final = None if final_states is None else final_states[row]
            if final is not None and (terminated[row] or truncated[row]):
                last[row] = self._observations.encode(final, f"final_states[{row}]")
            elif truncated[row] and not terminated[row]:
                raise InputError(
                    f"Row {row} was truncated, so its value needs its true last state. "
                    "Pass final_states=info['final_obs']."
                )
        return last

    def _checked_outcomes(self, rewards: Any, applied: Any) -> tuple[list[float], list[Any]]:
        actions = self._core.pending
        if applied is not None:
            actions = self._actions.encode_batch(applied, len(actions), "applied_actions")
        return rewards_of(rewards, len(actions)), actions

    def _observe_batch(
        self,
        rewards: list[float],
        actions: list[Any],
        obs: Sequence[Any],
        terminated: list[bool],
        truncated: list[bool],
    ) -> None:
        """Rows whose episodes have ended already took no step, and are passed over."""
        core = self._core
        core.pending = actions
        for row, outcome in enumerate(zip(rewards, obs, terminated, truncated, strict=True)):
            if core.obs[row] is not None:
                core.observe(row, *outcome)
