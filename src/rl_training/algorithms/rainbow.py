"""Rainbow (Hessel et al., 2018): C51's learner, with five more extensions switched on.

Its loss is the cross-entropy of Z(s, a) from the projection of R_n + gamma^n * Z_target(s_n, a*),
where the online network chooses a*. Replay samples by that loss to the power `priority_alpha`.
"""

from rl_training.algorithms.c51 import C51Learner, C51Settings
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.fields import Fraction
from rl_training.config.settings import Steps, Switch


class RainbowSettings(C51Settings):
    """Settings of `rainbow`: C51 with its extensions on. Its noisy layers do the exploring."""

    n_step: Steps = 3
    prioritized: bool = True
    double: bool = True
    dueling: Switch = True
    noisy: Switch = True
    epsilon_start: Fraction = 0.0
    epsilon_end: Fraction = 0.0

    def _check(self) -> None:
        super()._check()
        explores = self.noisy or self.epsilon_start or self.exploration == "multinomial"
        if not explores and "epsilon_start" not in self.model_fields_set:
            raise self.error(
                "noisy",
                "is false, and rainbow's epsilon is 0, so nothing would explore. "
                "Set epsilon_start and epsilon_end too, such as 1.0 and 0.05.",
            )


SPECS = [AlgorithmSpec("rainbow", RainbowSettings, C51Learner, "C51 with all its extensions on")]
