"""The environments that a run has open."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions, actions_for
from rl_training.envs.making import AnyEnv, EnvFactory, EnvMaker, spaces_of, time_limit
from rl_training.envs.observations import Observations, observations_for, space_in
from rl_training.envs.remote import RemoteEnv, SubprocessEnv
from rl_training.errors import InputError

Remote = Callable[[Callable[[], Any]], RemoteEnv]  # starts an environment in another process


def _close_all(envs: list[AnyEnv]) -> None:
    while envs:
        with contextlib.suppress(Exception):  # it may be the broken one that stopped the run
            envs.pop().close()


def _spaces(env: AnyEnv, config: TrainConfig) -> tuple[Observations, Actions]:
    if isinstance(env, RemoteEnv):
        env.wait_until_made()
    observation_space, action_space = spaces_of(env)
    actions, encoder = actions_for(action_space), config.algo_kwargs.get("encoder", "auto")
    return observations_for(observation_space, actions, encoder), actions


class Environments:
    """Makes environments that are distinct and have the agent's spaces, and closes them."""

    def __init__(
        self,
        config: TrainConfig,
        env: EnvFactory | None,
        eval_env: EnvFactory | None,
        cluster: Remote | None,
    ) -> None:
        if cluster is not None and config.vectorized:
            raise config.error(
                "vectorized", "cannot be used with --ray, which steps each copy apart."
            )
        self._training = EnvMaker(config, env)
        self._evaluation = self._training if eval_env is None else EnvMaker(config, eval_env, True)
        self._remote = cluster or (SubprocessEnv if config.subprocess_envs else None)
        self._open: list[AnyEnv] = []
        self._spares: list[AnyEnv] = []
        self.config = config
        self.can_train = env is not None or config.env_id is not None
        self.can_evaluate = self.can_train or eval_env is not None
        self.spaces: tuple[Observations, Actions]
        self.time_limit: int | None = None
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
        if not self.can_train:
            env = self._keep(self._evaluation())
            self.spaces, self.time_limit = _spaces(env, self.config), time_limit(env)
            self.close(env)
            return
        self._spares = [env := self._new_for_training()]
        self.spaces, config = _spaces(env, self.config), self.config
        self.time_limit = env.time_limit if isinstance(env, RemoteEnv) else time_limit(env)
        if isinstance(env, VectorEnv) and config.num_envs in (1, env.num_envs):
            self.config = config.replace(vectorized=True, num_envs=int(env.num_envs))
        self._require_fit(env, "training")

    def for_goals(self) -> Any:
        """One in this process, for its `compute_reward`."""
        local = next((env for env in self._open if not isinstance(env, RemoteEnv)), None)
        env = local or self._keep(self._training() if self.can_train else self._evaluation())
        return getattr(env.unwrapped, "envs", [env])[0] if isinstance(env, VectorEnv) else env

    def _require_fit(self, env: AnyEnv, role: str) -> None:
        described = (
            (space_in(observations.describe()), actions.describe())
            for observations, actions in (self.spaces, _spaces(env, self.config))
        )
        for what, ours, theirs in zip(("observations", "actions"), *described, strict=True):
            if ours != theirs:
                raise InputError(
                    f"The {role} environment has {what} {theirs}, but the model has {ours}."
                )
        config, copies = self.config, env.num_envs if isinstance(env, VectorEnv) else None
        if role == "training" and copies != (config.num_envs if config.vectorized else None):
            given = f"a vector environment of {copies}" if copies else "a single environment"
            raise InputError(
                f"env= gives {given}, but the run has vectorized: {str(config.vectorized).lower()} "
                f"and num_envs: {config.num_envs}."
            )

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
