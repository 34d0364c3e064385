"""Stepping the training environments, one after another, and telling the agent."""

from collections import deque

import numpy as np

from rl_training.agents.core import Core
from rl_training.config.train import TrainConfig
from rl_training.envs.episode import MAX_RECORDED_STEPS, Episode
from rl_training.errors import warn
from rl_training.runtime.callbacks import Metrics
from rl_training.runtime.environments import Environments
from rl_training.storage.tree import Tree, count

# Evaluation draws its seeds from below this range. All of them fit in a signed 32-bit integer.
TRAINING_SEEDS = (2**30, 2**31)
_RECENT_EPISODES = 20


class Collector:
    """Actions are chosen for all environments at once, but a run can pause after any one step."""

    def __init__(self, config: TrainConfig, environments: Environments) -> None:
        self._environments, self._restore_env = environments, config.restore_env
        self._episodes = [
            Episode(*environments.spaces, record=config.restore_env) for _ in range(config.num_envs)
        ]
        self._rng = np.random.default_rng([config.seed, 1])
        self._next_seed = self._draw_seed()
        self._turn = 0  # the environment that steps next
        self._chosen = False  # whether this round's actions have been chosen
        self._finished = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_EPISODES)
        self._core: Core

    def _draw_seed(self) -> int:
        return int(self._rng.integers(*TRAINING_SEEDS))

    def open(self) -> None:
        """Make the environments that are missing, and bring each back to where it was."""
        lost = False
        for episode in self._episodes:
            if episode.env is None:
                episode.env = self._environments.make("training")
                try:
                    arrived = episode.replay()
                except BaseException:
                    self.close()
                    raise
                if not arrived:
                    episode.abandon()
                    lost = True
        if lost and self._restore_env:
            warn(
                "The environment could not be replayed to where it was, so unfinished episodes "
                "count as truncated and the run goes on whole, but not bit for bit. Exact resume "
                "needs episodes that reset(seed=...) and the actions fully decide, and that last "
                f"at most {MAX_RECORDED_STEPS:,} steps. `rl-training doctor` can say more."
            )

    def attach(self, core: Core) -> None:
        """End any episode that the agent and its environment are not both in."""
        self._core = core
        if len(core.obs) != len(self._episodes):
            core.set_rows(len(self._episodes))
        for row, (episode, obs) in enumerate(zip(self._episodes, core.obs, strict=True)):
            if (obs is None) != episode.ended or not (obs is None or (obs == episode.obs).all()):
                episode.abandon()
                core.cut(row)
                self._turn, self._chosen = 0, False

    def close(self) -> None:
        """Let the environments go. `open` replays their episodes in new ones."""
        for episode in self._episodes:
            self._environments.close(episode.env)
            episode.env = None

    def _choose(self) -> None:
        core, episodes = self._core, self._episodes
        for row, episode in enumerate(episodes):
            if episode.ended:
                episode.reset(self._next_seed)
                self._next_seed = self._draw_seed()
                core.begin(row, episode.obs)
        if core.total_steps < core.settings.learning_starts:
            actions = core.choose_uniformly(len(episodes))
        elif len(episodes) == 1:
            actions = core.choose(episodes[0].obs[None], False)
        else:
            actions = core.choose(np.array([episode.obs for episode in episodes]), False)
        core.pending, self._chosen = list(actions), True

    def step(self) -> Metrics | None:
        """Take one step. If it ends an episode, return that episode's figures."""
        if not self._chosen:
            self._choose()
        core, row = self._core, self._turn
        episode = self._episodes[row]
        reward, terminated, truncated = episode.step(core.pending[row])
        self._turn = (row + 1) % len(self._episodes)
        self._chosen = self._turn != 0
        core.observe(row, reward, episode.obs, terminated, truncated)
        if not episode.ended:
            return None
        self._finished += 1
        self._recent.append((episode.total_reward, episode.steps))
        return {
            "episode_return": episode.total_reward,
            "episode_length": episode.steps,
            "env_index": row,
            "total_steps": core.total_steps,
        }

    def metrics(self) -> Metrics:
        metrics: Metrics = {"episodes": self._finished}
        if self._recent:
            means = np.mean(self._recent, axis=0).tolist()
            metrics["episode_return_mean"], metrics["episode_length_mean"] = means
        return metrics

    def state(self, with_episodes: bool) -> Tree:
        return {
            "rng": self._rng.bit_generator.state,
            "next_seed": self._next_seed,
            "turn": self._turn if with_episodes else 0,
            "chosen": self._chosen and with_episodes,
            "finished": self._finished,
            "recent": list(self._recent),
            "episodes": [episode.state() for episode in self._episodes] if with_episodes else None,
        }

    def restore(self, state: Tree) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._next_seed, self._finished = count(state["next_seed"]), count(state["finished"])
        self._turn, self._chosen = (
            count(state["turn"], len(self._episodes) - 1),
            bool(state["chosen"]),
        )
        self._recent.extend((float(total), count(steps)) for total, steps in state["recent"])
        if state["episodes"] is not None:
            for episode, saved in zip(self._episodes, state["episodes"], strict=True):
                episode.restore(saved)
