"""How long an evaluation episode may last, where the environment declares no time limit."""

from dataclasses import dataclass

from rl_training.config.train import TrainConfig
from rl_training.envs.making import AnyEnv, time_limit
from rl_training.storage.tree import count

SCORED_STEPS = 10_000  # at least, of an episode that never ends
ENDLESS_STEPS = 1_000_000  # an episode that has not ended by then is taken to be endless


@dataclass
class Horizon:
    """Episodes are played to their ends, until one proves to have none."""

    longest: int = 0  # of the evaluation episodes that have ended
    endless: bool = False

    def __post_init__(self) -> None:
        count(self.longest)

    def limits(self, config: TrainConfig, env: AnyEnv) -> tuple[int, int]:
        """The steps that an episode is scored on if it does not end, and the most to wait for."""
        if declared := config.eval_max_steps or time_limit(env):
            return declared, declared
        scored = max(SCORED_STEPS, self.longest)
        return scored, scored if self.endless else ENDLESS_STEPS

    def note(self, length: int, ended: bool) -> None:
        if ended:
            self.longest = max(self.longest, length)
        self.endless |= not ended
