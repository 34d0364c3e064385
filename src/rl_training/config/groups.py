"""The groups of settings that an algorithm can list: exploration, targets and networks."""

from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from rl_training.config.fields import (
    Count,
    Fraction,
    IsName,
    IsReal,
    NonNegative,
    Positive,
    PositiveCount,
    Sizes,
)
from rl_training.config.settings import SHAPING, Memory, Settings, Switch

Share = Annotated[float, Field(ge=-1, le=1), IsReal]  # of half the action range, from its middle
Exploring = TypeVar("Exploring", bound="DiscreteExploration")


class DiscreteActions(Settings):
    """Discrete actions. The agent explores by sampling from the softmax of `outputs`."""

    continuous = False

    obey_mask: bool | None = None
    """Whether the key `mask` of a Dict observation marks the allowed actions."""

    def _unused(self) -> dict[str, str]:
        return super()._unused() | ({"obey_mask": "it is null"} if self.obey_mask is None else {})

    def explorer(self) -> str:
        return "multinomial"


class DiscreteExploration(DiscreteActions):
    """Discrete actions that are chosen by their values, with epsilon-greedy exploration."""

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

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if self.exploration == "multinomial":
            keys = ["epsilon_start", "epsilon_end", "epsilon_schedule"]
            keys += ["exploration_steps", "exploration_fraction"]
            return unused | dict.fromkeys(keys, "exploration is multinomial")
        unused["temperature"] = "exploration is epsilon_greedy"
        if self.exploration_fraction is None:
            return unused | {"exploration_fraction": "it is null"}
        return unused | {"exploration_steps": "exploration_fraction is also set"}

    def explorer(self) -> str:
        return "multinomial" if self.exploration == "multinomial" else "epsilon_greedy"

    def scheduled_for(self: Exploring, total_timesteps: int | None) -> Exploring:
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


class ContinuousActions(Settings):
    """Continuous actions. The learner explores by itself, with its `acting_noise`."""

    continuous = True

    def explorer(self) -> str:
        return "gaussian"


class ActionNoise(ContinuousActions):
    """Continuous actions, to which the agent adds Gaussian noise."""

    noise_std: NonNegative = 0.1
    """The standard deviation of exploration noise, in units of half the action range."""


class HardTargets(Settings):
    """Target networks that are copies. The agent calls `Learner.sync_targets` to make them."""

    target_update_interval: PositiveCount = 250
    """Steps between copies into the target network."""


class SoftTargets(Settings):
    """Target networks that are moving averages. The learner calls `move_target(tau)`."""

    tau: Annotated[float, Field(gt=0, le=1), IsReal] = 0.005
    """The rate of the soft (Polyak) update of the target networks."""


class TDLoss(Settings):
    """The choice of a Huber loss, for a learner that has `huber_losses`."""

    loss: Annotated[Literal["squared", "huber"], IsName] = "squared"
    """The loss on the TD error: `squared`, or `huber` with a threshold of 1."""


class HiddenLayers(Settings):
    """The sizes of a network's hidden layers."""

    hidden_sizes: Annotated[Sizes, SHAPING] = (64, 64)
    """The widths of the hidden layers that follow the encoder."""


class Network(HiddenLayers):
    """The encoder and the kind of hidden layers, as the built-in networks read them."""

    layer_norm: Switch = False
    """Applies layer normalisation to each hidden layer, before its activation."""
    weight_norm: Switch = False
    """With `layer_norm`, rescales each hidden unit's weights to norm 1 after every update."""
    residual: Switch = False
    """Uses residual blocks. `hidden_sizes` gives their width, then each block's inner width."""
    encoder: Annotated[str, IsName, SHAPING] = "auto"
    """`auto`, `nature`, `small`, `wide`, `impala`, `motion`, `flatten`, or a registered name."""
    encoder_width: Annotated[Positive, Field(le=64), SHAPING] = 1.0
    """Multiplies the number of channels in the `impala` and `motion` encoders."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if self.encoder not in ("impala", "motion"):
            unused["encoder_width"] = "encoder is not impala or motion"
        if self.residual:
            unused["layer_norm"] = "residual blocks are normalised already"
        if not self.layer_norm:
            unused["weight_norm"] = "layer_norm is false"
        return unused

    def _check(self) -> None:
        super()._check()
        if self.layer_norm and not any(self._hidden_layers()):
            raise self.error("layer_norm", "would be ignored, because there are no hidden layers.")
        if self.residual and len(self.hidden_sizes) < 2:
            raise self.error("residual", "needs two or more hidden_sizes, such as [64, 64].")
        if isinstance(self, Memory) and self.recurrent and not self.hidden_sizes:
            problem = "is empty, but its last entry sizes the recurrent core."
            raise self.error("hidden_sizes", problem)

    def _hidden_layers(self) -> tuple[int, ...]:
        return self.hidden_sizes


class QHead(Network):
    """The last layers of a built-in Q-network."""

    dueling: Switch = False
    """Uses a dueling head, with separate outputs for the state's value and the advantages."""
    noisy: Switch = False
    """Explores with noisy layers (NoisyNet)."""

    def _check(self) -> None:
        super()._check()
        if self.residual and self.noisy:
            raise self.error("residual", "cannot be used with noisy layers. Set noisy: false.")


class ActorAndCritics(HiddenLayers):
    """An actor and critics, which have larger defaults. List it first, so that they apply."""

    batch_size: PositiveCount = 256
    """Transitions in each update. If recurrent, sequences: by default, enough for 256 steps."""
    buffer_capacity: PositiveCount = 1_000_000
    hidden_sizes: Annotated[Sizes, SHAPING] = (256, 256)
    critic_hidden_sizes: Annotated[Sizes | None, SHAPING] = None
    """The widths of the critics' hidden layers. By default, `hidden_sizes`."""
    actor_lr: Positive | None = None
    """The actor's learning rate. By default, `learning_rate`."""
    critic_lr: Positive | None = None
    """The critics' learning rate. By default, `learning_rate`."""

    def _unused(self) -> dict[str, str]:
        if self.actor_lr and self.critic_lr:
            return super()._unused() | {"learning_rate": "actor_lr and critic_lr are both set"}
        return super()._unused()

    def critic_sizes(self) -> tuple[int, ...]:
        return self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes


class ActorCriticNetworks(ActorAndCritics, Network, ContinuousActions):
    """What the built-in actors and critics read."""

    n_critics: ClassVar[int] = 2

    critic_activation: Annotated[Literal["relu", "elu"], IsName, SHAPING] = "relu"
    """The critics' activation: `relu`, or `elu`, which gives the actor smoother gradients."""
    initial_range: Annotated[tuple[tuple[Share, Share], ...] | None, SHAPING] = None
    """The part of -1 to 1 that each action starts in. `init_from` sets it after narrow logs."""

    def _unused(self) -> dict[str, str]:
        unset = {"initial_range": "it is null"} if self.initial_range is None else {}
        return super()._unused() | unset

    def _check(self) -> None:
        super()._check()
        if any(low >= high for low, high in self.initial_range or ()):
            raise self.error("initial_range", "needs each low end below its high end.")
        if self.residual and len(self.critic_sizes()) < 2:
            raise self.error("residual", "needs two or more critic_hidden_sizes.")

    def _hidden_layers(self) -> tuple[int, ...]:
        return self.hidden_sizes + self.critic_sizes()
