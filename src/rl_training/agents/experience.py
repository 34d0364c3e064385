"""The episodes that are running, and the way from their steps into replay."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rl_training.config.settings import Settings
from rl_training.data.agent_replay import AgentReplay
from rl_training.data.n_step import AgentAccumulator
from rl_training.data.sequences import NONE
from rl_training.envs.actions import Actions
from rl_training.envs.layout import ObsLayout
from rl_training.storage.tree import Tree, count, read


@dataclass(slots=True)
class Row:
    """One environment's running episode."""

    queue: AgentAccumulator
    obs: np.ndarray | None = None  # None between episodes
    allowed: np.ndarray | None = None  # the actions that `obs` allows; None for all
    action: Any = None  # the one last chosen
    memory: np.ndarray | None = None  # a recurrent network's, before it saw `obs`
    next_memory: np.ndarray | None = None  # and after
    last_stored: int = NONE  # replay's number for the step that led to `obs`


class Experience:
    def __init__(
        self,
        settings: Settings,
        obs: ObsLayout,
        actions: Actions,
        memory_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._settings, self._obs, self._actions = settings, obs, actions
        self._memory_size, self._rng = memory_size, rng
        self.steps = 0  # logged steps too, and those that are queued or overwritten
        self.rows = [self.new_row()]
        self.fill_replay: Callable[[AgentReplay], None] | None = None

    @cached_property
    def replay(self) -> AgentReplay:
        """Made, and filled from a checkpoint, on first use: acting alone needs none."""
        sizes = (self._obs, self._actions.size, self._memory_size)
        replay = AgentReplay(self._settings, *sizes, seed=self._rng)
        if self.fill_replay is not None:
            self.fill_replay(replay)
            self.fill_replay = None
        return replay

    def new_row(self) -> Row:
        # Sequence replay keeps single steps, and forms n-step targets when it is sampled.
        n_step = 1 if self._memory_size else self._settings.n_step
        return Row(AgentAccumulator(1, n_step, self._settings.gamma))

    def cut(self, row: Row) -> None:
        """End the row's episode, if it has one, as truncated at its last stored step."""
        replay = self.replay
        for transition in row.queue.truncate(0):
            replay.store(transition, row.allowed)
        row.obs, row.allowed, row.last_stored = None, None, NONE

    def begin(self, row: Row, obs: np.ndarray, allowed: np.ndarray | None) -> None:
        self.cut(row)
        row.obs, row.allowed = obs, allowed
        if self._memory_size:
            row.memory = row.next_memory = np.zeros(self._memory_size, np.float32)

    def store(
        self,
        row: Row,
        reward: float,
        next_obs: np.ndarray,
        allowed: np.ndarray | None,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Take in what the row's action led to. Every window that this finishes ends here."""
        replay = self.replay
        for transition in row.queue.add(
            0, row.obs, row.action, reward, next_obs, terminated, truncated=truncated
        ):
            number = replay.store(transition, allowed)
            if replay.sequences is not None and row.memory is not None:
                replay.sequences.add(number, row.last_stored, row.memory)
                row.last_stored, row.memory = number, row.next_memory
        self.steps += 1
        if terminated or truncated:
            row.obs, row.allowed, row.last_stored = None, None, NONE
        else:
            row.obs, row.allowed = next_obs, allowed

    def state(self) -> Tree:
        rows = [self._row_state(row) for row in self.rows]
        return {"steps": self.steps, "replay": self.replay.state(), "rows": rows}

    def _row_state(self, row: Row) -> Tree:
        def stored(action: Any) -> np.ndarray | None:
            return None if action is None else np.array([action], np.float32)

        queue = [
            {"obs": obs, "action": stored(action), "reward": reward, "next_obs": next_obs}
            for obs, action, reward, next_obs in row.queue.queued(0)
        ]
        plain = ("obs", "allowed", "memory", "next_memory", "last_stored")
        return {name: getattr(row, name) for name in plain} | {
            "action": stored(row.action),
            "queue": queue,
        }

    def restore_rows(self, state: Tree) -> None:
        self.steps = count(state["steps"])
        self.rows = [self._restored_row(saved) for saved in state["rows"]] or self.rows

    def _restored_row(self, saved: Tree) -> Row:
        def obs(array: Any) -> np.ndarray:
            return read(array, (self._obs.size,), self._obs.dtype)

        def action(array: Any) -> Any:
            return self._actions.from_stored(read(array, (1, *self._actions.stored_shape)))[0]

        def memory(array: Any) -> np.ndarray:
            return read(array, (self._memory_size,))

        def allowed(array: Any) -> np.ndarray:
            return read(array, (self._actions.size,), bool)

        row = self.new_row()
        readers = {"obs": obs, "action": action, "allowed": allowed}
        for name, reader in (readers | {"memory": memory, "next_memory": memory}).items():
            setattr(row, name, None if saved[name] is None else reader(saved[name]))
        row.last_stored = count(saved["last_stored"] + 1) - 1
        count(len(saved["queue"]), row.queue.n_step - 1)
        row.queue.queued(0).extend(
            (obs(step["obs"]), action(step["action"]), float(step["reward"]), obs(step["next_obs"]))
            for step in saved["queue"]
        )
        return row
