"""What an algorithm's `train_fn`, `evaluate_fn` and `predict_fn` do unless it brings its own."""

from typing import Any

from rl_training.agents.saving import FilePath
from rl_training.api.managed import ManagedAlgorithm
from rl_training.config.train import TrainConfig
from rl_training.run.folder import best_checkpoint
from rl_training.run.training import TrainResult


def train(config: TrainConfig) -> TrainResult:
    with ManagedAlgorithm(config) as model:
        return model.learn()


def evaluate(checkpoint: FilePath, num_episodes: int | None) -> dict[str, float]:
    with ManagedAlgorithm.load(best_checkpoint(checkpoint)) as model:
        return model.evaluate(num_episodes=num_episodes)


def predict(checkpoint: FilePath, obs: Any) -> Any:
    return ManagedAlgorithm.load(best_checkpoint(checkpoint)).predict(obs)
