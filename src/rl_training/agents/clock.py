"""Counting steps, and noticing the ones at which an update or a target copy is due."""

from rl_training.compiler.scalar.methods import counters
from rl_training.config.settings import Settings
from rl_training.replay.replay import AgentReplay

# Environment steps, those and the logged ones, steps since the targets were copied, flags, and
# how far `Agent.update` has moved the schedules.
STEPS, EXPERIENCE, SINCE_COPY, DUE, LEAD = range(5)
UPDATE, TARGET_COPY, EPISODE_END, RELABELLING, REVIEW, PRICING = 1, 2, 4, 8, 16, 32


class Clock:
    """It ticks once for each row, so nothing depends on the number of environments."""

    def __init__(self, settings: Settings, target_interval: int) -> None:
        self.counts = counters(5)
        self._frequency, self._target_interval = settings.train_frequency or 0, target_interval
        self._learning_starts = settings.learning_starts

    def tick(self, replay: AgentReplay) -> None:
        """It is written to be compiled."""
        counts = self.counts
        counts[STEPS] += 1
        if self._frequency:
            ready = counts[EXPERIENCE] >= self._learning_starts and len(replay) > 0
            if ready and counts[STEPS] % self._frequency == 0:
                counts[DUE] |= UPDATE
            self.tick_target()

    def tick_update(self) -> int:
        """Count an update that no step made due as a step, and return the schedules' step for it.

        Where steps make no updates, a loop usually calls `update` for its steps, so the two are
        not added: the schedules go at the pace of whichever is ahead.
        """
        counts = self.counts
        self.tick_target()
        if self._frequency:
            counts[LEAD] += 1
            return counts[STEPS] + counts[LEAD] - 1
        step = max(counts[STEPS], counts[LEAD])
        counts[LEAD] = step + 1
        return step

    def tick_target(self) -> None:
        self.counts[SINCE_COPY] += 1
        if self.counts[SINCE_COPY] == self._target_interval:
            self.counts[SINCE_COPY] = 0
            self.counts[DUE] |= TARGET_COPY
