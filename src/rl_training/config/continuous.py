"""Settings of the algorithms for continuous actions. Noise is in units of half the action range."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rl_training.config.fields import (
    Count,
    IsName,
    IsReal,
    NonNegative,
    Positive,
    PositiveCount,
    Real,
    Sizes,
)
from rl_training.config.settings import SHAPING, Atoms, Settings

LOG_STD_RANGE = (-20.0, 2.0)  # of a Gaussian policy
SMALLEST_EMBEDDING_SCALE = 1e-8


class _ActorAndCritics(Settings):
    batch_size: PositiveCount = 256
    """Transitions in an update."""
    buffer_capacity: PositiveCount = 1_000_000
    hidden_sizes: Annotated[Sizes, SHAPING] = (256, 256)
    critic_hidden_sizes: Annotated[Sizes | None, SHAPING] = None
    """By default, `hidden_sizes`."""
    critic_activation: Annotated[Literal["relu", "elu"], IsName, SHAPING] = "relu"
    """`elu` gives the actor a smoother slope to climb."""
    embedding_size: Annotated[Count, SHAPING] = 0
    """The width of the critics' learned embeddings. With 0 there are none."""
    actor_lr: Positive | None = None
    """By default, `learning_rate`."""
    critic_lr: Positive | None = None
    """By default, `learning_rate`."""
    tau: Annotated[float, Field(gt=0, le=1), IsReal] = 0.005
    """How far the targets move towards the networks each time."""
    critic: Annotated[Literal["scalar", "categorical"], IsName, SHAPING] = "scalar"
    """Or `categorical`, which takes `n_atom`, `v_min` and `v_max`."""


class ActorCriticSettings(_ActorAndCritics, Atoms):
    """What TD3, DDPG and SAC share."""

    continuous = True
    n_critics: ClassVar[int] = 2

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if self.actor_lr and self.critic_lr:
            unused["learning_rate"] = "actor_lr and critic_lr are both set"
        if self.critic == "scalar":
            unused |= dict.fromkeys(("n_atom", "v_min", "v_max"), "critic is scalar")
        return unused

    def _hidden_layers(self) -> tuple[int, ...]:
        return self.hidden_sizes + (self.critic_hidden_sizes or ())


class TD3Settings(ActorCriticSettings):
    """Settings of `td3`."""

    title = "TD3"

    noise_std: NonNegative = 0.1
    """Of the exploration noise."""
    policy_delay: PositiveCount = 2
    """Updates for each step of the actor and the targets."""
    target_noise_std: NonNegative = 0.2
    """Of the noise on the target's action."""
    target_noise_clip: NonNegative = 0.5
    """That noise's limit."""


class DDPGSettings(ActorCriticSettings):
    """Settings of `ddpg`: TD3's, with its three changes fixed at off."""

    title = "DDPG"
    n_critics = 1
    policy_delay: ClassVar[int] = 1
    target_noise_std: ClassVar[float] = 0.0
    target_noise_clip: ClassVar[float] = 0.0

    noise_std: NonNegative = 0.1
    """Of the exploration noise, in units of half the action range."""


class SACSettings(ActorCriticSettings):
    """Settings of `sac`."""

    title = "SAC"

    policy_delay: PositiveCount = 1
    """Updates for each step of the actor, the temperature and the targets."""
    initial_temperature: Positive = 1.0
    """The first weight of entropy."""
    learn_temperature: bool = True
    """Moves the temperature until the entropy meets its target."""
    target_entropy: Real | None = None
    """By default, minus the length of an action."""

    def _unused(self) -> dict[str, str]:
        fixed = {} if self.learn_temperature else {"target_entropy": "learn_temperature is false"}
        return super()._unused() | fixed
