"""The speed workloads. Every library gets the same networks, batch, update ratio and warm-up."""

from dataclasses import dataclass

LEARNING_STARTS = 500
LEARNING_RATE = 1e-3
GAMMA = 0.99
EPSILON = 0.05
TARGET_INTERVAL = 500
MAX_GRAD_NORM = 10.0  # DQN only: SB3 always clips it


@dataclass(frozen=True)
class Workload:
    title: str
    algo: str
    env_id: str
    hidden_sizes: tuple[int, ...]
    batch_size: int
    peers: tuple[str, ...]
    n_step: int = 1
    buffer_capacity: int = 100_000


WORKLOADS = {
    "A": Workload("small DQN", "dqn", "CartPole-v1", (64, 64), 64, ("sb3",)),
    "B": Workload("small C51", "c51", "CartPole-v1", (64, 64), 64, ("tianshou",), n_step=3),
    "C": Workload("small TD3", "td3", "Pendulum-v1", (64, 64), 100, ("sb3",)),
    "D": Workload("large TD3", "td3", "HalfCheetah-v5", (256, 256), 256, ("sb3",)),
}
