"""The keys under `algo_kwargs` that the agent obeys. Intervals count environment steps.

Settings are composed of groups, which are mixins. Those that a learner reads are in groups.py.
"""

import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field

from rl_training.config.fields import (
    Count,
    FlagOrAuto,
    Fraction,
    IsName,
    IsWhole,
    NonNegative,
    Positive,
    PositiveCount,
    RealOrAuto,
    Section,
    positive_count,
)
from rl_training.errors import ConfigError, IgnoredKeyError, suggest

Self = TypeVar("Self", bound="Settings")

_STEP_WISE_SCHEDULE = 100_000  # a step-wise agent has no total to anneal over

_OTHER_LIBRARIES_NAMES = frozenset(
    ("lr", "discount", "epsilon", "exploration_rate", "buffer_size", "train_freq", "action_noise")
)

SHAPING = object()  # marks a setting that decides the shapes of the networks

Steps = Annotated[int, Field(ge=1, le=10_000), IsWhole]
Switch = Annotated[bool, SHAPING]


def _info_fields(value: Any) -> Any:
    keys = [value] if isinstance(value, str) else value
    if not (isinstance(keys, list | tuple | Mapping) and all(isinstance(k, str) for k in keys)):
        raise ValueError("is not a list of keys like [cost], or keys with sizes like {position: 3}")
    if len(keys) > 64 or len(set(keys)) < len(keys) or "" in keys:
        raise ValueError("must name at most 64 keys, each once")
    if not isinstance(keys, Mapping):
        return keys
    sizes = {k: positive_count(size, f"algo_kwargs.info_fields.{k}") for k, size in keys.items()}
    if max(sizes.values(), default=1) > 65_536:
        raise ValueError("has a size above 65,536")
    return sizes


class _Group(Section):
    prefix = ("algo_kwargs",)

    def _unused(self) -> dict[str, str]:
        """The keys that have no effect beside the others, each with the reason."""
        return {}

    def _check(self) -> None:
        for name, reason in self._unused().items():
            if name in self.model_fields_set and getattr(self, name) is not None:
                error = self.error(name, f"would be ignored, because {reason}. Remove it.")
                raise IgnoredKeyError(str(error), error.key)


class Replay(_Group):
    """What replay stores, and how it is sampled."""

    gamma: Fraction = 0.99
    """The discount factor."""
    n_step: Steps = 1
    """The number of rewards summed in each target (n-step returns)."""
    n_step_start: Steps | None = None
    """A larger n to start with. It falls by one at a time until it reaches `n_step`."""
    n_step_interval: PositiveCount = 10_000
    """With `n_step_start`, the number of stored steps after which n falls by one."""
    batch_size: PositiveCount = 64
    """Transitions in each update. For a recurrent agent, it counts sequences."""
    buffer_capacity: PositiveCount = 100_000
    """The size of the replay buffer, in transitions."""
    info_fields: Annotated[tuple[str, ...] | dict[str, int], BeforeValidator(_info_fields)] = ()
    """Keys of `info` that replay keeps. A learner reads `batch.info[key]`. Arrays need a size."""
    hindsight: bool = False
    """Hindsight experience replay (HER), for tasks with goals."""
    hindsight_goals: Annotated[int, Field(ge=1, le=64), IsWhole] = 4
    """Relabelled copies of each step. Each one takes a place in the replay buffer."""
    prioritized: bool = False
    """Prioritized replay: transitions with a larger loss are sampled more often."""
    priority_alpha: Fraction = 0.3
    """The priority is the loss to this power. For a squared loss, 0.3 is the usual 0.6."""
    priority_beta: Fraction = 0.4
    """The initial exponent of the importance weights. It rises to 1 over `schedule_steps`."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if self.n_step_start is None:
            unused["n_step_interval"] = "n_step_start is not set"
        if not self.hindsight:
            unused["hindsight_goals"] = "hindsight is false"
        if not self.prioritized:
            unused |= dict.fromkeys(("priority_alpha", "priority_beta"), "prioritized is false")
        return unused

    def _check(self) -> None:
        super()._check()
        if self.n_step_start is not None and self.n_step_start <= self.n_step:
            problem = f"is out of range. It must be above n_step ({self.n_step})."
            raise self.error("n_step_start", problem)

    def info_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one step's value, for each key of `info_fields`."""
        fields = self.info_fields
        sizes = fields if isinstance(fields, dict) else dict.fromkeys(fields, 1)
        return {key: (size,) if size > 1 else () for key, size in sizes.items()}


