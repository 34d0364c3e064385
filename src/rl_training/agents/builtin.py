"""The step-wise agents of the built-in algorithms: one agent behind fixed signatures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, cast

import gymnasium
import numpy as np

from rl_training.agents.agent import Agent
from rl_training.agents.parts import Parts
from rl_training.agents.saving import saved_options, saved_spec
from rl_training.algorithms import TD3Settings
from rl_training.algorithms.registry import AlgorithmSpec, get_algorithm_spec
from rl_training.config.fields import positive_count
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.errors import ConfigError
from rl_training.spaces.actions import Actions
from rl_training.spaces.leaves import leaf_for_shape
from rl_training.spaces.observations import Observations, observations_for
from rl_training.spaces.plain_actions import BoxActions, DiscreteActions
from rl_training.spaces.values import as_numbers
from rl_training.storage.file import Checkpoint

Shape = int | Sequence[int] | gymnasium.Space
_OPTIONS = ("seed", "device", "backend", "precision", "threads", "autoreset")
_CLASSES: dict[type, type[Agent]] = {}  # by their algorithms' settings
Initialiser = TypeVar("Initialiser", bound=Callable[..., None])


def _observations(shape: Any, name: str, actions: Actions, settings: Settings) -> Observations:
    obey_mask = getattr(settings, "obey_mask", None)
    if isinstance(shape, gymnasium.Space):
        return observations_for(shape, actions, getattr(settings, "encoder", "auto"), obey_mask)
    if obey_mask:
        raise settings.error("obey_mask", f"needs the Dict space as {name}.")
    sides = shape if isinstance(shape, Sequence) and not isinstance(shape, str) else [shape]
    return Observations({(): leaf_for_shape(tuple(positive_count(side, name) for side in sides))})


class _NamedAgent(Agent):
    """An agent of one built-in algorithm."""

    _spec: ClassVar[AlgorithmSpec]

    def __init_subclass__(cls, algo: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if algo:
            cls._spec = get_algorithm_spec(algo)
            _CLASSES[cls._spec.settings] = cls

    def _create(self, settings: Settings, shape: Shape, actions: Actions, *options: Any) -> None:
        name = "state_dim" if actions.continuous else "state_shape"
        observations = _observations(shape, name, actions, settings)
        spec, scheduled = self._spec, settings.scheduled_for(None)
        chosen = AgentOptions(**dict(zip(_OPTIONS, options, strict=True)))
        super().__init__(Parts(spec, scheduled, chosen, observations, actions))
        self.executor.require_supported()
        self.replay.open()  # one that cannot fit in memory is refused now


class _DiscreteAgent(_NamedAgent):
    def __init__(
        self,
        state_shape: Shape,
        num_actions: int,
        *,
        seed: int | None = None,
        device: Any = None,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        autoreset: str = "next_step",
        **settings: Any,
    ) -> None:
        own = self._spec.settings(**settings)
        actions = DiscreteActions(positive_count(num_actions, "num_actions"))
        options = seed, device, backend, precision, threads, autoreset
        self._create(own, state_shape, actions, *options)


class _ContinuousAgent(_NamedAgent):
    def __init__(
        self,
        state_dim: Shape,
        action_dim: int,
        *,
        action_low: Any = None,
        action_high: Any = None,
        seed: int | None = None,
        device: Any = None,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        autoreset: str = "next_step",
        **settings: Any,
    ) -> None:
        own = self._spec.settings(**settings)
        actions = _box(action_dim, action_low, action_high)
        options = seed, device, backend, precision, threads, autoreset
        self._create(own, state_dim, actions, *options)


class DQNAgent(_DiscreteAgent, algo="dqn"):
    """Step-wise DQN. `settings` are the `algo_kwargs` of `dqn`, `n_step` among them.

    `state_shape` may be a Gymnasium space. A bare shape of an image means pixels from 0 to 255.
    """


class C51Agent(_DiscreteAgent, algo="c51"):
    """Step-wise C51. `settings` are the `algo_kwargs` of `c51`, Rainbow's among them."""


class QRDQNAgent(_DiscreteAgent, algo="qr_dqn"):
    """Step-wise QR-DQN. `settings` are the `algo_kwargs` of `qr_dqn`."""


class IQNAgent(_DiscreteAgent, algo="iqn"):
    """Step-wise IQN. `settings` are the `algo_kwargs` of `iqn`."""


class DDPGAgent(_ContinuousAgent, algo="ddpg"):
    """Step-wise DDPG. Bounds are as for `TD3Agent`, and `settings` are `ddpg`'s `algo_kwargs`."""


class SACAgent(_ContinuousAgent, algo="sac"):
    """Step-wise SAC. Bounds are as for `TD3Agent`, and `settings` are `sac`'s `algo_kwargs`."""


class TD7Agent(_ContinuousAgent, algo="td7"):
    """Step-wise TD7. Bounds are as for `TD3Agent`, and `settings` are `td7`'s `algo_kwargs`."""


class TD3BCAgent(_ContinuousAgent, algo="td3_bc"):
    """Step-wise TD3+BC. Give it logs with `add_transitions`, and then call `update`."""


