"""Each algorithm's settings: the keys under `algo_kwargs`. Intervals count environment steps."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field

from rl_training.config.fields import (
    Count,
    Fraction,
    IsName,
    IsReal,
    IsWhole,
    NonNegative,
    Positive,
    PositiveCount,
    Real,
    Section,
    Sizes,
)
from rl_training.errors import suggest

Self = TypeVar("Self", bound="Settings")

_STEP_WISE_SCHEDULE = 100_000  # a step-wise agent has no total to anneal over


class Settings(Section):
    """What every algorithm has."""

    prefix = ("algo_kwargs",)
    continuous: ClassVar[bool]  # whether its actions are a Box, not Discrete

    gamma: Fraction = 0.99
    n_step: Annotated[int, Field(ge=1, le=10_000), IsWhole] = 1
    learning_rate: Positive = 1e-3
    batch_size: PositiveCount = 64
    buffer_capacity: PositiveCount = 100_000
    learning_starts: Count = 1_000
    train_frequency: PositiveCount | None = 1
    gradient_steps: PositiveCount = 1
    hidden_sizes: Sizes = (64, 64)
    max_grad_norm: Positive | None = None
    prioritized: bool = False
    priority_alpha: Fraction = 0.3  # of a squared error, so 0.6 of the error itself
    priority_beta: Fraction = 0.4
    schedule_steps: PositiveCount | None = None

    def _unused(self) -> dict[str, str]:
        """The keys that have no effect beside the others, each with the reason."""
        unused = {} if self.train_frequency else {"gradient_steps": "train_frequency is null"}
        if not self.prioritized:
            keys = ("priority_alpha", "priority_beta", "schedule_steps")
            unused |= dict.fromkeys(keys, "prioritized is false")
        return unused

    def _check(self) -> None:
        for name, reason in self._unused().items():
            if name in self.model_fields_set and getattr(self, name) is not None:
                raise self.error(name, f"would be ignored, because {reason}. Remove it.")

    def _advice_for(self, unknown_key: str) -> str:
        owners = [
            kind.__name__.removesuffix("Settings")
            for kind in (DQNSettings, C51Settings, TD3Settings)
            if unknown_key in kind.model_fields
        ]
        known = f"It belongs to {' and '.join(owners)}, not to this algorithm. " if owners else ""
        return known + suggest(unknown_key, type(self).model_fields)

    def scheduled_for(self: Self, total_timesteps: int | None) -> Self:
        """These settings with every schedule fixed in steps, for a run of this length."""
        if self.prioritized and self.schedule_steps is None:
            return self.replace(schedule_steps=total_timesteps or _STEP_WISE_SCHEDULE)
        return self

    def beta_at(self, step: int) -> float:
        """The importance weights' exponent, which reaches 1 at `schedule_steps`."""
        progress = min(1.0, step / (self.schedule_steps or _STEP_WISE_SCHEDULE))
        return self.priority_beta + (1 - self.priority_beta) * progress

    def active(self) -> dict[str, Any]:
        """Every key that has an effect, as JSON values that give these settings again."""
        return self.model_dump(mode="json", exclude=set(self._unused()))


def _off_as_none(value: Any) -> Any:
    return None if str(value).lower() in ("false", "none") else value


class DQNSettings(Settings):
    """Settings of `dqn`."""

    continuous = False

    max_grad_norm: Positive | None = 10.0
    target_update_interval: PositiveCount = 250
    double: bool = False
    dueling: bool = False
    noisy: bool = False
    encoder: Annotated[str, IsName] = "auto"
    recurrent: Annotated[Literal["lstm", "gru"] | None, IsName, BeforeValidator(_off_as_none)] = (
        None
    )
    sequence_length: Annotated[int, Field(ge=1, le=10_000), IsWhole] = 16
    burn_in: Annotated[int, Field(ge=0, le=10_000), IsWhole] = 8
    exploration: Annotated[Literal["epsilon_greedy", "multinomial"], IsName] = "epsilon_greedy"
    epsilon_start: Fraction = 1.0
    epsilon_end: Fraction = 0.05
    epsilon_schedule: Annotated[Literal["linear", "exponential"], IsName] = "linear"
    exploration_steps: Count = 10_000
    exploration_fraction: Fraction | None = None
    temperature: Positive = 1.0

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if not self.recurrent:
            unused |= dict.fromkeys(("sequence_length", "burn_in"), "recurrent is not set")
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
        if self.recurrent and not self.hidden_sizes:
            raise self.error(
                "hidden_sizes", "is empty, but its last entry sizes the recurrent core."
            )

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

    n_step: Annotated[int, Field(ge=1, le=10_000), IsWhole] = 3


class C51Settings(DQNSettings):
    """Settings of `c51`."""

    priority_alpha: Fraction = 0.5
    n_atom: Annotated[int, Field(ge=2), IsWhole] = 51
    v_min: Real = -10.0
    v_max: Real = 10.0

    def _check(self) -> None:
        super()._check()
        if self.v_min >= self.v_max:
            name = "v_max" if "v_max" in self.model_fields_set else "v_min"
            raise self.error(
                name,
                f"is out of range: v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).",
            )


class RainbowSettings(C51Settings):
    """Settings of `rainbow`: C51 with its extensions on. Its noisy layers do the exploring."""

    n_step: Annotated[int, Field(ge=1, le=10_000), IsWhole] = 3
    prioritized: bool = True
    double: bool = True
    dueling: bool = True
    noisy: bool = True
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


class TD3Settings(Settings):
    """Settings of `td3`. The three noise settings are in units of half the action range."""

    continuous = True

    batch_size: PositiveCount = 256
    buffer_capacity: PositiveCount = 1_000_000
    hidden_sizes: Sizes = (256, 256)
    critic_hidden_sizes: Sizes | None = None
    actor_lr: Positive | None = None
    critic_lr: Positive | None = None
    tau: Annotated[float, Field(gt=0, le=1), IsReal] = 0.005
    noise_std: NonNegative = 0.1
    policy_delay: PositiveCount = 2
    target_noise_std: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    def _unused(self) -> dict[str, str]:
        if self.actor_lr and self.critic_lr:
            return super()._unused() | {"learning_rate": "actor_lr and critic_lr are both set"}
        return super()._unused()
