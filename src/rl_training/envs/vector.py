"""A Gymnasium vector environment, and the record that can bring it back.

Its copies may share one generator and reset themselves, so only the whole can be replayed: from a
seeded reset, with every action since. To keep that record short, it is reset with a new seed now
and then, and the episodes that were running count as truncated. Each round's observations are
checked against the record before its actions go out.
"""

import array
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_training.compiler.scalar.methods import compiled, counters
from rl_training.config.conventions import CURRENT, Conventions
from rl_training.envs.batch import EnvBatch, Seeds
from rl_training.envs.faults import RAISED, EnvironmentFault, bad_data, fault_in
from rl_training.envs.measures import RAW_GAP, Measures
from rl_training.envs.monitor import VectorMonitor, copies_have_mask_method, reset_options
from rl_training.envs.statistics import Statistics, packed, unpacked
from rl_training.envs.steps import Steps
from rl_training.errors import InputError
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import MASK_KEY
from rl_training.spaces.values import rewards_of
from rl_training.storage.tree import Tree, count, read

# A new seed is due after this many steps, and this many times the longest episode so far.
FEWEST_STEPS, FEWEST_EPISODES = 100_000, 10
MAX_RECORDED_BYTES = 2**27
_NAMES = ("The observations", "terminated", "info['final_obs']")


def takes_seeds(env: VectorEnv) -> bool:
    """EnvPool is seeded when it is made, and never again."""
    return not any(kind.__module__.startswith("envpool.") for kind in type(env.unwrapped).__mro__)


def autoreset_mode(env: VectorEnv, conventions: Conventions) -> AutoresetMode:
    """Gymnasium's own classes share `metadata` among instances, so their attribute comes first."""
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode is None:
        if conventions.needs_autoreset_mode and takes_seeds(env):  # EnvPool has but one mode
            raise InputError(
                f"The vector environment {type(env.unwrapped).__name__} does not say when it "
                "resets a copy, so the ends of its episodes cannot be stored rightly. Set its "
                "metadata['autoreset_mode'] to gymnasium.vector.AutoresetMode.NEXT_STEP, DISABLED, "
                "or SAME_STEP with each last observation in info['final_obs']."
            )
        return AutoresetMode.NEXT_STEP
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(f"{mode!r} is not an AutoresetMode of Gymnasium's.") from None


