"""Settings of the algorithms for continuous actions. Noise is in units of half the action range."""

from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from rl_training.config.fields import (
    Count,
    FlagOrAuto,
    Fraction,
    IsName,
    IsReal,
    NonNegative,
    Positive,
    PositiveCount,
    Real,
    Sizes,
)
from rl_training.config.settings import SHAPING, Atoms, Memory, Settings

LOG_STD_RANGE = (-20.0, 2.0)  # of a Gaussian policy
SMALLEST_EMBEDDING_SCALE = 1e-8

Share = Annotated[float, Field(ge=-1, le=1), IsReal]  # of half the action range, from its middle
Self = TypeVar("Self", bound="ActorCriticSettings")


class ContinuousSettings(Settings):
    """What every algorithm with an actor and critics has."""

    continuous = True
    n_critics: ClassVar[int] = 2

    batch_size: PositiveCount = 256
    """Transitions in each update. If recurrent, sequences: by default, enough for 256 steps."""
    buffer_capacity: PositiveCount = 1_000_000
    hidden_sizes: Annotated[Sizes, SHAPING] = (256, 256)
    critic_hidden_sizes: Annotated[Sizes | None, SHAPING] = None
    """The widths of the critics' hidden layers. By default, `hidden_sizes`."""
    critic_activation: Annotated[Literal["relu", "elu"], IsName, SHAPING] = "relu"
    """The critics' activation: `relu`, or `elu`, which gives the actor smoother gradients."""
    actor_lr: Positive | None = None
    """The actor's learning rate. By default, `learning_rate`."""
    critic_lr: Positive | None = None
    """The critics' learning rate. By default, `learning_rate`."""
    initial_range: Annotated[tuple[tuple[Share, Share], ...] | None, SHAPING] = None
    """The part of -1 to 1 that each action starts in. `init_from` sets it after narrow logs."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if self.initial_range is None:
            unused["initial_range"] = "it is null"
        if self.actor_lr and self.critic_lr:
            unused["learning_rate"] = "actor_lr and critic_lr are both set"
        return unused

    def _check(self) -> None:
        super()._check()
        if any(low >= high for low, high in self.initial_range or ()):
            raise self.error("initial_range", "needs each low end below its high end.")
        if self.residual and len(self.critic_sizes()) < 2:
            raise self.error("residual", "needs two or more critic_hidden_sizes.")

    def critic_sizes(self) -> tuple[int, ...]:
        return self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes

    def _hidden_layers(self) -> tuple[int, ...]:
        return self.hidden_sizes + self.critic_sizes()


class ActorCriticSettings(ContinuousSettings, Atoms, Memory):
    """What TD3, DDPG and SAC share."""

    embedding_size: Annotated[Count, SHAPING] = 0
    """The width of the learned embeddings that the critics see. 0 turns them off."""
    tau: Annotated[float, Field(gt=0, le=1), IsReal] = 0.005
    """The rate of the soft (Polyak) update of the target networks."""
    critic: Annotated[Literal["scalar", "categorical"], IsName, SHAPING] = "scalar"
    """`scalar`, or `categorical` for critics that learn a return distribution."""

    def _unused(self) -> dict[str, str]:
        if self.critic == "categorical":
            return super()._unused() | {"loss": "a categorical critic's is a cross-entropy"}
        return super()._unused() | dict.fromkeys(("n_atom", "v_min", "v_max"), "critic is scalar")

    def _check(self) -> None:
        super()._check()
        if self.recurrent and self.embedding_size:
            raise self.error("embedding_size", "cannot be used with recurrent. Set it to 0.")

    def scheduled_for(self: Self, total_timesteps: int | None) -> Self:
        settings = super().scheduled_for(total_timesteps)
        if self.recurrent and "batch_size" not in self.model_fields_set:
            return settings.replace(batch_size=max(1, self.batch_size // self.sequence_length))
        return settings


class _DelayedAndSmoothed(ContinuousSettings):
    noise_std: NonNegative = 0.1
    """The standard deviation of exploration noise, in units of half the action range."""
    policy_delay: PositiveCount = 2
    """The actor and the target networks are updated once in this many critic updates."""
    target_noise_std: NonNegative = 0.2
    """The standard deviation of the noise added to the target action (policy smoothing)."""
    target_noise_clip: NonNegative = 0.5
    """The noise on the target action is clipped to this size."""


class TD3Settings(_DelayedAndSmoothed, ActorCriticSettings):
    """Settings of `td3`."""

    title = "TD3"


class TD3BCSettings(TD3Settings):
    """Settings of `td3_bc`. The defaults are the paper's."""

    title, for_logs = "TD3+BC", True

    learning_rate: Positive = 3e-4
    normalize_obs: Annotated[FlagOrAuto, SHAPING] = True
    alpha: NonNegative = 2.5
    """The weight of the Q-value against behaviour cloning. With 0, the actor only imitates."""
    follow_evidence: bool = False
    """Imitates a rarer action where the logs prove that it is better than the usual one."""


