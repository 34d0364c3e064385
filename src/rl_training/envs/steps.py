"""What N environments have just returned, checked, as arrays of N rows.

The step-wise methods and the managed loop both write here, and the agent reads from here. Each
method checks all that it is given before it writes any of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.compiler.intrinsics import vector_in
from rl_training.compiler.scalar.methods import compiled
from rl_training.envs.info import InfoFields
from rl_training.errors import InputError
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import Observations
from rl_training.spaces.values import FLOAT32_MAX, flags_of, one_flag, one_reward, rewards_of

_NO_INFO = InfoFields([], 0)
_Seen = tuple[np.ndarray, np.ndarray | None]  # encoded observations, and the actions they allow


def _is_flag(value: object) -> bool:
    return type(value) is bool or type(value) is np.bool_


class Steps:
    """A row is `terminated` but not `ended` when a life is lost and the game goes on."""

    def __init__(
        self, observations: Observations, actions: Actions, rows: int, info: InfoFields = _NO_INFO
    ) -> None:
        self.observations, self.actions, self.rows = observations, actions, rows
        self._mask_in_obs = observations.has_mask and actions.has_choices
        self.obs = observations.layout.zeros(rows)
        self.allowed = np.ones((rows, 0 if actions.continuous else actions.size), bool)
        self.rewards = np.zeros(rows)
        self.info_fields, self.info = info, np.zeros((rows, info.width), np.float32)
        self.terminated, self.ended = np.zeros(rows, bool), np.zeros(rows, bool)
        self.taken = np.ones(rows, bool)  # false where there was no step, as in a reset
        self.first = np.zeros(rows, bool)  # where `obs` begins an episode. The agent clears it
        self.masked = False  # whether there has ever been an action mask
        self.stored = 0  # rows that the agent has taken in
        self._put_vector = compiled(self._put_if_vector) if observations.is_vector else None
        self._take_vector = compiled(self._copy_if_vector) if observations.is_vector else None
        self._resets: tuple[np.ndarray, np.ndarray | None, np.ndarray | None] | None = None

    def _mask(self, obs: Any, given: Any) -> Any:
        """The action mask that was given, or else the one inside a Dict observation, or None."""
        return obs[self.observations.mask_key] if given is None and self._mask_in_obs else given

    def put_obs(self, row: int, obs: Any, mask: Any, ended: bool, what: str) -> None:
        if mask is None and not self.masked and self._take_vector and self._take_vector(row, obs):
            return
        encoded = self.observations.encode(obs, what)
        if mask is not None or self._mask_in_obs:
            self.allowed[row] = self.allowed_by(obs, mask, ended)
            self.masked = True
        elif self.masked:
            self.allowed[row] = True
        self.obs[row] = encoded

    def copy_vector(self, row: int, vector: np.ndarray) -> bool:
        """Into `obs`, if it fits and is finite. It is written to be compiled."""
        if len(vector) != len(self.obs[row]):
            return False
        for index in range(len(vector)):
            if not abs(vector[index]) <= FLOAT32_MAX:
                return False
        for index in range(len(vector)):
            self.obs[row, index] = vector[index]
        return True

    def _copy_if_vector(self, row: int, obs: object) -> bool:
        singles, doubles = vector_in(obs, np.float32), vector_in(obs, np.float64)
        return self.copy_vector(row, singles) or self.copy_vector(row, doubles)

    def _mark(self, row: int, reward: float, terminated: bool, truncated: bool) -> None:
        self.rewards[row], self.taken[row] = reward, True
        self.terminated[row], self.ended[row] = terminated, terminated or truncated

    def _put_if_vector(
        self, row: int, obs: object, reward: float, terminated: bool, truncated: bool
    ) -> bool:
        """The usual step, with a finite vector. NumPy would take most of its time."""
        if abs(reward) <= FLOAT32_MAX and self._copy_if_vector(row, obs):
            self._mark(row, reward, terminated, truncated)
            return True
        return False

    def _put_if_plain(self, row: int, result: object) -> bool:
        if type(result) is not tuple or len(result) != 5:
            return False
        reward, terminated, truncated, info = result[1], result[2], result[3], result[4]
        is_number = type(reward) is float or type(reward) is np.float64
        if not (is_number and _is_flag(terminated) and _is_flag(truncated)):
            return False
        if type(info) is not dict or len(info):
            return False
        return self._put_if_vector(row, result[0], float(reward), bool(terminated), bool(truncated))

    @functools.cached_property
    def put_plain(self) -> Callable[[int, Any], int]:
        """`put` for all that a `step` has returned, if that is a finite vector with no `info`."""
        return compiled(self._put_if_plain)

    def put(
        self, row: int, obs: Any, mask: Any, reward: Any, terminated: Any, truncated: Any, what: str
    ) -> float:
        """One environment's step. It returns the reward as a float."""
        if type(reward) is not float:
            reward = one_reward(reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = one_flag(terminated, "terminated")
            truncated = one_flag(truncated, "truncated")
        put = None if mask is not None or self.masked else self._put_vector
        if put is None or not put(row, obs, reward, terminated, truncated):
            reward = one_reward(reward)
            self.put_obs(row, obs, mask, terminated or truncated, what)
            self._mark(row, reward, terminated, truncated)
        return reward

    def checked(self, obs: Any, masks: Any, ended: np.ndarray | bool, what: str) -> _Seen:
        """A batch of observations, encoded, and the actions that each allows, if that is said."""
        encoded = self.observations.encode_batch(obs, what, self.rows)
        return encoded, self.allowed_in(obs, masks, np.broadcast_to(ended, self.rows))

    def allowed_in(self, obs: Any, masks: Any, ended: np.ndarray) -> np.ndarray | None:
        masks = self._mask(obs, masks)
        return None if masks is None else self.actions.allowed_batch(masks, ended)

    def allowed_by(self, obs: Any, mask: Any, ended: bool) -> np.ndarray | None:
        """The same for one observation."""
        mask = self._mask(obs, mask)
        return None if mask is None else self.actions.allowed(mask, ended)

    def _write(self, obs: np.ndarray, allowed: np.ndarray | None, rows: Any = ...) -> None:
        self.obs[rows] = obs[rows]
        if allowed is not None or self.masked:
            self.allowed[rows], self.masked = True if allowed is None else allowed[rows], True

    def put_resets(self, obs: Any, masks: Any, chosen: np.ndarray, what: str) -> None:
        """The first observations of the `chosen` rows."""
        self._resets = (chosen, *self.checked(obs, masks, ~chosen, what))
        self.take_resets()

    def take_resets(self) -> bool:
        """Bring the resets that came with the last batch into `obs`, once its steps are stored."""
        resets, self._resets = self._resets, None
        if resets is not None:
            self.first[:] = resets[0]
            if resets[1] is not None:
                self._write(resets[1], resets[2], self.first.nonzero())
        return resets is not None

    def put_last(self, obs: np.ndarray, reward: Any) -> None:
        """One environment's terminal step, with an observation that has been checked."""
        self._mark(0, one_reward(reward), True, False)
        self._write(obs, None)

    def put_endings(
        self, rewards: Any, obs: np.ndarray, allowed: np.ndarray | None, terminated: bool
    ) -> None:
        """The last step of every episode, with observations that have been checked."""
        self.rewards[:] = rewards_of(rewards, self.rows)
        self.terminated[:], self.ended[:], self.taken[:] = terminated, True, True
        self._write(obs, allowed)

    def _all_finite(self, vector: np.ndarray, length: int) -> bool:
        finite = len(vector) == length
        for index in range(len(vector)):
            finite = finite and abs(vector[index]) <= FLOAT32_MAX
        return finite

    def _put_if_vectors(
        self, obs: object, rewards: object, terminated: object, truncated: object, waiting: object
    ) -> int:
        """The usual batch, with float32 observations. It returns the resets in it, or else -1."""
        flat, skipped, resets = vector_in(obs, np.float32), vector_in(waiting, np.bool_), 0
        singles, doubles = vector_in(rewards, np.float32), vector_in(rewards, np.float64)
        ends, cuts = vector_in(terminated, np.bool_), vector_in(truncated, np.bool_)
        size, rows = len(self.obs[0]), self.rows
        if len(ends) != rows or len(cuts) != rows or not self._all_finite(flat, rows * size):
            return -1
        if not (self._all_finite(singles, rows) or self._all_finite(doubles, rows)):
            return -1
        for row in range(rows):
            self.obs[row], taken = flat[row * size : (row + 1) * size], not skipped[row]
            if len(singles):
                self._mark(row, singles[row], taken and ends[row], taken and cuts[row])
            else:
                self._mark(row, doubles[row], taken and ends[row], taken and cuts[row])
            self.taken[row] = taken
            resets += skipped[row]
        return resets

    @functools.cached_property
    def put_vectors(self) -> Callable[..., int]:
        return compiled(self._put_if_vectors)

    def put_batch(
        self,
        step: tuple[Any, Any, Any, Any],
        masks: Any,
        waiting: np.ndarray,
        finals: tuple[Any, Any] | None,
        names: tuple[str, str, str],
    ) -> None:
        """A vector environment's observations, rewards, terminated and truncated.

        Rows that were `waiting` hold a reset. With `finals`, so do the rows that end, and their
        last observations and masks are in there. `names` are for the first three.
        """
        obs, rewards, terminated, truncated = step
        usual = masks is None and finals is None and not self.masked and self._put_vector
        if usual and type(obs) is np.ndarray and obs.shape == self.obs.shape:
            count = self.put_vectors(obs.ravel(), rewards, terminated, truncated, waiting)
            if count >= 0:
                self._resets = (waiting.copy(), None, None) if count else None
                return
        obs_name, terminated_name, finals_name = names
        encoded = self.observations.encode_batch(obs, obs_name, self.rows)
        taken = ~waiting
        terminated = flags_of(terminated, self.rows, terminated_name) & taken
        ended = terminated | flags_of(truncated, self.rows, "truncated") & taken
        allowed = self.allowed_in(obs, masks, ended if finals is None else np.zeros_like(ended))
        last = (encoded, allowed)
        if finals is not None:
            last = self._with_finals(last, finals, terminated, ended, finals_name)
        self.rewards[:] = rewards_of(rewards, self.rows)
        self.terminated[:], self.ended[:], self.taken[:] = terminated, ended, taken
        self._write(*last)
        resets = (~taken, None, None) if finals is None else (ended, encoded, allowed)
        self._resets = resets if np.count_nonzero(resets[0]) else None

    def _with_finals(
        self, seen: _Seen, given: tuple, terminated: np.ndarray, ended: np.ndarray, what: str
    ) -> _Seen:
        """Gymnasium hands over final observations one by one, so only those rows are visited."""
        (obs, allowed), (finals, masks) = seen, given
        for name, values in ((what, finals), ("final_action_mask", masks)):
            if values is not None and len(values) != self.rows:
                raise InputError(f"{name} has {len(values)} rows, but N is {self.rows}.")
        obs, allowed = obs.copy(), None if allowed is None else allowed.copy()
        for row in np.flatnonzero(ended).tolist():
            if (final := None if finals is None else finals[row]) is not None:
                obs[row] = self.observations.encode(final, f"{what}[{row}]")
                mask = self.allowed_by(final, None if masks is None else masks[row], True)
                if mask is not None and allowed is None:
                    allowed = np.ones_like(self.allowed)
                if allowed is not None:
                    allowed[row] = True if mask is None else mask
            elif not terminated[row]:
                raise InputError(
                    f"Row {row} was truncated, so its value needs its true last state. "
                    f"{what} must hold it, as info['final_obs'] does."
                )
        return obs, allowed
