"""Finding out what a wrapper does, from a copy of it that cannot reach the environment."""

import copy
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv


class _StandIn(gymnasium.Env):
    """It has the spaces of `env`, and each reset gives `obs`."""

    obs: Any = None

    def __init__(self, env: Any) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        if isinstance(env, VectorEnv):
            self.num_envs = env.num_envs
            self.single_observation_space = env.single_observation_space

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return copy.deepcopy(self.obs), {}


def is_users_wrapper(layer: Any) -> bool:
    return not type(layer).__module__.startswith(("gymnasium.", "rl_training."))


def twin_of(layer: Any) -> Any:
    """It raises, now or when it is used, if the wrapper needs more than the spaces beneath it."""
    twin = copy.copy(layer)
    own = {name: x for name, x in vars(layer).items() if name not in ("step", "reset")}  # no taps
    twin.__dict__ = copy.deepcopy(own, {id(layer.env): _StandIn(layer.env), id(layer): twin})
    return twin


def samples_for(layer: Any, count: int) -> list[Any]:
    """Observations that the wrapper could be given."""
    (space := copy.deepcopy(layer.env.observation_space)).seed(0)
    return [space.sample() for _ in range(count)]


def first_observation(twin: Any, obs: Any) -> Any:
    """What it makes of an episode that begins with `obs`."""
    twin.env.obs = obs
    return copy.deepcopy(twin.reset()[0])