class IQLAgent(_ContinuousAgent, algo="iql"):
    """Step-wise IQL. Give it logs with `add_transitions`, and then call `update`."""


# `TD3Agent`'s arguments that have another name under `algo_kwargs`.
_TD3_NAMES = {
    "policy_net_architecture": "hidden_sizes",
    "q_net_architecture": "critic_hidden_sizes",
    "discount": "gamma",
    "update_frequency": "train_frequency",
    "buffer_size": "buffer_capacity",
    "mini_batch_size": "batch_size",
    "update_start_size": "learning_starts",
}
_TD3_ARGUMENTS = [*_TD3_NAMES, "actor_lr", "critic_lr", "tau", "noise_std", "policy_delay"]
_TD3_ARGUMENTS += ["target_noise_std", "target_noise_clip"]
# What each of `algo_kwargs` sets, in terms of those arguments.
_TD3_ALIASES = {setting: (argument,) for argument, setting in _TD3_NAMES.items()} | {
    "hidden_sizes": ("policy_net_architecture", "q_net_architecture"),
    "learning_rate": ("actor_lr", "critic_lr"),
}


def _noting_named_arguments(init: Initialiser) -> Initialiser:
    """Set `self._named`, which tells an argument that was passed from one left at its default."""

    @functools.wraps(init)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        self._named = {*init.__code__.co_varnames[1 : len(args) + 1], *kwargs}
        init(self, *args, **kwargs)

    return cast(Initialiser, noting)


class TD3Agent(_NamedAgent, algo="td3"):
    """Step-wise TD3, with the arguments of RLForge's class of the same name.

    Bounds are scalars or array-likes, and default to -1 and 1. `noise_std`, `target_noise_std`
    and `target_noise_clip` are in units of half the action range. One update is due every
    `update_frequency` steps, summed over all environments; with `None`, only `update` learns.
    `settings` are further `algo_kwargs` of `td3`, such as `n_step`.
    """

    _named: set[str]

    @_noting_named_arguments
    def __init__(
        self,
        state_dim: Shape,
        action_dim: int,
        policy_net_architecture: Sequence[int] = (256, 256),
        q_net_architecture: Sequence[int] = (256, 256),
        actor_lr: float = 1e-4,
        critic_lr: float = 1e-3,
        discount: float = 0.99,
        tau: float = 0.005,
        update_frequency: int | None = 1,
        buffer_size: int = 1_000_000,
        mini_batch_size: int = 256,
        update_start_size: int = 256,
        action_low: Any = None,
        action_high: Any = None,
        noise_std: float = 0.1,
        policy_delay: int = 2,
        target_noise_std: float = 0.2,
        target_noise_clip: float = 0.5,
        device: Any = None,
        *,
        seed: int | None = None,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        autoreset: str = "next_step",
        **settings: Any,
    ) -> None:
        given = locals()
        own = _td3_settings({name: given[name] for name in _TD3_ARGUMENTS}, self._named, settings)
        actions = _box(action_dim, action_low, action_high)
        options = seed, device, backend, precision, threads, autoreset
        self._create(own, state_dim, actions, *options)


def _box(action_dim: int, low: Any, high: Any) -> BoxActions:
    size = positive_count(action_dim, "action_dim")
    return BoxActions(_bound(low, -1, size, "action_low"), _bound(high, 1, size, "action_high"))


def _bound(value: Any, default: float, size: int, name: str) -> np.ndarray:
    array = as_numbers(default if value is None else value, name)
    if array.shape not in ((), (1,), (size,)):
        raise ConfigError(f"{name} has shape {array.shape}, but must be a scalar or ({size},).")
    return np.broadcast_to(array, size)


def _td3_settings(arguments: dict[str, Any], named: set[str], extra: dict[str, Any]) -> TD3Settings:
    spelled = {argument: argument for argument in arguments}  # the caller's word for each
    extra = dict(extra)
    for setting, targets in reversed(_TD3_ALIASES.items()):
        for argument in targets if setting in extra else ():
            if argument in named:
                raise ConfigError(f"{setting} and {argument} name the same thing. Give only one.")
            if spelled[argument] == argument:
                arguments[argument], spelled[argument] = extra[setting], setting
        extra.pop(setting, None)
    try:
        return TD3Settings(**{_TD3_NAMES.get(k, k): v for k, v in arguments.items()}, **extra)
    except ConfigError as error:
        words = {_TD3_NAMES.get(argument, argument): word for argument, word in spelled.items()}
        key = error.key[-1]
        raise ConfigError(str(error).replace(".".join(error.key), words.get(key, key), 1)) from None


def agent_with(parts: Parts) -> Agent:
    """Of the class of the built-in algorithm whose settings it has, or has derived its own from."""
    kinds = (_CLASSES[kind] for kind in type(parts.settings).__mro__ if kind in _CLASSES)
    return next(kinds, Agent).of(parts)


def restored_agent(checkpoint: Checkpoint, **choices: Any) -> Agent:
    """The saved agent. It runs as it did, but for the `choices` that `load` takes."""
    spec, options = saved_spec(checkpoint), saved_options(checkpoint, choices)
    return agent_with(Parts.restored(checkpoint.tree["agent"], checkpoint.path, spec, options))
