"""The training episodes that have ended: their number, and the figures of the latest ones."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.scalar.methods import compiled, counters
from rl_training.envs.batch import EnvBatch
from rl_training.envs.measures import Measured, means
from rl_training.run.callbacks import Metrics
from rl_training.storage.tree import Tree, count

_RECENT_EPISODES = 20
_FINISHED, _KEPT = range(2)  # episodes in all, and those whose figures have been kept


class Tally:
    """`add` is written to be compiled."""

    def __init__(self, limits: Mapping[str, float], envs: EnvBatch) -> None:
        self._limits, self._counts = limits, counters(2)
        self._breaches = dict.fromkeys(limits, 0)  # the episodes that were over each limit
        self._returns = np.zeros(_RECENT_EPISODES)  # rings
        self._lengths = np.zeros(_RECENT_EPISODES, np.int64)
        self._measured: deque[Measured] = deque(maxlen=_RECENT_EPISODES)
        self._measured_to = 0  # the episodes after this one have had nothing to measure
        self.follow(envs)

    def follow(self, envs: EnvBatch) -> None:
        self._envs, self._add_rows = envs, compiled(self._add_ended, envs)

    def _keep(self, total_reward: float, length: int) -> None:
        at = self._counts[_KEPT] % _RECENT_EPISODES
        self._returns[at], self._lengths[at] = total_reward, length
        self._counts[_KEPT] += 1

    def _add_ended(self, envs: EnvBatch, start: int, stop: int) -> int:
        ended = 0
        for row in range(start, stop):
            if envs.has_ended(row):
                self._keep(envs.last_returns[row], envs.last_lengths[row])
                ended += 1
        self._counts[_FINISHED] += ended
        return ended

    def add(self, start: int, stop: int) -> bool:
        """Count the episodes that have ended in these rows, and say whether there are any."""
        ended = self._add_rows(start, stop)
        if ended and current(self._envs.measures.any):
            self._measure(start, stop)
        return ended > 0

    def _measured_up_to(self, episode: int) -> deque[Measured]:
        self._measured.extend([{}] * min(episode - self._measured_to, _RECENT_EPISODES))
        self._measured_to = episode
        return self._measured

    @in_python
    def _measure(self, start: int, stop: int) -> None:
        measures, finished = self._envs.measures, self._counts[_FINISHED]
        rows = self._envs.ended_rows(start, stop)
        for name, bound in self._limits.items():
            self._breaches[name] += sum(measures.of(row)[name] > bound for row in rows)
        self._measured_up_to(finished - len(rows)).extend(
            map(measures.of, rows[-_RECENT_EPISODES:])
        )
        self._measured_to = finished
        if finished >= _RECENT_EPISODES:
            measures.warn_of_unseen()

    def _recent(self, ring: np.ndarray) -> list[float]:
        """The oldest first."""
        values, kept = ring.tolist(), self._counts[_KEPT]
        at = kept % _RECENT_EPISODES
        return values[at:kept] + values[:at]

    def metrics(self) -> Metrics:
        metrics: Metrics = {"episodes": self._counts[_FINISHED]}
        if returns := self._recent(self._returns):
            metrics["episode_return_mean"] = sum(returns) / len(returns)
            metrics["episode_length_mean"] = sum(self._recent(self._lengths)) / len(returns)
        if any(measured := self._measured_up_to(self._counts[_FINISHED])):
            metrics |= means(measured, "episode_", metrics["episode_return_mean"])
        return metrics | {f"episodes_over_{name}": n for name, n in self._breaches.items()}

    def state(self) -> Tree:
        measured = self._measured_up_to(self._counts[_FINISHED])
        return {
            "finished": self._counts[_FINISHED],
            "breaches": list(self._breaches.values()),
            "recent": list(zip(*map(self._recent, (self._returns, self._lengths)), strict=True)),
            "measured": [list(episode.items()) for episode in measured],
        }

    def restore(self, state: Tree) -> None:
        self._counts[_FINISHED] = self._measured_to = count(state["finished"])
        counts = map(count, state.get("breaches", ()))
        self._breaches = dict(zip(self._limits, counts, strict=True))
        for total_reward, length in state["recent"]:
            self._keep(float(total_reward), count(length))
        for pairs in state["measured"]:
            self._measured.append({str(name): float(value) for name, value in pairs})