class Optimizer(_Group):
    """When updates are made, and how Adam takes its steps."""

    learning_starts: Count = 1_000
    """Steps before the first update."""
    train_frequency: PositiveCount | None = 1
    """Steps between rounds of updates."""
    gradient_steps: PositiveCount = 1
    """Updates in each round."""
    learning_rate: Positive = 1e-3
    """Adam's learning rate."""
    lr_schedule: Annotated[Literal["constant", "linear"], IsName] = "constant"
    """`constant`, or `linear` to lower every learning rate over `schedule_steps`."""
    lr_final_fraction: Fraction = 0.1
    """The fraction of the learning rate that is left when the linear schedule ends."""
    adam_eps: Positive = 1e-8
    """Adam's epsilon, which is added to its denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, as in AdamW."""
    max_grad_norm: Positive | None = None
    """Clips each network's gradient to this norm."""
    weight_averaging: Annotated[Count, Field(le=100_000)] = 0
    """Evaluate with a moving average of the weights. This is its time constant, in updates."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if not self.train_frequency:
            unused["gradient_steps"] = "train_frequency is null"
        if self.lr_schedule == "constant":
            unused["lr_final_fraction"] = "lr_schedule is constant"
        return unused


class Scaling(_Group):
    """The units in which a learner sees features and rewards."""

    normalize_obs: Annotated[FlagOrAuto, SHAPING] = "auto"
    """Standardises features with running statistics. `auto` does so if far from unit size."""
    normalize_tails: Switch = False
    """Scales down heavy-tailed features, such as contact forces, so that spikes stay small."""
    normalize_reward: FlagOrAuto = "auto"
    """`true` scales returns into -5 to 5. `auto` rescales only very large or small rewards."""

    def _unused(self) -> dict[str, str]:
        if self.normalize_obs is True:
            return super()._unused()
        return super()._unused() | {"normalize_tails": "normalize_obs is false or auto"}


class Timing(_Group):
    """How far back the policy looks, and how often it decides."""

    history: Annotated[Count, Field(le=10_000), SHAPING] = 0
    """The policy also sees traces of its features and actions, back about this many steps."""
    action_repeat: Annotated[Steps, SHAPING] = 1
    """The policy decides once in this many steps. `gamma` and `n_step` then count decisions."""


class Settings(Timing, Scaling, Optimizer, Replay):
    """The keys that the agent obeys for any learner: replay, the optimizer, scaling and timing.

    Every other group extends this class. An algorithm's settings inherit from one group for its
    actions and from each group that its learner reads, and any other key is refused. Where the
    bases differ in a default, the first one decides.

    Examples:
        >>> class MySettings(DiscreteExploration, HiddenLayers, HardTargets):
        ...     sharpness: float = 5.0
    """

    continuous: ClassVar[bool]  # whether its actions are a Box, not Discrete
    title: ClassVar[str] = ""  # the algorithm's name in messages
    for_logs: ClassVar[bool] = False  # messages name these last, or only with a dataset

    noise_repeat: Steps = 1
    """Holds exploration noise for k steps, up to this many. The chance of k falls as 1/k²."""
    schedule_steps: PositiveCount | None = None
    """Steps in the learning rate and `priority_beta` schedules. By default, the whole run."""

    def _unused(self) -> dict[str, str]:
        if self.prioritized or self.lr_schedule == "linear":
            return super()._unused()
        reason = "prioritized is false and lr_schedule is constant"
        return super()._unused() | {"schedule_steps": reason}

    def _check(self) -> None:
        super()._check()
        if self.hindsight and self.action_repeat > 1:
            raise self.error("action_repeat", "cannot be used with hindsight.")

    def _advice_for(self, unknown_key: str) -> str:
        titles = {(kind.for_logs, kind.title) for kind in owners_of(unknown_key) if kind.title}
        owners = ", ".join(title for _, title in sorted(titles))
        known = f"It belongs to {owners}, not to this algorithm. " if owners else ""
        return known + suggest(unknown_key, type(self).model_fields)

    def scheduled_for(self: Self, total_timesteps: int | None) -> Self:
        """These settings with every schedule fixed in steps, for a run of this length."""
        if self.schedule_steps is None and "schedule_steps" not in self._unused():
            return self.replace(schedule_steps=total_timesteps or _STEP_WISE_SCHEDULE)
        return self

    def explorer(self) -> str:
        """The name of the way in which the agent explores. The group for the actions gives it."""
        raise NotImplementedError

    def follows_returns(self) -> bool:
        """Whether the learner needs the range of the returns that have been seen."""
        return self.normalize_reward is True

    def _progress_at(self, step: int) -> float:
        return min(1.0, step / (self.schedule_steps or _STEP_WISE_SCHEDULE))

    def lr_fraction_at(self, step: int) -> float:
        """The share of each learning rate that is left, on the linear schedule."""
        return 1 - (1 - self.lr_final_fraction) * self._progress_at(step)

    def beta_at(self, step: int) -> float:
        """The importance weights' exponent, which reaches 1 at `schedule_steps`."""
        return self.priority_beta + (1 - self.priority_beta) * self._progress_at(step)

    def fixed_names(self) -> frozenset[str]:
        """Attributes that people set on a model or an agent, in the hope of changing a setting."""
        return frozenset(type(self).model_fields) | _OTHER_LIBRARIES_NAMES

    def architecture(self) -> dict[str, Any]:
        """The settings that decide the shapes of the networks."""
        fields = type(self).model_fields
        return {name: getattr(self, name) for name in fields if SHAPING in fields[name].metadata}

    def active(self) -> dict[str, Any]:
        """Every key that has an effect, as JSON values that give these settings again."""
        empty = () if self.info_fields else ("info_fields",)
        return self.model_dump(mode="json", exclude={*self._unused(), *empty})


