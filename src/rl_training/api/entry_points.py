"""`load`, and an algorithm's `train_fn`, `evaluate_fn` and `predict_fn` unless it has its own."""

from pathlib import Path
from typing import Any

from rl_training.agents.builtin import restored_agent
from rl_training.agents.saving import FilePath
from rl_training.api.managed import ManagedAlgorithm
from rl_training.config.train import TrainConfig
from rl_training.envs.factory import EnvFactory
from rl_training.errors import InputError
from rl_training.run.folder import TrainResult, best_checkpoint
from rl_training.storage.file import read_checkpoint


def load(
    path: FilePath,
    *,
    env: EnvFactory | None = None,
    eval_env: EnvFactory | None = None,
    device: str | None = None,
    backend: str | None = None,
    precision: str | None = None,
    threads: int | str | None = None,
) -> Any:
    """Open what was saved, ready to continue bit for bit. No code in the file is run.

    Args:
        path: A checkpoint, or a run folder. A folder's model acts as its best checkpoint until
            it learns again, and learns on from its latest one.
        env: The run's `env` function, which a file cannot hold.
        eval_env: The same for its `eval_env`.
        device: In place of the saved one.
        backend: In place of the saved one.
        precision: In place of the one that it was trained in.
        threads: In place of the saved count, or `"auto"`. On `fused`, results stay the same.

    Returns:
        A `ManagedAlgorithm`, or the step-wise agent if that is what the file holds.

    Examples:
        >>> rl_training.load("runs/my-run", threads=4).learn(200_000)
    """
    choices: dict[str, Any] = {"device": device, "backend": backend, "threads": threads}
    choices["precision"] = precision
    if not Path(path).is_dir() and "run" not in (checkpoint := read_checkpoint(Path(path))).tree:
        if env is not None or eval_env is not None:
            raise InputError(f"{path} holds a step-wise agent, which takes no environment.")
        return restored_agent(checkpoint, **choices)
    return ManagedAlgorithm.load(path, env=env, eval_env=eval_env, **choices)


def train(config: TrainConfig) -> TrainResult:
    with ManagedAlgorithm(config) as model:
        return model.learn()


def evaluate(checkpoint: FilePath, num_episodes: int | None = None) -> dict[str, float]:
    with ManagedAlgorithm.load(best_checkpoint(checkpoint)) as model:
        return model.evaluate(num_episodes=num_episodes)


def predict(checkpoint: FilePath, obs: Any) -> Any:
    return ManagedAlgorithm.load(best_checkpoint(checkpoint)).predict(obs)
