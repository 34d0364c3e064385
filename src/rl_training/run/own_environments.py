"""The environment functions that a run was given, and those that its scores come from."""

from rl_training.config.train import TrainConfig
from rl_training.envs.identity import identity
from rl_training.envs.making import EnvFactory

Identities = dict[str, str | None]


class OwnEnvironments:
    def __init__(self, env: EnvFactory | None, eval_env: EnvFactory | None) -> None:
        self.factories = env, eval_env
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

    def substitution(self, config: TrainConfig, training: bool) -> str | None:
        """Says, once, if another environment takes the place of one that was not given again."""
        recorded, given = self.recorded or {}, self._given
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
