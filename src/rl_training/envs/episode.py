"""One environment, stepped with checks, and the record that can bring its episode back.

Environments cannot be saved, but they can be replayed: each episode begins with a seeded reset,
so the seed and the actions since then lead to the same state again.
"""

import contextlib
import struct
from typing import Any

import gymnasium
import numpy as np

from rl_training.envs.actions import Actions
from rl_training.envs.observations import Observations
from rl_training.envs.values import one_flag, one_reward
from rl_training.errors import InputError, TrainingError, describe
from rl_training.storage.tree import Tree, count, read

# Past this, an episode is not recorded, so that memory stays flat when episodes never end.
MAX_RECORDED_STEPS = 200_000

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
        self.obs = np.zeros(observations.size, np.float32)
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
            self.obs = self._observations.encode(result[0])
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
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise EnvironmentFault(
                "the environment's step must return "
                "(observation, reward, terminated, truncated, info)."
            )
        try:
            obs, reward = self._observations.encode(result[0]), one_reward(result[1])
            terminated = one_flag(result[2], "terminated")
            truncated = one_flag(result[3], "truncated")
        except InputError as error:
            raise EnvironmentFault(f"the environment's step gave bad data. {error}") from None
        self.obs, self.ended = obs, terminated or truncated
        self.steps += 1
        self.total_reward += reward
        if self.steps > MAX_RECORDED_STEPS:
            self._log = None
        elif self._log is not None:
            self._log += _pack(action) if type(action) is int else action.tobytes()
        return reward, terminated, truncated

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
        self.obs = read(state["obs"], self.obs.shape)
        self._log = None
        if state["actions"] is not None:
            actions = read(state["actions"], (self.steps, *self._actions.stored_shape))
            self._actions.from_stored(actions)
            self._log = bytearray(actions.tobytes())