class IQLSettings(ActorCriticSettings):
    """Settings of `iql`. The defaults are the paper's for locomotion."""

    title, for_logs = "IQL", True

    learning_rate: Positive = 3e-4
    normalize_obs: Annotated[FlagOrAuto, SHAPING] = True
    noise_std: NonNegative = 0.1
    """The standard deviation of exploration noise, in units of half the action range."""
    expectile: Annotated[float, Field(gt=0, lt=1), IsReal] = 0.7
    """The expectile of the logged actions' Q-values that V learns. 0.5 is their mean."""
    beta: NonNegative = 3.0
    """The inverse temperature: an action's weight is exp(beta * advantage), at most 100."""

    def _check(self) -> None:
        super()._check()
        if self.critic == "categorical":
            raise self.error("critic", "must be scalar, because IQL's target is one number.")


class TD7Settings(_DelayedAndSmoothed):
    """Settings of `td7`. The defaults are the paper's."""

    title = "TD7"

    learning_rate: Positive = 3e-4
    loss: Annotated[Literal["squared", "huber"], IsName] = "huber"
    learning_starts: Count = 25_000
    critic_activation: Annotated[Literal["relu", "elu"], IsName, SHAPING] = "elu"
    prioritized: bool = True
    priority_alpha: Fraction = 0.4
    """The priority is the larger TD error of the two critics, at least 1, to this power."""
    embedding_size: Annotated[PositiveCount, SHAPING] = 256
    """The width of the learned embeddings."""
    target_update_interval: PositiveCount = 250
    """Steps between copies into the target networks and the fixed embeddings."""
    policy_checkpoints: Annotated[bool, SHAPING] = True
    """Greedy actions come from the policy whose worst training episode was best."""
    assessment_episodes: PositiveCount = 20
    """Episodes that each policy is assessed on after `long_assessment_from`. Before it, one."""
    long_assessment_from: Count = 750_000
    """The number of updates after which assessments take `assessment_episodes` episodes."""
    cloning: NonNegative = 0.1
    """The weight of behaviour cloning on logs. It applies until the first episode begins."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused() | {"priority_beta": "TD7 has no importance weights"}
        if self.lr_schedule == "constant":
            unused["schedule_steps"] = "lr_schedule is constant"
        if self.policy_checkpoints:
            unused["weight_averaging"] = "policy_checkpoints is true"
        else:
            keys = ("assessment_episodes", "long_assessment_from")
            unused |= dict.fromkeys(keys, "policy_checkpoints is false")
        return unused

    def _check(self) -> None:
        super()._check()
        if not (self.hidden_sizes and self.critic_sizes()):
            name = "critic_hidden_sizes" if self.hidden_sizes else "hidden_sizes"
            raise self.error(name, "is empty, but its first entry sizes TD7's input layer.")

    def beta_at(self, step: int) -> float:
        return 0.0


class DDPGSettings(ActorCriticSettings):
    """Settings of `ddpg`: TD3's, with its three changes fixed at off."""

    title = "DDPG"
    n_critics = 1
    policy_delay: ClassVar[int] = 1
    target_noise_std: ClassVar[float] = 0.0
    target_noise_clip: ClassVar[float] = 0.0

    noise_std: NonNegative = 0.1
    """The standard deviation of exploration noise, in units of half the action range."""


class SACSettings(ActorCriticSettings):
    """Settings of `sac`."""

    title = "SAC"

    policy_delay: PositiveCount = 1
    """The actor, temperature and targets are updated once in this many critic updates."""
    initial_temperature: Positive = 1.0
    """The initial temperature, which is the weight of the entropy term."""
    learn_temperature: bool = True
    """Adjusts the temperature so that the policy's entropy reaches `target_entropy`."""
    target_entropy: Real | None = None
    """The entropy to aim for. By default, minus the number of action dimensions."""

    def _unused(self) -> dict[str, str]:
        fixed = {} if self.learn_temperature else {"target_entropy": "learn_temperature is false"}
        return super()._unused() | fixed
