"""The environments that a run has open."""

import contextlib
import weakref

import gymnasium

from rl_training.envs.actions import Actions, actions_for
from rl_training.envs.making import EnvMaker
from rl_training.envs.observations import Observations, observations_for
from rl_training.errors import InputError


def _close_all(envs: list[gymnasium.Env]) -> None:
    while envs:
        with contextlib.suppress(Exception):  # it may be the broken one that stopped the run
            envs.pop().close()


class Environments:
    """Makes environments that are distinct and have the agent's spaces, and closes them."""

    def __init__(self, training: EnvMaker, evaluation: EnvMaker) -> None:
        self._makers = {"training": training, "evaluation": evaluation}
        self._open: list[gymnasium.Env] = []
        self._spare: gymnasium.Env | None = None
        self.spaces: tuple[Observations, Actions]
        weakref.finalize(self, _close_all, self._open)

    def _new(self, role: str) -> gymnasium.Env:
        maker = self._makers[role]
        return maker(remote=role == "training" and maker.config.subprocess_envs)

    def discover_spaces(self) -> None:
        """Take the spaces from the first training environment."""
        self._spare = env = self._new("training")
        self._open.append(env)
        self.spaces = observations_for(env.observation_space), actions_for(env.action_space)

    def make(self, role: str) -> gymnasium.Env:
        if role == "training" and self._spare is not None:
            env, self._spare = self._spare, None
            return env
        env = self._new(role)
        if any(env.unwrapped is other.unwrapped for other in self._open):
            raise InputError(
                "The env function returned the same environment twice, so episodes would disturb "
                "each other. Make a new one on each call, or use num_envs=1 and eval_interval=0."
            )
        self._open.append(env)
        found = observations_for(env.observation_space), actions_for(env.action_space)
        for what, ours, theirs in zip(("observations", "actions"), self.spaces, found, strict=True):
            if ours.describe() != theirs.describe():
                self.close(env)
                raise InputError(
                    f"The {role} environment has {what} {theirs.describe()}, "
                    f"but the model has {ours.describe()}."
                )
        return env

    def close(self, env: gymnasium.Env | None) -> None:
        if env is not None:
            self._open[:] = [other for other in self._open if other is not env]
            _close_all([env])

    def close_all(self) -> None:
        self._spare = None
        _close_all(self._open)
