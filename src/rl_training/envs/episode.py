"""One environment, stepped with checks, and the record that can bring its episode back.

Environments cannot be saved, but they can be replayed: each episode begins with a seeded reset,
so the seed and the actions since then lead to the same state again.
"""

from typing import Any

import numpy as np

from rl_training.config.train import AtariSettings
from rl_training.envs.actions import Actions
from rl_training.envs.observations import MASK_KEY
from rl_training.envs.steps import Steps
from rl_training.errors import InputError, TrainingError, describe

# Past this, an episode is not recorded, so that memory stays flat when episodes never end.
MAX_RECORDED_STEPS = 200_000

LIFE_LOST = "life_lost"  # a key of `info` in Atari games

RESULTS = {
    "reset": "(observation, info)",
    "step": "(observation, reward, terminated, truncated, info)",
}
_OBSERVATION = "The observation"


class EnvironmentFault(TrainingError):
    """The environment raised an exception or returned something unusable."""


class EnvironmentLost(EnvironmentFault):
    """The machine that it was on has gone, and another can take its place."""


def fault_in(method: str, error: Exception) -> EnvironmentFault:
    if isinstance(error, EnvironmentLost):
        return error
    return EnvironmentFault(f"the environment's {method} raised {describe(error)}")


def bad_data(method: str, error: InputError | None = None) -> EnvironmentFault:
    problem = f"gave bad data. {error}" if error else f"must return {RESULTS[method]}."
    return EnvironmentFault(f"the environment's {method} {problem}")


class Episode:
    """The current episode of `env`, which writes to one row of `steps`.

    `ended` is true before the first `reset`. With `atari`, the agent is told of lost lives and of
    clipped rewards, and `total_reward` stays raw.
    """

    def __init__(
        self,
        steps: Steps,
        actions: Actions,
        row: int = 0,
        *,
        record: bool = False,
        atari: AtariSettings | None = None,
    ) -> None:
        self.env: Any = None
        self._steps, self._actions, self._row = steps, actions, row
        self._record, self._atari = record, atari
        self.obs, self.allowed = steps.obs[row], steps.allowed[row]
        self.seed = 0
        self.log: bytearray | None = bytearray()  # the learner's actions, as float32
        self.length, self.total_reward, self.ended = 0, 0.0, True

    def _mask_in(self, info: Any) -> Any:
        has_masks = isinstance(info, dict) and not self._actions.continuous
        return info.get(MASK_KEY) if has_masks else None

    def reset(self, seed: int) -> None:
        try:
            result = self.env.reset(seed=seed)
        except Exception as error:
            raise fault_in("reset", error) from error
        if not isinstance(result, tuple) or len(result) != 2:
            raise bad_data("reset")
        try:
            self._steps.put_obs(self._row, result[0], self._mask_in(result[1]), False, _OBSERVATION)
        except InputError as error:
            raise bad_data("reset", error) from None
        self.seed, self.log = seed, bytearray() if self._record else None
        self.length, self.total_reward, self.ended = 0, 0.0, False

    def step(self, action: Any) -> bool:
        """Whether the episode has ended. After a fault, the record is as it was."""
        try:
            result = self.env.step(self._actions.decode(action))
        except Exception as error:
            raise fault_in("step", error) from error
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise bad_data("step") from None
        try:
            mask = self._mask_in(info) if info else None
            reward = self._steps.put(
                self._row, obs, mask, reward, terminated, truncated, _OBSERVATION
            )
        except InputError as error:
            raise bad_data("step", error) from None
        self.length += 1
        self.total_reward += reward
        if self.length > MAX_RECORDED_STEPS:
            self.log = None
        elif self.log is not None:
            self.log.extend(action)
        if self._atari is not None:
            if self._atari.clip_rewards:
                self._steps.rewards[self._row] = (reward > 0) - (reward < 0)
            if self._atari.terminal_on_life_loss and info.get(LIFE_LOST):
                self._steps.terminated[self._row] = True
        self.ended = ended = bool(terminated or truncated)
        return ended

    def replay(self) -> bool:
        """Bring a new `env` to the recorded point, and say whether it arrived there.

        An episode that has ended is replayed too: that shows whether the environment keeps
        anything between episodes, such as running statistics.
        """
        if self.ended and not self.length:
            return True
        if self.log is None:
            return False
        twin = Episode(self._steps, self._actions, self._row, atari=self._atari)
        twin.env, recorded = self.env, self.obs.copy()
        try:
            twin.reset(self.seed)
            for action in np.frombuffer(bytes(self.log), np.float32).reshape(
                -1, self._actions.width
            ):
                if twin.step(action):
                    break
            arrived = self.obs.tobytes() == recorded.tobytes()
        except EnvironmentLost:
            raise
        except EnvironmentFault:
            return False
        finally:
            self.obs[:] = recorded
        outcome = (twin.length, twin.total_reward, twin.ended)
        return arrived and outcome == (self.length, self.total_reward, self.ended)

    def abandon(self) -> None:
        self.length, self.total_reward, self.ended, self.log = 0, 0.0, True, bytearray()
