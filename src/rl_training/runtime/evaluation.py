"""Greedy episodes in an environment, and with seeds, that training never sees."""

import gymnasium
import numpy as np

from rl_training.agents.core import Core
from rl_training.config.train import TrainConfig
from rl_training.envs.episode import EnvironmentFault, Episode
from rl_training.envs.making import time_limit
from rl_training.errors import TrainingError, warn
from rl_training.runtime.callbacks import Metrics
from rl_training.runtime.collector import TRAINING_SEEDS
from rl_training.runtime.environments import Environments
from rl_training.runtime.signals import Halt

DEFAULT_MAX_STEPS = 10_000  # for an environment that declares no time limit


def step_cap(config: TrainConfig, env: gymnasium.Env) -> int:
    """Where a greedy episode is cut if it has not ended."""
    return config.eval_max_steps or time_limit(env) or DEFAULT_MAX_STEPS


class Evaluator:
    def __init__(self, config: TrainConfig, environments: Environments) -> None:
        self._environments, self._config = environments, config
        self._episode = Episode(*environments.spaces, record=False)
        rng = np.random.default_rng([config.seed, 2])
        self._first_seed = int(rng.integers(TRAINING_SEEDS[0] // 4, TRAINING_SEEDS[0] // 2))
        self._warned = False

    def open(self) -> None:
        if self._episode.env is None:
            self._episode.env = self._environments.make("evaluation")

    def close(self) -> None:
        self._environments.close(self._episode.env)
        self._episode.env = None

    def __call__(self, core: Core, episodes: int, seed: int | None, halt: Halt) -> Metrics | None:
        """Episode k is reset with `seed + k`. None means that a signal cut the work short."""
        self.open()
        episode, returns = self._episode, []
        assert episode.env is not None
        cap = step_cap(self._config, episode.env)
        first_seed = self._first_seed if seed is None else seed
        for number in range(episodes):
            try:
                episode.reset(first_seed + number)
                memory = None
                while not episode.ended and episode.steps < cap:
                    if halt.signal is not None:
                        return None
                    actions, memory = core.act(episode.obs[None], [episode.allowed], memory, None)
                    episode.step(actions[0])
            except EnvironmentFault as fault:
                self.close()
                raise TrainingError(f"in evaluation, {fault}") from fault.__cause__
            returns.append(episode.total_reward)
            if not episode.ended and not self._warned:
                self._warned = True
                warn(
                    f"An evaluation episode had not ended after {cap:,} steps, so it was capped "
                    "there. Give the environment a time limit, or set eval_max_steps."
                )
        return {
            "eval_return_mean": float(np.mean(returns)),
            "eval_return_std": float(np.std(returns)),
            "eval_episodes": episodes,
        }