def _off_as_none(value: Any) -> Any:
    return None if str(value).lower() in ("false", "none") else value


class Memory(Settings):
    """A recurrent layer. Replay then gives sequences, and the learner sets `memory_size`."""

    recurrent: Annotated[
        Literal["lstm", "gru"] | None, IsName, BeforeValidator(_off_as_none), SHAPING
    ] = None
    """Adds a recurrent layer: `lstm` or `gru`."""
    sequence_length: Steps = 16
    """Steps in each sequence that a recurrent agent learns from."""
    burn_in: Annotated[int, Field(ge=0, le=10_000), IsWhole] = 8
    """Steps replayed before each sequence to refresh the hidden state, with no gradient."""

    def _unused(self) -> dict[str, str]:
        unused = super()._unused()
        if not self.recurrent:
            unused |= dict.fromkeys(("sequence_length", "burn_in"), "recurrent is not set")
        else:
            unused["n_step_start"] = "a recurrent agent's targets all have n_step rewards"
        return unused

    def _check(self) -> None:
        super()._check()
        if self.recurrent and self.hindsight:
            raise self.error("hindsight", "cannot be used with recurrent.")


class Atoms(Settings):
    """The support of a categorical value distribution."""

    n_atom: Annotated[int, Field(ge=2), IsWhole, SHAPING] = 51
    """The number of atoms in the return distribution."""
    v_min: RealOrAuto = "auto"
    """The lowest atom, in the environment's units. `auto` follows the returns seen so far."""
    v_max: RealOrAuto = "auto"
    """The highest atom, in the environment's units, or `auto`."""

    def follows_returns(self) -> bool:
        moves = "auto" in (self.v_min, self.v_max) and "v_min" not in self._unused()
        return super().follows_returns() or moves

    def _check(self) -> None:
        super()._check()
        if self.v_min != "auto" and self.v_max != "auto" and self.v_min >= self.v_max:
            name = "v_max" if "v_max" in self.model_fields_set else "v_min"
            raise self.error(
                name,
                f"is out of range: v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).",
            )


def fixed_setting(what: str) -> ConfigError:
    return ConfigError(
        f"Changing {what} would have no effect, because settings are fixed when a model or an "
        "agent is made. Start a run with the new settings and init_from, or copy the networks: "
        "new.networks[name].load_state_dict(old.networks[name].state_dict()) for each name."
    )


def owners_of(key: str) -> list[type[Settings]]:
    """The settings classes that have this key."""
    pkgutil.resolve_name("rl_training.algorithms.registry:built_in")()  # defines their classes
    kinds = [Settings]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind for kind in kinds if key in kind.model_fields]
