"""Stepping the training environments, one after another, and telling the agent."""

from collections import deque

import numpy as np

from rl_training.agents.core import Core
from rl_training.config.train import TrainConfig
from rl_training.envs.episode import LIFE_LOST, MAX_RECORDED_STEPS, Episode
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
        self._atari, self._remote = config.atari, config.subprocess_envs
        self._episodes = [
            Episode(*environments.spaces, record=config.restore_env) for _ in range(config.num_envs)
        ]
        self._rng = np.random.default_rng([config.seed, 1])
        self._next_seed = self._draw_seed()
        self._turn = 0  # the environment that steps next
        self._chosen = False  # whether this round's actions have been chosen
        self._begun = False  # and sent to the environments, if those are in other processes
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
        if len(core.experience.rows) != len(self._episodes):
            core.set_rows(len(self._episodes))
        for row, episode in zip(core.experience.rows, self._episodes, strict=True):
            obs = row.obs
            if (obs is None) != episode.ended or not (obs is None or (obs == episode.obs).all()):
                episode.abandon()
                core.cut(row)
                self._turn, self._chosen = 0, False
        if self._remote and not self._chosen and self._begun:  # they have stepped ahead of us
            self.close()
            self.open()

    def close(self) -> None:
        """Let the environments go. `open` replays their episodes in new ones."""
        for episode in self._episodes:
            self._environments.close(episode.env)
            episode.env = None
        self._begun = False

    def _choose(self) -> None:
        core, episodes, rows = self._core, self._episodes, self._core.experience.rows
        for index, episode in enumerate(episodes):
            if episode.ended:
                episode.reset(self._next_seed)
                self._next_seed = self._draw_seed()
                core.begin(rows[index], episode.obs, episode.allowed)
        obs = episodes[0].obs[None] if len(rows) == 1 else np.array([e.obs for e in episodes])
        if core.total_steps < core.learning_starts:
            core.choose_uniformly(rows, obs)
        else:
            core.choose(rows, obs, deterministic=False)
        self._chosen = True

    def step(self) -> Metrics | None:
        """Take one step. If it ends an episode, return that episode's figures."""
        if not self._chosen:
            self._choose()
        core, index = self._core, self._turn
        rows, episode = core.experience.rows, self._episodes[index]
        if self._remote and not self._begun:
            for later in range(index, len(rows)):
                self._episodes[later].begin_step(rows[later].action)
        row = rows[index]
        reward, terminated, truncated = episode.step(row.action)
        self._turn = (index + 1) % len(rows)
        self._chosen = self._begun = self._turn != 0
        life_lost = False
        if (atari := self._atari) is not None:
            reward = float((reward > 0) - (reward < 0)) if atari.clip_rewards else reward
            life_lost = atari.terminal_on_life_loss and episode.info.get(LIFE_LOST, False)
        core.observe(row, reward, episode.obs, episode.allowed, terminated or life_lost, truncated)
        if life_lost and not episode.ended:  # the game goes on, and so does a recurrent memory
            memory = row.memory
            core.begin(row, episode.obs, episode.allowed)
            row.memory = memory
        if not episode.ended:
            return None
        self._finished += 1
        self._recent.append((episode.total_reward, episode.steps))
        return {
            "episode_return": episode.total_reward,
            "episode_length": episode.steps,
            "env_index": index,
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
