"""Settings of the algorithms for discrete actions."""

from typing import Annotated, Literal

from pydantic import Field

from rl_training.config.fields import (
    Count,
    Fraction,
    IsName,
    IsWhole,
    NonNegative,
    Positive,
    PositiveCount,
)
from rl_training.config.settings import SHAPING, Atoms, Memory, Steps, Switch


class DQNSettings(Memory):
    """Settings of `dqn`."""

    continuous = False
    title = "DQN"

    max_grad_norm: Positive | None = 10.0
    target_update_interval: PositiveCount = 250
    """Steps between copies into the target network."""
    double: bool = False
    """Double Q-learning: the online network chooses the next action."""
    dueling: Switch = False
    """Uses a dueling head, with separate outputs for the state's value and the advantages."""
    noisy: Switch = False
    """Explores with noisy layers (NoisyNet)."""
    exploration: Annotated[Literal["epsilon_greedy", "multinomial"], IsName] = "epsilon_greedy"
    """`epsilon_greedy`, or `multinomial` to sample from the softmax of the Q-values."""
    epsilon_start: Fraction = 1.0
    """The initial probability of a random action."""
    epsilon_end: Fraction = 0.05
    """The final probability of a random action."""
    epsilon_schedule: Annotated[Literal["linear", "exponential"], IsName] = "linear"
    """How epsilon decays: `linear` or `exponential`."""
    exploration_steps: Count = 10_000
    """Steps over which epsilon decays. For exponential decay, its time constant."""
    exploration_fraction: Fraction | None = None
    """Gives `exploration_steps` as a fraction of the run's total steps."""
    temperature: Positive = 1.0
    """The softmax temperature of `multinomial` exploration."""
    obey_mask: bool | None = None
    """Whether the key `mask` of a Dict observation marks the allowed actions."""
    munchausen: bool = False
    """Munchausen RL: soft targets, with the action's log-probability added to the reward."""
    munchausen_temperature: Positive = 0.03
    """The temperature of Munchausen's softmax policy, in units of scaled reward."""
    munchausen_scale: Fraction = 0.9
    """The weight of Munchausen's log-probability term."""
    conservative: NonNegative = 0.0
    """The weight of the CQL penalty, which lowers the values of actions that the logs lack."""
    follow_evidence: bool = False
    """Exempts a rare action from the CQL penalty where the logs prove that it is better."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if self.obey_mask is None:
            unused["obey_mask"] = "it is null"
        if not self.conservative:
            unused["follow_evidence"] = "conservative is 0"
        if not self.munchausen:
            keys = ["munchausen_temperature", "munchausen_scale"]
            unused |= dict.fromkeys(keys, "munchausen is false")
        if self.exploration == "multinomial":
            keys = ["epsilon_start", "epsilon_end", "epsilon_schedule"]
            keys += ["exploration_steps", "exploration_fraction"]
            return unused | dict.fromkeys(keys, "exploration is multinomial")
        unused["temperature"] = "exploration is epsilon_greedy"
        if self.exploration_fraction is None:
            return unused | {"exploration_fraction": "it is null"}
        return unused | {"exploration_steps": "exploration_fraction is also set"}

    def _check(self) -> None:
        super()._check()
        if self.residual and self.noisy:
            raise self.error("residual", "cannot be used with noisy layers. Set noisy: false.")

    def scheduled_for(self, total_timesteps: int | None) -> "DQNSettings":
        settings = super().scheduled_for(total_timesteps)
        if self.exploration_fraction is None:
            return settings
        if total_timesteps is None:
            raise self.error(
                "exploration_fraction",
                "needs a total, which a step-wise agent does not have. Use exploration_steps.",
            )
        steps = round(self.exploration_fraction * total_timesteps)
        return settings.replace(exploration_fraction=None, exploration_steps=steps)


class NStepDQNSettings(DQNSettings):
    """Settings of `n_step_dqn`."""

    n_step: Steps = 3


class C51Settings(DQNSettings, Atoms):
    """Settings of `c51`."""

    title = "C51"

    priority_alpha: Fraction = 0.5
    """The priority is the loss to this power."""

    def _unused(self) -> dict[str, str]:
        return super()._unused() | {"loss": "C51's loss is a cross-entropy"}


class QRDQNSettings(DQNSettings):
    """Settings of `qr_dqn`."""

    title = "QR-DQN"

    priority_alpha: Fraction = 0.5
    """The priority is the loss to this power."""
    n_quantiles: Annotated[int, Field(ge=1, le=1024), IsWhole, SHAPING] = 32
    """The number of quantiles for each action."""
    kappa: NonNegative = 1.0
    """The Huber threshold. With 0, the loss is plain quantile regression."""

    def _unused(self) -> dict[str, str]:
        return super()._unused() | {"loss": "kappa shapes the quantile loss"}


class IQNSettings(QRDQNSettings):
    """Settings of `iqn`."""

    title = "IQN"

    n_quantiles: Annotated[int, Field(ge=1, le=1024), IsWhole] = 16
    """The number of quantile levels for each sample, for its target, and for acting."""

    def _check(self) -> None:
        super()._check()
        if not self.hidden_sizes:
            raise self.error("hidden_sizes", "is empty, but the levels join its first layer.")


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
