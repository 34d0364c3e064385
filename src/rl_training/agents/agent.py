"""The step-wise methods. Each checks all of its input before it changes anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_training.agents.experience import Row
from rl_training.agents.saving import SavedPolicy
from rl_training.envs.actions import Mask
from rl_training.envs.values import as_numbers, flags_of, one_flag, one_reward, rewards_of
from rl_training.errors import CallOrderError, InputError, warn

Seen = tuple[Any, Mask]  # an encoded observation and the actions that it allows


class Agent(SavedPolicy):
    """An agent that is told of each step, in one environment or in N of them.

    With discrete actions, `action_mask` marks the actions that a state allows.
    """

    _warned_of_truncated = False

    # One environment

    def start(self, state: Any, deterministic: bool = False, *, action_mask: Any = None) -> Any:
        """Begin an episode and return the first action. An unfinished one counts as truncated."""
        obs, allowed = self._see(state, action_mask, ended=False)
        self._core.set_rows(1)
        self._core.begin(self._core.experience.rows[0], obs, allowed)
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
        action_mask: Any = None,
    ) -> Any:
        """Store the step, update if due, and return the next action.

        `done` means terminated, and `start` must come next. For a time limit, use `truncate`.
        """
        row, done = self._running_row("step"), one_flag(done, "done")
        seen = self._see(state, action_mask, done)
        self._observe(row, reward, seen, done, False, applied_action)
        return self._act(seen[0], deterministic)

    def end(self, reward: Any, *, applied_action: Any = None) -> None:
        """Store the step that terminated the episode, and update if due."""
        row = self._running_row("end")
        self._observe(row, reward, (row.obs, None), True, False, applied_action)

    def truncate(
        self, reward: Any, state: Any, *, applied_action: Any = None, action_mask: Any = None
    ) -> None:
        """End an episode that was only cut short, so that the value of `state` still counts."""
        row = self._running_row("truncate")
        self._observe(row, reward, self._see(state, action_mask, True), False, True, applied_action)

    def _running_row(self, method: str) -> Row:
        rows = self._core.experience.rows
        if len(rows) != 1 and self._started:
            raise CallOrderError(f"{len(rows)} environments were started. Use {method}_batch.")
        if rows[0].obs is None:
            raise CallOrderError(f"No episode is running. Call start before {method}.")
        return rows[0]

    def _see(self, state: Any, mask: Any, ended: bool, what: str = "state") -> Seen:
        obs, mask = self._observations.encode(state, what), self._observations.mask_in(state, mask)
        return obs, None if mask is None else self._actions.allowed(mask, ended)

    def _observe(
        self, row: Row, reward: Any, seen: Seen, terminated: bool, truncated: bool, applied: Any
    ) -> None:
        reward = one_reward(reward)
        if applied is not None:
            batch = as_numbers(applied, "applied_action")[None]
            (row.action,) = self._actions.encode_batch(batch, 1, "applied_action")
        self._started = not (terminated or truncated)
        self._core.observe(row, reward, *seen, terminated, truncated)

    def _act(self, obs: np.ndarray, deterministic: bool) -> Any:
        rows = self._core.experience.rows
        self._core.choose(rows, obs[None], deterministic)
        return self._actions.decode(rows[0].action)

    # N environments

    def start_batch(
        self, states: Any, deterministic: bool = False, *, mask: Any = None, action_mask: Any = None
    ) -> np.ndarray:
        """`start` for N environments, or for the rows in `mask`. The others keep their actions."""
        core, rows = self._core, self._core.experience.rows
        partial = mask is not None and self._started
        obs = self._observations.encode_batch(states, "states", len(rows) if partial else None)
        chosen = [True] * len(obs) if mask is None else flags_of(mask, len(obs), "mask")
        if not partial and not all(chosen):
            raise CallOrderError("Call start_batch for all environments before using a mask.")
        masks = self._masks(states, action_mask, [not flag for flag in chosen])
        if not partial:
            core.set_rows(len(obs))
        self._started = True
        indices = np.flatnonzero(chosen).tolist()
        for index in indices:
            core.begin(rows[index], obs[index], masks[index])
        if indices:
            core.choose([rows[index] for index in indices], obs[indices], deterministic)
        return self._actions.decode_batch([row.action for row in rows])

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
        action_mask: Any = None,
        final_action_mask: Any = None,
    ) -> np.ndarray:
        """`step` for N environments. `dones` means terminated, and wins over `truncated`.

        What follows the end of an episode depends on the agent's `autoreset`. With `next_step`,
        that environment's next row is its reset. With `same_step`, `next_states` holds the reset,
        and `final_states` and `final_action_mask` the true last state. With `disabled`, call
        `start_batch(mask=...)`.
        """
        core, rows = self._core, self._running_rows("step_batch")
        mode, n = core.options.autoreset, len(rows)
        obs = self._observations.encode_batch(next_states, "next_states", n)
        terminated = flags_of(dones, n, "dones")
        cut = [False] * n if truncated is None else flags_of(truncated, n, "truncated")
        waiting = [row.obs is None for row in rows]
        if any(waiting) and mode != "next_step":
            raise CallOrderError(
                f"The episodes of rows {np.flatnonzero(waiting).tolist()} have ended. "
                "Call start_batch(states, mask=...)."
            )
        ended = [(a or b) and not c for a, b, c in zip(terminated, cut, waiting, strict=True)]
        fresh = ended if mode == "same_step" else waiting  # rows whose next state is a reset
        masks = self._masks(next_states, action_mask, [False] * n if fresh is ended else ended)
        seen: list[Seen] = list(zip(obs, masks, strict=True))
        if mode == "same_step":
            self._put_final_states(seen, final_states, final_action_mask, terminated, cut)
        elif final_states is not None:
            raise InputError(f"final_states needs autoreset='same_step', but it is {mode!r}.")
        checked = self._checked_outcomes(rewards, applied_actions)
        if truncated is None and not self._warned_of_truncated:
            self._warned_of_truncated = True
            warn(
                "step_batch was called without truncated=, so it cannot see time limits. Pass the "
                "environment's terminated flags as dones, and its truncated flags as truncated."
            )

        self._observe_batch(*checked, seen, terminated, cut)
        for index, row in enumerate(rows):
            if fresh[index]:
                core.begin(row, obs[index], masks[index])
        core.choose(rows, obs, deterministic)
        return self._actions.decode_batch([row.action for row in rows])

    def end_batch(self, rewards: Any, *, applied_actions: Any = None) -> None:
        """`end` for N environments."""
        seen: list[Seen] = [(row.obs, None) for row in self._running_rows("end_batch")]
        checked = self._checked_outcomes(rewards, applied_actions)
        self._started = False
        self._observe_batch(*checked, seen, [True] * len(seen), [False] * len(seen))

    def truncate_batch(
        self, rewards: Any, states: Any, *, applied_actions: Any = None, action_mask: Any = None
    ) -> None:
        """`truncate` for N environments."""
        n = len(self._running_rows("truncate_batch"))
        obs = self._observations.encode_batch(states, "states", n)
        seen = list(zip(obs, self._masks(states, action_mask, [True] * n), strict=True))
        checked = self._checked_outcomes(rewards, applied_actions)
        self._started = False
        self._observe_batch(*checked, seen, [False] * n, [True] * n)

    def _running_rows(self, method: str) -> list[Row]:
        if not self._started:
            raise CallOrderError(f"No episodes are running. Call start_batch before {method}.")
        return self._core.experience.rows

    def _put_final_states(
        self,
        seen: list[Seen],
        states: Any,
        masks: Any,
        terminated: list[bool],
        truncated: list[bool],
    ) -> None:
        for name, values in (("final_states", states), ("final_action_mask", masks)):
            if values is not None and len(values) != len(seen):
                raise InputError(f"{name} has {len(values)} rows, but N is {len(seen)}.")
        for row in range(len(seen)):
            final = None if states is None else states[row]
            if final is not None and (terminated[row] or truncated[row]):
                mask = None if masks is None else masks[row]
                seen[row] = self._see(final, mask, True, f"final_states[{row}]")
            elif truncated[row] and not terminated[row]:
                raise InputError(
                    f"Row {row} was truncated, so its value needs its true last state. "
                    "Pass final_states=info['final_obs']."
                )

    def _checked_outcomes(self, rewards: Any, applied: Any) -> tuple[list[float], list[Any]]:
        actions = [row.action for row in self._core.experience.rows]
        if applied is not None:
            actions = self._actions.encode_batch(applied, len(actions), "applied_actions")
        return rewards_of(rewards, len(actions)), actions

    def _observe_batch(
        self,
        rewards: list[float],
        actions: list[Any],
        seen: Sequence[Seen],
        terminated: list[bool],
        truncated: list[bool],
    ) -> None:
        """Rows whose episodes have ended already took no step, and are passed over."""
        core = self._core
        for index, row in enumerate(core.experience.rows):
            if row.obs is not None:
                row.action = actions[index]
                core.observe(row, rewards[index], *seen[index], terminated[index], truncated[index])
