"""Change an algorithm's loss. Run this file, or in this folder:

rl-training train huber_dqn CartPole-v1 --import huber_dqn
"""

import argparse

from torch import Tensor, nn

from rl_training import ManagedAlgorithm
from rl_training.experiment.registry import get_algorithm_spec, register_algorithm


def huber_loss(q: Tensor, rewards: Tensor, discounts: Tensor, next_q: Tensor) -> Tensor:
    """It has the signature of `rl_training.algorithms.dqn_loss`, and one loss per sample."""
    return nn.functional.huber_loss(q, rewards + discounts * next_q, reduction="none")


register_algorithm(get_algorithm_spec("n_step_dqn").derive("huber_dqn", loss_fn=huber_loss))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train n-step DQN with the Huber loss.")
    parser.add_argument("--total-timesteps", type=int, default=20_000)
    model = ManagedAlgorithm(algo="huber_dqn", env_id="CartPole-v1", **vars(parser.parse_args()))
    print(model.learn().metrics)
