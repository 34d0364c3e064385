"""N environments that are each an object of their own: here, in subprocesses or on a cluster."""

import array
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rl_training.compiler.intrinsics import in_python
from rl_training.config.train import TrainConfig
from rl_training.envs.batch import EnvBatch, Seeds
from rl_training.envs.episode import Episode
from rl_training.envs.faults import EnvironmentLost
from rl_training.envs.measures import Measures
from rl_training.envs.remote import RemoteEnv
from rl_training.envs.statistics import Statistics, packed, unpacked
from rl_training.envs.steps import Steps
from rl_training.errors import warn
from rl_training.spaces.actions import Actions
from rl_training.storage.tree import Tree, read, read_into

_TRIES = 4  # of one call, each on a new machine
_MOST_AT_ONCE = 64  # remote environments that are being replayed


class SeparateEnvs(EnvBatch):
    """Remote ones are all sent their actions before the first answer is awaited."""

    def __init__(self, steps: Steps, actions: Actions, config: TrainConfig) -> None:
        super().__init__(steps, Measures(config.measures, steps.rows, actions))
        self._actions, self._remote, self._warned = actions, False, False
        shared: dict[str, Any] = {"record": config.restore_env, "atari": config.atari}
        shared["measures"] = self.measures
        self._episodes = [Episode(steps, actions, row, **shared) for row in range(steps.rows)]
        self._array: np.ndarray | None = None  # of actions, and a view of each of its rows
        self._rows: list[Any] = []
        self._discard: Callable[[Any], None] = lambda env: None

    def open(self, make: Callable[[int], list[Any]], discard: Callable[[Any], None]) -> bool:
        self._make, self._discard = make, discard
        missing = [episode for episode in self._episodes if episode.env is None]
        for episode, env in zip(missing, make(len(missing)), strict=True):
            episode.env = env
        self._remote = isinstance(self._episodes[0].env, RemoteEnv)
        replay = functools.partial(Episode.replay, is_known=self.is_known)
        # The first goes alone: if it does not arrive, no action goes out to the others.
        arrived = all(map(replay, missing[:1] if self._remote else missing))
        if arrived and self._remote:
            with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
                arrived = all(list(pool.map(replay, missing[1:])))
        for row, episode in enumerate(self._episodes):
            self.last_returns[row], self.last_lengths[row] = episode.score, episode.length
        return arrived

    def close(self) -> None:
        for episode in self._episodes:
            self._discard(episode.env)
            episode.env = None

    def _on_another_machine(self, episode: Episode, call: Callable[[], Any]) -> Any:
        """Replace a lost environment, and try `call` again."""
        for tries_left in reversed(range(_TRIES - 1)):
            self._discard(episode.env)
            try:
                (episode.env,) = self._make(1)
                return call()
            except EnvironmentLost:
                if not tries_left:
                    raise

    def reset(self, seeds: Seeds) -> None:
        rows = [row for row, episode in enumerate(self._episodes) if episode.ended]
        if self._remote:
            for row, seed in zip(rows, seeds.upcoming(len(rows)), strict=False):
                self._episodes[row].env.begin_reset(seed, self._episodes[row].options())
        for row in rows:
            episode = self._episodes[row]
            try:
                episode.reset(seeds.next)
            except EnvironmentLost:
                self._on_another_machine(episode, lambda: episode.reset(seeds.next))  # noqa: B023
            self.steps.first[row] = True
            seeds.advance()
        self.reset_due = False

    def step(self, actions: np.ndarray, stop: int) -> None:
        if actions is not self._array:
            self._array, self._rows = actions, self._actions.rows_of(actions)
        episodes, row = self._episodes, self.stepped
        if self._remote:
            for episode, action in zip(episodes[row:], actions[row:], strict=True):
                episode.env.begin_step(self._actions.decode(action))
        while row < stop:
            episode = episodes[row]
            try:
                ended = episode.step(self._rows[row])
            except EnvironmentLost:
                ended = self._on_another_machine(episode, lambda: self._redo(row))  # noqa: B023
            if ended:
                self._note_end(row)
            self.stepped = row = row + 1

    @in_python
    def _note_end(self, row: int) -> None:
        episode, self.reset_due = self._episodes[row], True
        self.last_returns[row], self.last_lengths[row] = episode.score, episode.length

    def only_episode(self) -> Episode | None:
        """If there is just one, and it is in this process. `take` then follows its `send`."""
        return None if self._remote or len(self._episodes) > 1 else self._episodes[0]

    def take(self, episode: Episode, result: Any, action: Any) -> None:
        """It is written to be compiled."""
        if episode.take(result, action):
            self._note_end(0)
        self.stepped = 1

    def _redo(self, row: int) -> bool:
        if self._episodes[row].replay():
            return self._episodes[row].step(self._rows[row])
        self._episodes[row].abandon()
        self.steps.taken[row], self.reset_due = False, True
        if not self._warned:
            self._warned = True
            warn(
                "An environment was lost with its machine, and its episode could not be replayed, "
                "so that counts as truncated. The run goes on whole, but not bit for bit."
            )
        return False

    def running(self) -> np.ndarray:
        return np.array([not episode.ended for episode in self._episodes])

    def abandon(self) -> None:
        for episode in self._episodes:
            episode.abandon()
        self.reset_due = True

    def statistics(self) -> list[Statistics | None]:
        return [episode.statistics for episode in self._episodes]

    def take_statistics(self, each: list[Statistics | None]) -> None:
        for episode, statistics in zip(self._episodes, each, strict=True):
            episode.statistics = statistics

    def state(self) -> Tree:
        episodes = self._episodes
        log = b"".join(episode.log or b"" for episode in episodes)
        checks = b"".join(episode.checks or b"" for episode in episodes)
        return {
            "seeds": np.array([episode.seed for episode in episodes], np.int64),
            "lengths": np.array([episode.length for episode in episodes], np.int64),
            "returns": np.array([episode.total_reward for episode in episodes]),
            "ended": ~self.running(),
            "recorded": np.array([episode.log is not None for episode in episodes]),
            "actions": np.frombuffer(log, np.float32).reshape(-1, self._actions.width),
            "checked": np.array([episode.checks is not None for episode in episodes]),
            "checks": np.frombuffer(checks, np.uint32),
            "obs": self.steps.obs,
            "first_statistics": packed([episode.first_statistics for episode in episodes]),
        }

    def restore(self, state: Tree) -> None:
        kinds = {"seeds": np.int64, "lengths": np.int64, "returns": float}
        kinds |= {"ended": bool, "recorded": bool}
        columns = [read(state[name], (self.steps.rows,), kind) for name, kind in kinds.items()]
        if (columns[0] < 0).any() or (columns[1] < 0).any():
            raise ValueError("a seed or a length is negative")
        logged = columns[1] * columns[4]
        actions = read(state["actions"], (int(logged.sum()), self._actions.width))
        self._actions.require_valid(actions)
        read_into(self.steps.obs, state["obs"])
        logs = np.split(actions, logged.cumsum()[:-1])
        values = zip(self._episodes, logs, *(column.tolist() for column in columns), strict=True)
        for episode, log, *record, recorded in values:
            episode.seed, episode.length, episode.total_reward, episode.ended = record
            episode.log = bytearray(log.tobytes()) if recorded else None
        checked = read(state["checked"], (self.steps.rows,), bool)
        counts = (columns[1] + 1) * checked
        checks = np.split(read(state["checks"], (int(counts.sum()),), np.uint32), counts.cumsum())
        for episode, own in zip(self._episodes, checks, strict=False):
            episode.checks = array.array("I", own.tobytes()) if len(own) else None
        firsts = unpacked(state["first_statistics"], self.steps.rows)
        for episode, first in zip(self._episodes, firsts, strict=True):
            episode.first_statistics = first
        self.steps.taken[:] = columns[1] > 0  # an episode that was given up has no step to store
