"""One environment, stepped with checks, and the record that can bring its episode back.

Environments cannot be saved, but they can be replayed: each episode begins with a seeded reset,
so the seed and the actions since then lead to the same state again.
"""

import contextlib
import struct
from typing import Any

import gymnasium
import numpy as np

from rl_training.envs.actions import Actions, Mask
from rl_training.envs.observations import MASK_KEY, Observations
from rl_training.envs.values import FLOAT32_MAX, one_flag, one_reward
from rl_training.errors import InputError, TrainingError, describe
from rl_training.storage.tree import Tree, count, read

# Past this, an episode is not recorded, so that memory stays flat when episodes never end.
MAX_RECORDED_STEPS = 200_000

LIFE_LOST = "life_lost"  # a key of `info` in Atari games

_SEQUENCES = (tuple, list)
_pack = struct.Struct("f").pack


class EnvironmentFault(TrainingError):
    """The environment raised an exception or returned something unusable."""


class Episode:
    """The current episode of `env`. `ended` is true before the first `reset`."""

    def __init__(self, observations: Observations, actions: Actions, *, record: bool) -> None:
        self.env: gymnasium.Env | None = None
        self._observations, self._actions, self._record = observations, actions, record
        self._seed = 0
        self._log: bytearray | None = bytearray()  # the learner's actions, as float32
        self.obs: np.ndarray = np.zeros(observations.layout.size, observations.layout.dtype)
        self.allowed: Mask = None
        self.info: Any = None
        self.steps = 0
        self.total_reward = 0.0
        self.ended = True

    def reset(self, seed: int) -> None:
        assert self.env is not None
        try:
            result = self.env.reset(seed=seed)
        except Exception as error:
            raise EnvironmentFault(f"the environment's reset raised {describe(error)}") from error
        if not isinstance(result, tuple) or len(result) != 2:
            raise EnvironmentFault("the environment's reset must return (observation, info).")
        try:
            self.obs, self.allowed = self._see(*result, ended=False)
        except InputError as error:
            raise EnvironmentFault(f"the environment's reset gave bad data. {error}") from None
        self._seed, self._log = seed, bytearray() if self._record else None
        self.steps, self.total_reward, self.ended = 0, 0.0, False

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """The reward, terminated and truncated. After a fault, the record is as it was."""
        try:
            result = self.env.step(self._actions.decode(action))  # type: ignore[union-attr]
        except Exception as error:
            raise EnvironmentFault(f"the environment's step raised {describe(error)}") from error
        if not isinstance(result, _SEQUENCES) or len(result) != 5:
            raise EnvironmentFault(
                "the environment's step must return "
                "(observation, reward, terminated, truncated, info)."
            )
        try:
            raw, reward, terminated, truncated, info = result
            if type(reward) is not float or not -FLOAT32_MAX < reward < FLOAT32_MAX:
                reward = one_reward(reward)
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated = one_flag(terminated, "terminated")
                truncated = one_flag(truncated, "truncated")
            if info or self._observations.has_mask:
                self.obs, self.allowed = self._see(raw, info, terminated or truncated)
            else:
                self.obs, self.allowed = self._observations.encode(raw), None
        except InputError as error:
            raise EnvironmentFault(f"the environment's step gave bad data. {error}") from None
        self.info, self.ended = info, terminated or truncated
        self.steps += 1
        self.total_reward += reward
        if self.steps > MAX_RECORDED_STEPS:
            self._log = None
        elif self._log is not None:
            self._log += _pack(action) if type(action) is int else action.tobytes()
        return reward, terminated, truncated

    def _see(self, raw: Any, info: Any, ended: bool) -> tuple[np.ndarray, Mask]:
        obs = self._observations.encode(raw)
        if self._actions.continuous:
            return obs, None
        mask = self._observations.mask_in(
            raw, info.get(MASK_KEY) if isinstance(info, dict) else None
        )
        return obs, None if mask is None else self._actions.allowed(mask, ended)

    def begin_step(self, action: Any) -> None:
        """Let an environment in another process start on the action that `step` will get."""
        self.env.begin_step(self._actions.decode(action))  # type: ignore[union-attr]

    def replay(self) -> bool:
        """Bring a new `env` to the recorded point, and say whether it arrived there.

        An episode that has ended is replayed too: that shows whether the environment keeps
        anything between episodes, such as running statistics.
        """
        if self.ended and not self.steps:
            return True
        if self._log is None:
            return False
        twin = Episode(self._observations, self._actions, record=False)
        twin.env = self.env
        with contextlib.suppress(EnvironmentFault):
            twin.reset(self._seed)
            for action in self._actions.from_stored(self._logged()):
                if twin.ended:
                    break
                twin.step(action)
        outcome = (twin.steps, twin.total_reward, twin.ended, twin.obs.tobytes())
        return outcome == (self.steps, self.total_reward, self.ended, self.obs.tobytes())

    def abandon(self) -> None:
        self.steps, self.total_reward, self.ended, self._log = 0, 0.0, True, bytearray()

    def _logged(self) -> np.ndarray:
        log = np.frombuffer(bytes(self._log or b""), np.float32)
        return log.reshape(-1, *self._actions.stored_shape)

    def state(self) -> Tree:
        return {
            "seed": self._seed,
            "actions": None if self._log is None else self._logged(),
            "obs": self.obs,
            "steps": self.steps,
            "total_reward": self.total_reward,
            "ended": self.ended,
        }

    def restore(self, state: Tree) -> None:
        self._seed, self.steps = count(state["seed"]), count(state["steps"])
        self.total_reward, self.ended = float(state["total_reward"]), bool(state["ended"])
        self.obs = read(state["obs"], self.obs.shape, self.obs.dtype)
        self._log = None
        if state["actions"] is not None:
            actions = read(state["actions"], (self.steps, *self._actions.stored_shape))
            self._actions.from_stored(actions)
            self._log = bytearray(actions.tobytes())
