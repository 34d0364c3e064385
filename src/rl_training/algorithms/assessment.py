"""TD7's choice of the policy that is evaluated: the one whose worst training episode was best."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rl_training.config.continuous import TD7Settings
from rl_training.storage.tree import read

_RELIEF = 0.1  # the share that the record loses when one episode gives way to the worst of many
_RECENT = 10  # episodes


@dataclass
class Assessment:
    """The paper's rule, and one more for tasks whose returns depend much on the first state.

    There a poor policy can set a record by luck, which no later one beats. So a record lapses once
    every recent episode is better than the mean of those that were recent when it was set.
    """

    record: float = -math.inf  # the checkpoint's worst return
    worst: float = math.inf  # that of the policy which is playing
    episodes: int = 0  # that it has played
    is_long: bool = False
    mean_at_record: float = math.inf
    recent: list[float] = field(default_factory=list)

    def verdict(
        self, total_reward: float, updates: int, settings: TD7Settings
    ) -> Literal["undecided", "worse", "better"]:
        """Count an episode. A policy is dropped at its first one under the record."""
        self.recent = [*self.recent, total_reward][-_RECENT:]
        if len(self.recent) == _RECENT and min(self.recent) > self.mean_at_record:
            self.record, self.mean_at_record = -math.inf, math.inf
        self.episodes, self.worst = self.episodes + 1, min(self.worst, total_reward)
        better = self.worst >= self.record
        if better and self.is_long and self.episodes < settings.assessment_episodes:
            return "undecided"
        if better:
            self.record, self.mean_at_record = self.worst, statistics.fmean(self.recent)
        self.worst, self.episodes = math.inf, 0
        if not self.is_long and updates >= settings.long_assessment_from:
            self.record, self.is_long = self.record - _RELIEF * abs(self.record), True
        return "better" if better else "worse"

    def state(self) -> np.ndarray:
        fixed = self.record, self.worst, self.episodes, self.is_long, self.mean_at_record
        return np.array([*fixed, *self.recent], np.float64)

    @classmethod
    def restored(cls, state: np.ndarray) -> "Assessment":
        values = read(state, state.shape, np.float64).tolist()
        record, worst, episodes, is_long, mean, *recent = values
        return cls(record, worst, int(episodes), bool(is_long), mean, recent)
