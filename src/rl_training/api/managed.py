"""A class for each registered algorithm, and `load`."""

from pathlib import Path
from typing import Any, TypeVar

from rl_training.agents.builtin import agent_class_for
from rl_training.agents.saving import FilePath, saved_options
from rl_training.config.train import TrainConfig
from rl_training.envs.making import EnvFactory
from rl_training.errors import CheckpointError, ConfigError, InputError
from rl_training.experiment.model import Model, open_run
from rl_training.experiment.opening import spec_of
from rl_training.runtime.run import Run
from rl_training.storage.file import read_checkpoint

Self = TypeVar("Self", bound="ManagedAlgorithm")


class ManagedAlgorithm(Model):
    """A run of the algorithm `algo_name`. This class itself takes any registered algorithm.

    Pass a `TrainConfig`, its fields as keywords, or both. `env` is a function that returns a new
    environment, in place of `env_id`, and `eval_env` is another for evaluation.
    """

    algo_name: str = ""

    def __init__(
        self,
        config: TrainConfig | None = None,
        *,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        **fields: Any,
    ) -> None:
        if config is None:
            if self.algo_name:
                fields.setdefault("algo", self.algo_name)
            config = TrainConfig(**fields)
        elif isinstance(config, TrainConfig):
            config = config.replace(**fields)
        else:
            raise InputError(
                f"The first argument is a TrainConfig, not {config!r}. Pass its fields by name, "
                "as in env_id='CartPole-v1', or read a file with TrainConfig.from_file(path)."
            )
        if self.algo_name not in ("", config.algo):
            raise ConfigError(
                f"{type(self).__name__} runs {self.algo_name}, but the config's algo is "
                f"{config.algo}. Use {_class_for(config.algo).__name__}."
            )
        super().__init__(config, env, eval_env)
        self.algo_name = config.algo

    @classmethod
    def _around(cls: type[Self], run: Run) -> Self:
        model = super()._around(run)
        model.algo_name = run.config.algo
        return model

    @classmethod
    def load(
        cls: type[Self],
        path: FilePath,
        *,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        device: str | None = None,
        backend: str | None = None,
    ) -> Self:
        """The model in a checkpoint, or at a run folder's latest one. No code in it is run."""
        run = open_run(path, env=env, eval_env=eval_env, device=device, backend=backend)
        if cls is ManagedAlgorithm:
            return _class_for(run.config.algo)._around(run)  # type: ignore[return-value]
        if cls.algo_name not in ("", run.config.algo):
            raise CheckpointError(
                f"{path} holds a {run.config.algo} run, not {cls.algo_name}. Use rl_training.load."
            )
        return cls._around(run)


class DQN(ManagedAlgorithm):
    """Deep Q-learning, for discrete actions."""

    algo_name = "dqn"


class NStepDQN(ManagedAlgorithm):
    """DQN with 3-step returns by default."""

    algo_name = "n_step_dqn"


class C51(ManagedAlgorithm):
    """Categorical DQN. Set `v_min` and `v_max` to cover the task's discounted returns."""

    algo_name = "c51"


class Rainbow(ManagedAlgorithm):
    """C51 with prioritized replay, a dueling head, noisy layers, double and 3-step returns."""

    algo_name = "rainbow"


class QRDQN(ManagedAlgorithm):
    """Quantile regression DQN, which learns return distributions and needs no range for them."""

    algo_name = "qr_dqn"


class TD3(ManagedAlgorithm):
    """Twin delayed deterministic policy gradient, for continuous actions."""

    algo_name = "td3"


class DDPG(ManagedAlgorithm):
    """Deep deterministic policy gradient, for continuous actions."""

    algo_name = "ddpg"


class SAC(ManagedAlgorithm):
    """Soft actor-critic with a learned temperature, for continuous actions."""

    algo_name = "sac"


def _class_for(algo: str) -> type[ManagedAlgorithm]:
    classes = (kind for kind in ManagedAlgorithm.__subclasses__() if kind.algo_name == algo)
    return next(classes, ManagedAlgorithm)


def load(
    path: FilePath,
    *,
    env: EnvFactory | None = None,
    eval_env: EnvFactory | None = None,
    device: str | None = None,
    backend: str | None = None,
) -> Any:
    """The model or the step-wise agent that was saved at `path`, ready to go on bit for bit."""
    if not Path(path).is_dir():
        checkpoint = read_checkpoint(Path(path))
        if "run" not in checkpoint.tree:
            if env is not None or eval_env is not None:
                raise InputError(f"{path} holds a step-wise agent, which takes no environment.")
            spec, options = spec_of(checkpoint), saved_options(checkpoint, device, backend)
            return agent_class_for(spec.settings)._restored(checkpoint, spec, options)
    return ManagedAlgorithm.load(path, env=env, eval_env=eval_env, device=device, backend=backend)
