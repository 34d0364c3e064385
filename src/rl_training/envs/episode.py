"""One environment, stepped with checks, and the record that can bring its episode back.

Environments cannot be saved, but they can be replayed: each episode begins with a seeded reset,
so the seed and the actions since then lead to the same state again. A real machine does not repeat
itself, so each observation is checked against the record before the next action goes out.
"""

import array
from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np

from rl_training.compiler.intrinsics import current, in_python
from rl_training.config.train import AtariSettings
from rl_training.envs import monitor
from rl_training.envs.faults import RAISED, EnvironmentFault, EnvironmentLost, bad_data, fault_in
from rl_training.envs.measures import Measures
from rl_training.envs.statistics import Statistics
from rl_training.envs.steps import Steps
from rl_training.errors import InputError
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import MASK_KEY
from rl_training.spaces.plain_actions import DiscreteActions
from rl_training.spaces.values import one_reward

# Past this, an episode is not recorded, so that memory stays flat when episodes never end.
MAX_RECORDED_STEPS = 200_000

LIFE_LOST = "life_lost"  # a key of `info` in Atari games

_OBSERVATION = "The observation"
_extend: Any = bytearray.extend
_append: Any = array.array.append


class Episode:
    """The current episode of `env`, which writes to one row of `steps`.

    `ended` is true before the first `reset`. With `atari`, the agent is told of lost lives and of
    clipped rewards, and `total_reward` stays raw. With `frozen`, the wrappers' running statistics
    stay at those values, as evaluation needs.
    """

    def __init__(
        self,
        steps: Steps,
        actions: Actions,
        row: int = 0,
        *,
        record: bool = False,
        atari: AtariSettings | None = None,
        frozen: Statistics | None = None,
        measures: Measures | None = None,
    ) -> None:
        self._measures = measures
        self._add_move = measures.add_move if measures and measures.travel else None
        self.last: Any = None  # what `reset` or `step` has just returned
        self.env: Any = None
        self._steps, self._actions, self._row = steps, actions, row
        self._record, self._atari, self._keeps_info = record, atari, steps.info.size > 0
        is_special = self._keeps_info or self._add_move is not None or atari is not None
        self._may_be_plain = steps.observations.is_vector and not is_special
        self._decode = actions.decode
        self._first_choice = actions.start if type(actions) is DiscreteActions else None
        self.obs, self.allowed = steps.obs[row], steps.allowed[row]
        self._bytes = self.obs.data  # which `crc32` takes sooner than an array
        self.seed = 0
        self.log: bytearray | None = bytearray()  # the learner's actions, as float32
        self.checks: array.array[int] | None = None  # a checksum of each observation, if known
        self.length, self.total_reward, self.ended = 0, 0.0, True
        self._frozen = frozen
        self.raw_return: float | None = None  # where wrappers change the rewards
        self.statistics: Statistics | None = None  # the wrappers', after the last step
        self.first_statistics: Statistics | None = None  # and before this episode's reset

    @property
    def score(self) -> float:
        """The return so far, without the wrappers that only rescale or clip it."""
        return self.total_reward if self.raw_return is None else self.raw_return

    def options(self) -> dict[str, Any] | None:
        """For the next reset. They bring the statistics to an environment that is new."""
        if self._frozen is not None and isinstance(self.env, monitor.Monitor):
            return monitor.reset_options(self._frozen, True)
        return monitor.reset_options(self.statistics, False)

    def reset(self, seed: int) -> None:
        try:
            if (options := self.options()) is None:
                result = self.env.reset(seed=seed)
            else:
                result = self.env.reset(seed=seed, options=options)
        except RAISED as error:
            raise fault_in("reset", error) from error
        if not isinstance(result, tuple) or len(result) != 2:
            raise bad_data("reset")
        info = result[1] if isinstance(result[1], dict) else {}
        try:
            mask = info.get(MASK_KEY) if self._actions.has_choices else None
            self._steps.put_obs(self._row, result[0], mask, False, _OBSERVATION)
        except InputError as error:
            raise bad_data("reset", error) from None
        self.seed, self.log = seed, bytearray() if self._record else None
        self.checks = array.array("I", [crc32(self.obs)]) if self._record else None
        self.length, self.total_reward, self.ended = 0, 0.0, False
        self.first_statistics, self.statistics = (
            info.get(monitor.FIRST_STATISTICS),
            info.get(monitor.STATISTICS),
        )
        self.raw_return, self.last = None, result
        if self._measures is not None:
            self._measures.clear(self._row)

    def _put_with_info(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> float:
        mask = info.get(MASK_KEY) if self._actions.has_choices else None
        if (raw := info.get(monitor.SCORED_REWARD)) is not None:
            raw = one_reward(raw)
        reward = self._steps.put(self._row, obs, mask, reward, terminated, truncated, _OBSERVATION)
        if self._measures is not None:
            self._measures.add(self._row, info)
        if raw is not None:
            self.raw_return = (self.raw_return or 0.0) + raw
        self.statistics = info.get(monitor.STATISTICS)
        return reward

    def step(self, action: Any) -> bool:
        """Whether the episode has ended. After a fault, the record is as it was."""
        try:
            result = self.send(action)
        except RAISED as error:
            raise fault_in("step", error) from error
        return self.take(result, action)

    def send(self, action: Any) -> Any:
        """The first half of `step`. Both are written to be compiled."""
        if self._first_choice is not None:
            return current(self.env.step)(int(action[0]) + self._first_choice)
        return current(self.env.step)(current(self._decode)(action))

    def take(self, result: Any, action: Any) -> bool:
        steps, self.last = self._steps, result
        if self._may_be_plain and not current(steps.masked) and steps.put_plain(self._row, result):
            reward, self.ended = float(result[1]), bool(result[2] or result[3])
        else:
            reward = float(self._put(result, action))
        self.length += 1
        self.total_reward += reward
        if current(self.length) > MAX_RECORDED_STEPS:
            self.log = self.checks = None
        elif current(self.log) is not None:
            _extend(current(self.log), action)
            if current(self.checks) is not None:
                _append(current(self.checks), crc32(self._bytes))
        return current(self.ended)

    @in_python
    def _put(self, result: Any, action: Any) -> float:
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise bad_data("step") from None
        try:
            if self._keeps_info:
                self._steps.info_fields.read(info, self._steps.info[self._row])
            if info and isinstance(info, dict):
                reward = self._put_with_info(obs, reward, terminated, truncated, info)
            else:
                reward = self._steps.put(
                    self._row, obs, None, reward, terminated, truncated, _OBSERVATION
                )
        except InputError as error:
            raise bad_data("step", error) from None
        if self._add_move is not None:
            self._add_move(self._row, action)
        if self._atari is not None:
            if self._atari.clip_rewards:
                self._steps.rewards[self._row] = (reward > 0) - (reward < 0)
            if self._atari.terminal_on_life_loss and info.get(LIFE_LOST):
                self._steps.terminated[self._row] = True
        self.ended = bool(terminated or truncated)
        return reward

    def replay(self, is_known: Callable[[np.ndarray], bool] | None = None) -> bool:
        """Bring a new `env` to the recorded point, and say whether it arrived there.

        An episode that has ended is replayed too: that shows whether the environment keeps
        anything between episodes. Without checksums, `is_known` judges the first observation.
        """
        if self.ended and not self.length:
            return True
        if self.log is None:
            return False
        place = self._steps, self._actions, self._row
        twin = Episode(*place, atari=self._atari, measures=self._measures)
        twin.env, recorded = self.env, self.obs.copy()
        twin.statistics = self.first_statistics
        try:
            twin.reset(self.seed)
            if self.checks is None and self.length and is_known and not is_known(self.obs):
                return False
            actions = np.frombuffer(bytes(self.log), np.float32).reshape(-1, self._actions.width)
            for step, action in enumerate(actions):
                if self.checks is not None and crc32(self.obs) != self.checks[step]:
                    return False
                if twin.step(action):
                    break
            arrived = self.obs.tobytes() == recorded.tobytes()
        except EnvironmentLost:
            raise
        except EnvironmentFault:
            return False
        finally:
            self.obs[:] = recorded
        self.raw_return = twin.raw_return
        outcome = (twin.length, twin.total_reward, twin.ended)
        return arrived and outcome == (self.length, self.total_reward, self.ended)

    def abandon(self) -> None:
        self.length, self.total_reward, self.ended, self.log = 0, 0.0, True, bytearray()
        self.checks = None
