"""The environments that a run has open."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from gymnasium import Space
from gymnasium.vector import VectorEnv

from rl_training.algorithms.registry import get_algorithm_spec, list_algorithms
from rl_training.config.conventions import CURRENT, Conventions
from rl_training.config.train import TrainConfig
from rl_training.envs.factory import AnyEnv, EnvFactory, EnvMaker, surface_of
from rl_training.envs.identity import identity
from rl_training.envs.layers import spaces_of
from rl_training.envs.remote import RemoteEnv, SubprocessEnv
from rl_training.envs.tensor_batch import why_not_batched
from rl_training.envs.vector import autoreset_mode
from rl_training.envs.wrapping import Surface, Wrapping
from rl_training.errors import InputError
from rl_training.spaces.actions import Actions, actions_for
from rl_training.spaces.observations import Observations, observations_for, space_in

Remote = Callable[[Callable[[], Any]], RemoteEnv]  # starts an environment in another process
Identities = dict[str, str | None]


def _close_all(envs: list[AnyEnv]) -> None:
    while envs:
        with contextlib.suppress(Exception):  # it may be the broken one that stopped the run
            envs.pop().close()


def _surface(env: AnyEnv) -> Surface:
    if isinstance(env, RemoteEnv):
        env.wait_until_made()
        return env.surface
    return surface_of(env)


def supported_spaces(env: AnyEnv, continuous: bool | None = None) -> tuple[Observations, Actions]:
    observations, actions = _surface(env).spaces if isinstance(env, RemoteEnv) else spaces_of(env)
    return observations_for(observations), actions_for(actions, continuous)


def is_continuous(algo: str) -> bool | None:
    """Whether an algorithm takes continuous actions, if it is one that is known."""
    return get_algorithm_spec(algo).settings.continuous if algo in list_algorithms() else None


def spaces_for(spaces: tuple[Space, Space], config: TrainConfig) -> tuple[Observations, Actions]:
    actions, keys = actions_for(spaces[1], is_continuous(config.algo)), config.algo_kwargs
    choices = keys.get("encoder", "auto"), keys.get("obey_mask")
    return observations_for(spaces[0], actions, *choices), actions


class OwnEnvironments:
    """The environment functions that a run was given, and those that its scores come from."""

    def __init__(
        self, config: TrainConfig, env: EnvFactory | None, eval_env: EnvFactory | None
    ) -> None:
        self._config, self.factories = config, (env, eval_env)
        self._given: Identities = {"env": identity(env), "eval_env": identity(eval_env)}
        self.recorded: Identities | None = self._given  # None for a file that does not say
        self._said = False

    def restore(self, recorded: Identities | None) -> None:
        self.recorded = recorded and {
            key: None if recorded[key] is None else str(recorded[key]) for key in self._given
        }

    def record(self) -> None:
        self.recorded = self._given

    def may_differ(self) -> bool:
        if self.recorded is None:
            return any(self._given.values())
        return self.recorded != self._given

    def substitution(self, training: bool) -> str | None:
        """Says, once, if another environment takes the place of one that was not given again."""
        config, recorded, given = self._config, self.recorded or {}, self._given
        scoring = bool(config.eval_interval) or not training
        substitute = "env=" if given["env"] else config.env_id
        needed = ["eval_env"] * scoring + ["env"] * (training or not given["eval_env"])
        for key in needed if substitute and not self._said else ():
            if (name := recorded.get(key)) and not given[key] and name != given["env"]:
                self._said = True
                return (
                    f"This run was given {key}={name.partition('#')[0]}, which a file cannot hold, "
                    f"so {substitute} is used in its place, and scores may be of another task. "
                    f"To use the same one, pass {key}= to rl_training.load."
                )
        return None


class Environments:
    """Makes environments that are distinct and have the agent's spaces, and closes them."""

    def __init__(
        self,
        config: TrainConfig,
        env: EnvFactory | None,
        eval_env: EnvFactory | None,
        cluster: Remote | None,
        conventions: Conventions = CURRENT,
    ) -> None:
        if cluster is not None and config.vectorized:
            problem = "cannot be used with --ray, which steps each copy apart."
            raise config.error("vectorized", problem)
        self.conventions, self.own = conventions, OwnEnvironments(config, env, eval_env)
        self._evaluation = self._training = EnvMaker(config, env, False, conventions)
        if eval_env is not None:
            self._evaluation = EnvMaker(config, eval_env, True, conventions)
        self._remote = cluster or (SubprocessEnv if config.subprocess_envs else None)
        self._open: list[AnyEnv] = []
        self._spares: list[AnyEnv] = []
        self.config = config
        self.can_train = env is not None or config.env_id is not None
        self.can_evaluate = self.can_train or eval_env is not None
        self.spaces: tuple[Observations, Actions]
        self.time_limit: int | None = None
        self.wrapping: Wrapping | None = Wrapping()  # None for a file that does not record it
        self.surface: Surface | None = None  # once it has been discovered
        weakref.finalize(self, _close_all, self._open)

    def _advice_for_one_environment(self) -> str:
        config = self.config
        changes = ["num_envs=1"] * (config.num_envs > 1 and not config.vectorized)
        changes += ["eval_interval=0"] * (config.eval_interval > 0)
        if changes:
            return f"use {' and '.join(changes)}"
        return "call model.close() between learn and evaluate, so that they take turns"

    def _keep(self, env: AnyEnv) -> AnyEnv:
        if any(env.unwrapped is other.unwrapped for other in self._open):
            raise InputError(
                "The env function returned the same environment twice, so episodes would disturb "
                f"each other. Make a new one on each call, or {self._advice_for_one_environment()}."
            )
        self._open.append(env)
        return env

    def _new_for_training(self) -> AnyEnv:
        make = self._training.function(training=True)
        return self._keep(make() if self._remote is None else self._remote(make))

    def discover(self) -> None:
        """Take the spaces from the first training environment, and a vector one's size."""
        env = self._new_for_training() if self.can_train else self._keep(self._evaluation())
        self.surface = surface = _surface(env)
        self.spaces, config = spaces_for(surface.spaces, self.config), self.config
        self.time_limit, self.wrapping = surface.time_limit, surface.wrapping
        if not self.can_train:
            self.close(env)
            return
        self._spares = [env]
        if isinstance(env, VectorEnv) and config.num_envs in (1, env.num_envs):
            self.config = config.replace(vectorized=True, num_envs=int(env.num_envs))
        self._require_fit(env, "training")

    def for_goals(self) -> Any:
        """One in this process, for its `compute_reward`."""
        local = next((env for env in self._open if not isinstance(env, RemoteEnv)), None)
        return local or self._keep(self._training() if self.can_train else self._evaluation())

    def unwrapped(self, without: tuple[type, ...]) -> AnyEnv:
        """One for evaluation, without the config's wrappers of these kinds."""
        return self._keep(dataclasses.replace(self._evaluation, without=without)())

    def _require_fit(self, env: AnyEnv, role: str) -> None:
        observations, actions = self.spaces
        its_observations, its_actions = supported_spaces(env, actions.continuous)
        ours, theirs = space_in(observations.describe()), space_in(its_observations.describe())
        if ours != theirs:
            problem = f"The {role} environment has observations {theirs}, but the model has {ours}."
            raise InputError(problem)
        if actions.describe() != its_actions.describe():
            raise InputError(
                f"The {role} environment has actions {its_actions.describe()}, but the model has "
                f"{actions.describe()}."
            )
        if self.wrapping and (difference := _surface(env).wrapping.difference(self.wrapping)):
            raise InputError(
                f"The {role} environment does not give the model the inputs that it learned on. "
                f"It has {difference}."
            )
        config, copies = self.config, env.num_envs if isinstance(env, VectorEnv) else None
        if role == "training" and copies != (config.num_envs if config.vectorized else None):
            given = f"a vector environment of {copies}" if copies else "a single environment"
            raise InputError(
                f"env= gives {given}, but the run has vectorized: {str(config.vectorized).lower()} "
                f"and num_envs: {config.num_envs}."
            )
        if isinstance(env, VectorEnv):
            autoreset_mode(env, self.conventions)

    def _checked(self, make: Callable[[], AnyEnv], count: int, role: str) -> list[AnyEnv]:
        """All are started before any is waited for."""
        envs: list[AnyEnv] = []
        try:
            envs.extend(make() for _ in range(count))
            for env in envs:
                self._require_fit(env, role)
        except BaseException:
            for env in envs:
                self.close(env)
            raise
        return envs

    def why_not_batched(self) -> str | None:
        """Why the training environments are not a `TensorEnv`'s copies in one batch."""
        if self._remote is not None:
            return "it is in another process"
        if self.config.vectorized:
            return "it is a vector environment"
        self._spares = self._spares or [self._new_for_training()]
        return why_not_batched(self._spares[-1])

    def for_training(self, count: int) -> list[AnyEnv]:
        def make() -> AnyEnv:
            return self._spares.pop() if self._spares else self._new_for_training()

        return self._checked(make, count, "training")

    def for_evaluation(self) -> AnyEnv:
        return self._checked(lambda: self._keep(self._evaluation()), 1, "evaluation")[0]

    def close(self, env: AnyEnv | None) -> None:
        if env is not None:
            self._open[:] = [other for other in self._open if other is not env]
            _close_all([env])

    def close_all(self) -> None:
        self._spares = []
        _close_all(self._open)
