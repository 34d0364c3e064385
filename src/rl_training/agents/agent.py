"""The agent, with the methods that a user's own loop calls at each step."""

from typing import Any

import numpy as np

from rl_training.agents.locking import stepping
from rl_training.agents.persistence import PersistentAgent
from rl_training.envs.steps import Steps
from rl_training.errors import CallOrderError, InputError, warn
from rl_training.spaces.values import as_numbers, flags_of, one_flag

_ARGUMENTS = ("next_states", "dones", "final_states")


class Agent(PersistentAgent):
    """It is told of each step, in one environment or in N of them.

    Each step-wise method checks all of its input before it changes anything, and is then a few
    calls of `begin`, `store` and `act`. With discrete actions, `action_mask` marks the actions
    that a state allows. Calls from several threads take turns, and a signal waits for the call.
    """

    # One environment

    @stepping
    def start(self, state: Any, deterministic: bool = False, *, action_mask: Any = None) -> Any:
        """Begin an episode and return the first action. An unfinished one counts as truncated."""
        steps = self._steps if self._steps.rows == 1 else Steps(*self._spaces, 1)
        steps.put_obs(0, state, action_mask, False, "state")
        if steps is not self._steps:
            self.set_rows(1)
        self._steps, self._started, steps.first[0] = steps, True, True
        self.begin(steps)
        self.act(deterministic)
        return self.actions.decode(self._first_action)

    @stepping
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
        done = done if type(done) is bool else one_flag(done, "done")
        self._running_one("step").put(0, state, action_mask, reward, done, False, "state")
        self._store_one(applied_action, done)
        self.act(deterministic)
        return self.actions.decode(self._first_action)

    @stepping
    def end(self, reward: Any, *, applied_action: Any = None) -> None:
        """Store the step that terminated the episode, and update if due."""
        self._require_no_goals("Call step(reward, state, done=True).")
        self._running_one("end").put_last(self.episodes.obs, reward)
        self._store_one(applied_action, True)

    @stepping
    def truncate(
        self, reward: Any, state: Any, *, applied_action: Any = None, action_mask: Any = None
    ) -> None:
        """End an episode that was only cut short, so that the value of `state` still counts."""
        self._running_one("truncate").put(0, state, action_mask, reward, False, True, "state")
        self._store_one(applied_action, True)

    def _running_one(self, method: str) -> Steps:
        episodes = self.episodes
        if episodes.rows != 1:
            if self._started or episodes.running.any():
                raise CallOrderError(
                    f"{episodes.rows} environments were started. Use {method}_batch."
                )
        elif self._running[0]:
            return self._steps
        raise CallOrderError(f"No episode is running. Call start before {method}.")

    def _store_one(self, applied: Any, ended: bool) -> None:
        if applied is not None:
            self._apply(as_numbers(applied, "applied_action")[None], "applied_action")
        if ended:
            self._started = False
        self.store(self._steps, 0, 1)

    def _apply(self, actions: Any, what: str = "applied_actions") -> None:
        if actions is not None:
            self.episodes.actions[:] = self.actions.encode_batch(actions, self.episodes.rows, what)

    # N environments

    @stepping
    def start_batch(
        self, states: Any, deterministic: bool = False, *, mask: Any = None, action_mask: Any = None
    ) -> np.ndarray:
        """`start` for N environments, or for the rows in `mask`. The others keep their actions."""
        partial, steps = mask is not None and self._started, self._steps
        rows = len(
            self.observations.encode_batch(states, "states", steps.rows if partial else None)
        )
        chosen = np.ones(rows, bool) if mask is None else flags_of(mask, rows, "mask")
        if not partial and not chosen.all():
            raise CallOrderError("Call start_batch for all environments before using a mask.")
        steps = steps if rows == steps.rows else Steps(*self._spaces, rows)
        steps.put_resets(states, action_mask, chosen, "states")
        if steps is not self._steps:
            self.set_rows(rows)
        self._steps, self._started, episodes = steps, True, self.episodes
        if chosen.any():
            kept = episodes.actions[~chosen], episodes.arrays.next_memory[~chosen]
            self.begin(steps)
            self.act(deterministic)
            episodes.actions[~chosen], episodes.arrays.next_memory[~chosen] = kept
        return self.actions.decode_batch(episodes.actions)

    @stepping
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
        steps, mode = self._running_rows("step_batch"), self.options.autoreset
        waiting = ~self.episodes.running
        if mode != "next_step" and waiting.any():
            raise CallOrderError(
                f"The episodes of rows {np.flatnonzero(waiting).tolist()} have ended. "
                "Call start_batch(states, mask=...)."
            )
        if mode != "same_step" and final_states is not None:
            raise InputError(f"final_states needs autoreset='same_step', but it is {mode!r}.")
        if mode == "same_step" and final_states is None and np.any(dones):
            self._require_no_goals("Pass final_states.")
        step = (
            next_states,
            rewards,
            dones,
            [False] * steps.rows if truncated is None else truncated,
        )
        finals = (final_states, final_action_mask) if mode == "same_step" else None
        steps.put_batch(step, action_mask, waiting, finals, _ARGUMENTS)
        self._apply(applied_actions)
        if truncated is None and not self._warned_of_truncated:
            self._warned_of_truncated = True
            warn(
                "step_batch was called without truncated=, so it cannot see time limits. Pass the "
                "environment's terminated flags as dones, and its truncated flags as truncated."
            )
        self.store(steps, 0, steps.rows)
        if steps.take_resets():
            self.begin(steps)
        return self.actions.decode_batch(self.act(deterministic))

    @stepping
    def end_batch(self, rewards: Any, *, applied_actions: Any = None) -> None:
        """`end` for N environments."""
        self._require_no_goals("Call step_batch.")
        self._running_rows("end_batch").put_endings(rewards, self.episodes.obs, None, True)
        self._store_endings(applied_actions)

    @stepping
    def truncate_batch(
        self, rewards: Any, states: Any, *, applied_actions: Any = None, action_mask: Any = None
    ) -> None:
        """`truncate` for N environments."""
        steps = self._running_rows("truncate_batch")
        steps.put_endings(rewards, *steps.checked(states, action_mask, True, "states"), False)
        self._store_endings(applied_actions)

    def _running_rows(self, method: str) -> Steps:
        if not self._started:
            raise CallOrderError(f"No episodes are running. Call start_batch before {method}.")
        return self._steps

    def _store_endings(self, applied: Any) -> None:
        self._apply(applied)
        self._started = False
        self.store(self._steps, 0, self._steps.rows)
