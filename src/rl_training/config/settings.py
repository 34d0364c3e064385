"""Each algorithm's settings: the keys under `algo_kwargs`. Intervals count environment steps."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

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
    Self,
    Sizes,
)
from rl_training.errors import suggest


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

    def _unused(self) -> dict[str, str]:
        """The keys that have no effect beside the others, each with the reason."""
        return {} if self.train_frequency else {"gradient_steps": "train_frequency is null"}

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
        return self

    def active(self) -> dict[str, Any]:
        """Every key that has an effect, as JSON values that give these settings again."""
        return self.model_dump(mode="json", exclude=set(self._unused()))


class DQNSettings(Settings):
    """Settings of `dqn`."""

    continuous = False

    max_grad_norm: Positive | None = 10.0
    target_update_interval: PositiveCount = 250
    double: bool = False
    exploration: Annotated[Literal["epsilon_greedy", "multinomial"], IsName] = "epsilon_greedy"
    epsilon_start: Fraction = 1.0
    epsilon_end: Fraction = 0.05
    epsilon_schedule: Annotated[Literal["linear", "exponential"], IsName] = "linear"
    exploration_steps: Count = 10_000
    exploration_fraction: Fraction | None = None
    temperature: Positive = 1.0

    def _unused(self) -> dict[str, str]:
        if self.exploration == "multinomial":
            keys = ["epsilon_start", "epsilon_end", "epsilon_schedule"]
            keys += ["exploration_steps", "exploration_fraction"]
            return super()._unused() | dict.fromkeys(keys, "exploration is multinomial")
        unused = super()._unused() | {"temperature": "exploration is epsilon_greedy"}
        if self.exploration_fraction is None:
            return unused | {"exploration_fraction": "it is null"}
        return unused | {"exploration_steps": "exploration_fraction is also set"}

    def scheduled_for(self, total_timesteps: int | None) -> "DQNSettings":
        if self.exploration_fraction is None:
            return self
        if total_timesteps is None:
            raise self.error(
                "exploration_fraction",
                "needs a total, which a step-wise agent does not have. Use exploration_steps.",
            )
        steps = round(self.exploration_fraction * total_timesteps)
        return self.replace(exploration_fraction=None, exploration_steps=steps)


class NStepDQNSettings(DQNSettings):
    """Settings of `n_step_dqn`."""

    n_step: Annotated[int, Field(ge=1, le=10_000), IsWhole] = 3


class C51Settings(DQNSettings):
    """Settings of `c51`."""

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