class VectorEnvs(EnvBatch):
    """With `frozen`, the wrappers' running statistics stay at those values."""

    def __init__(
        self,
        steps: Steps,
        actions: Actions,
        record: bool,
        measures: Measures | None = None,
        conventions: Conventions = CURRENT,
        frozen: Statistics | None = None,
    ) -> None:
        super().__init__(steps, measures or Measures({}, steps.rows, actions))
        self._actions, self._record, self._conventions = actions, record, conventions
        self._dtype = np.float32 if actions.continuous else np.min_scalar_type(actions.size - 1)
        self._env: Any = None
        self._discard: Callable[[Any], None] = lambda env: None
        self._seed: int | None = None  # of the last reset of all rows; None if one is due
        self._log: bytearray | None = None
        self._checks: array.array[int] | None = None  # of the observations before each round
        self._rounds = 0  # since that reset
        self._longest = counters(1)  # of all episodes, running ones included
        self._reset_done = False  # for the round that comes next
        self._checksum = 0  # of where it was when it was closed
        self._arrived = False  # whether it is open, and there
        self.returns, self.lengths = np.zeros(steps.rows), np.zeros(steps.rows, np.int64)
        self._waiting = np.zeros(steps.rows, bool)  # rows whose episodes have ended
        self._frozen = frozen
        self._monitor: VectorMonitor | None = None
        self._statistics: Statistics | None = None  # the wrappers', after the last round
        self._first_statistics: Statistics | None = None  # and before the last reset of all rows
        self._raw_rewards = steps.rewards

    def open(self, make: Callable[[int], list[Any]], discard: Callable[[Any], None]) -> bool:
        if self._env is not None:
            return True
        self._discard, self._env = discard, make(1)[0]
        self._mode = autoreset_mode(self._env, self._conventions)
        self._takes_seeds = takes_seeds(self._env)
        self._monitor = self._env if isinstance(self._env, VectorMonitor) else None
        rewards = self.steps.rewards
        self._raw_rewards = rewards if self._monitor is None else rewards.copy()
        self._count = compiled(self._count_rows)
        self._arrived = self._seed is None
        if self._seed is None:
            return True
        statistics, checks = (self._first_statistics, self._statistics), self._checks
        record = (self._seed, self._log, self._rounds, self._reset_done, self.stepped)
        try:
            self._arrived = self._log is not None and self._replay(self._seed, bytes(self._log))
            return self._arrived
        except EnvironmentFault:
            return False
        finally:
            self._seed, self._log, self._rounds, self._reset_done, self.stepped = record
            (self._first_statistics, self._statistics), self._checks = statistics, checks
            self.steps.first[:] = False

    def _replay(self, seed: int, log: bytes) -> bool:
        reset_done, self._statistics = self._reset_done, self._first_statistics
        checks = self._checks
        self.restart(seed)
        if checks is None and log and self.is_known and not self.is_known(self.steps.obs[0]):
            return False
        shape = (-1, self.steps.rows, self._actions.width)
        for at, actions in enumerate(np.frombuffer(log, self._dtype).reshape(shape)):
            self.reset_ended()
            if checks is not None and self._check() != checks[at]:
                return False
            self.step(actions.astype(np.float32), 0)
        if reset_done:
            self.reset_ended()
        return self._position() == self._checksum

    def _check(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self.steps.obs))  # type: ignore[arg-type]

    def _position(self) -> int:
        arrays = (self.steps.obs, self.returns, self.lengths, self._waiting)
        return zlib.crc32(b"".join(array.tobytes() for array in arrays))

    def close(self) -> None:
        self._checksum = self._position() if self._arrived else self._checksum
        self._discard(self._env)
        self._env, self._arrived = None, False

    def _masks_in(self, info: Any) -> Any:
        if not self._actions.has_choices:
            return None
        if isinstance(info, list):  # as `DictInfoToList` leaves it
            each = [one.get(MASK_KEY) for one in info]
            return each if any(mask is not None for mask in each) else None
        if not isinstance(info, dict) or MASK_KEY not in info:
            return None
        masks, given = info[MASK_KEY], info.get(f"_{MASK_KEY}", True)
        if np.all(given):
            return masks
        return [mask if has else None for mask, has in zip(masks, given, strict=True)]

    def _reset(self, rows: np.ndarray, **arguments: Any) -> None:
        try:
            result = self._env.reset(**arguments)
        except RAISED as error:
            raise fault_in("reset", error) from error
        if not isinstance(result, tuple) or len(result) != 2:
            raise bad_data("reset")
        try:
            self.steps.put_resets(result[0], self._masks_in(result[1]), rows, _NAMES[0])
        except InputError as error:
            raise bad_data("reset", error) from None
        self._waiting[:] = False
        if self._monitor is not None:
            self._statistics = self._monitor.statistics()

    def restart(self, seed: int) -> None:
        """Reset every row."""
        arguments: dict[str, Any] = {"seed": seed if self._takes_seeds else None}
        first = self._statistics if self._frozen is None else self._frozen
        if self._monitor is not None:
            arguments["options"] = reset_options(first, self._frozen is not None)
        self._reset(np.ones(self.steps.rows, bool), **arguments)
        has_no_mask = self._actions.has_choices and not self.steps.masked
        if has_no_mask and copies_have_mask_method(self._env):
            raise EnvironmentFault(
                "a vector environment's action_masks() cannot be obeyed. Put the mask into "
                "info['action_mask'], or let env= return one copy and set num_envs."
            )
        self._first_statistics = first
        self._seed, self._log, self._rounds = seed, bytearray() if self._record else None, 0
        self._checks = array.array("I") if self._record else None
        self.returns[:] = self.lengths[:] = 0
        self.measures.clear(...)
        self._reset_done = True

    def reset_ended(self) -> None:
        if self._mode is AutoresetMode.DISABLED and self._waiting.any():
            self._reset(self._waiting.copy(), options={"reset_mask": self._waiting.copy()})
        self.steps.take_resets()
        self._reset_done = True

    def _record_is_long(self) -> bool:
        is_kept = self._record and self._takes_seeds
        enough = is_kept and self._rounds * self.steps.rows >= FEWEST_STEPS
        return enough and self._rounds >= FEWEST_EPISODES * self._longest[0]

    def reset(self, seeds: Seeds) -> None:
        if self._seed is None or self._record_is_long():
            self.restart(seeds.next)
            seeds.advance()
        else:
            self.reset_ended()

    def step(self, actions: np.ndarray, stop: int) -> None:
        """All rows step at once."""
        steps, check = self.steps, None if self._checks is None else self._check()
        try:
            result = self._env.step(self._actions.decode_batch(actions))
        except RAISED as error:
            raise fault_in("step", error) from error
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise bad_data("step")
        info, finals = result[4], None
        if self._mode is AutoresetMode.SAME_STEP:
            finals = self._finals_in(info)
        try:
            if steps.info.size:
                steps.info_fields.read_batch(info, ~self._waiting, steps.info)
            steps.put_batch(tuple(result[:4]), self._masks_in(info), self._waiting, finals, _NAMES)
            if info or self.measures.any:
                self._measure(info, finals is not None)
            for row in np.flatnonzero(steps.taken).tolist() if self.measures.travel else ():
                self.measures.add_move(row, actions[row])
            if self._monitor is not None:
                raw, gap = self._monitor.scored_reward, self._monitor.raw_gap
                if gap is not None:
                    self.measures.add_batch({RAW_GAP: gap}, steps.taken & (gap != 0))
                self._raw_rewards[:] = steps.rewards if raw is None else rewards_of(raw, steps.rows)
                self._statistics = self._monitor.statistics()
        except InputError as error:
            raise bad_data("step", error) from None
        if finals is None:
            self._waiting[:] = steps.ended
        self._count()
        if self._log is not None:
            self._log += actions.astype(self._dtype).tobytes()
            self._log = self._log if len(self._log) <= MAX_RECORDED_BYTES else None
        if self._log is None:
            self._checks = None
        elif self._checks is not None and check is not None:
            self._checks.append(check)
        self._rounds += 1
        self.stepped, self._reset_done = steps.rows, False

    def _measure(self, info: Any, with_finals: bool) -> None:
        taken, ended = self.steps.taken, self.steps.ended
        self.measures.clear(self.lengths == 0)
        if with_finals and isinstance(info, dict):  # the rows that end have their reset's `info`
            self.measures.add_batch(info.get("final_info"), ended)
            taken = ~ended
        self.measures.add_batch(info, taken)

    def _finals_in(self, info: Any) -> tuple[Any, Any]:
        if isinstance(info, list):  # as `DictInfoToList` leaves it
            masks = self._masks_in([one.get("final_info", {}) for one in info])
            return [one.get("final_obs") for one in info], masks
        return info.get("final_obs"), self._masks_in(info.get("final_info"))

    def _count_rows(self) -> None:
        """Add a round to the returns and lengths."""
        steps = self.steps
        for row in range(steps.rows):
            if steps.taken[row]:
                self.returns[row] += self._raw_rewards[row]
                self.lengths[row] += 1
                self._longest[0] = max(self._longest[0], self.lengths[row])
            if steps.ended[row]:
                self.last_returns[row], self.last_lengths[row] = (
                    self.returns[row],
                    self.lengths[row],
                )
                self.returns[row] = self.lengths[row] = 0

    def running(self) -> np.ndarray:
        if self._seed is None:
            return np.zeros(self.steps.rows, bool)
        return ~self._waiting if self._reset_done else self.steps.taken & ~self.steps.ended

    def abandon(self) -> None:
        self._seed, self._arrived = None, self._env is not None
        if self._env is not None and not self._takes_seeds:  # only a new one can be replayed
            self.close()

    def statistics(self) -> list[Statistics | None]:
        return [self._statistics]

    def take_statistics(self, each: list[Statistics | None]) -> None:
        (self._statistics,) = each

    def state(self) -> Tree:
        shape = (-1, self.steps.rows, self._actions.width)
        log = None if self._log is None else np.frombuffer(bytes(self._log), self._dtype)
        return {
            "seed": self._seed,
            "actions": None if log is None else log.reshape(shape),
            "checks": None if self._checks is None else np.array(self._checks, np.uint32),
            "first_statistics": packed([self._first_statistics]),
            "rounds": self._rounds,
            "longest": self._longest[0],
            "reset_done": self._reset_done,
            "checksum": self._position() if self._arrived else self._checksum,
        }

    def restore(self, state: Tree) -> None:
        self._seed = None if state["seed"] is None else count(state["seed"])
        self._rounds, self._longest[0] = count(state["rounds"]), count(state["longest"])
        self._reset_done, self._checksum = bool(state["reset_done"]), count(state["checksum"])
        (self._first_statistics,) = unpacked(state["first_statistics"], 1)
        if state["actions"] is not None:
            shape = (self._rounds, self.steps.rows, self._actions.width)
            actions = read(state["actions"], shape, self._dtype)
            self._actions.require_valid(actions)
            self._log = bytearray(actions.tobytes())
        if state["checks"] is not None:
            checks = read(state["checks"], (self._rounds,), np.uint32)
            self._checks = array.array("I", checks.tobytes())
