"""The training environments with their unfinished episodes, which a resumed run replays."""

import bisect
from collections import deque
from collections.abc import Callable

from rl_training.agents.agent import Agent
from rl_training.config.train import TrainConfig
from rl_training.envs.batch import EnvBatch, Seeds
from rl_training.envs.episode import MAX_RECORDED_STEPS
from rl_training.envs.measures import Measured, Measures, means
from rl_training.envs.separate import SeparateEnvs
from rl_training.envs.statistics import Statistics, packed, unpacked
from rl_training.envs.vector import VectorEnvs
from rl_training.envs.wrapping import changes_in, noted_changes
from rl_training.errors import warn
from rl_training.run.callbacks import Metrics
from rl_training.run.environments import Environments
from rl_training.storage.tree import Tree, count

_RECENT_EPISODES = 20

Listener = Callable[[Metrics], None] | None  # for the end of each episode


class Rollout:
    """What the collector works on, and all that it must keep between two calls."""

    def __init__(self, config: TrainConfig, environments: Environments, agent: Agent) -> None:
        self._environments, self.agent, self._restore_env = environments, agent, config.restore_env
        self.steps = steps = agent.new_steps(config.num_envs)
        self.envs: EnvBatch
        if config.vectorized:
            measures = Measures(config.measures, steps.rows, agent.actions)
            rules = environments.conventions
            self.envs = VectorEnvs(steps, agent.actions, config.restore_env, measures, rules)
        else:
            self.envs = SeparateEnvs(steps, agent.actions, config)
        self.envs.is_known = agent.has_seen
        self.seeds = Seeds(config.seed)
        self.chosen = False  # whether this round's actions have been chosen
        self._finished, self._limits = 0, config.limits
        self._breaches = dict.fromkeys(config.limits, 0)  # the episodes that were over each limit
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_EPISODES)
        self._measured: deque[Measured] = deque(maxlen=_RECENT_EPISODES)  # of the same episodes
        self.warms_up = not config.starts_trained

    def open(self) -> None:
        """Make the environments that are missing, and bring each back to where it was."""
        envs, steps, environments = self.envs, self.steps, self._environments
        try:
            arrived = envs.open(environments.for_training, environments.close)
            pending = range(steps.stored, envs.stepped if self.chosen else 0)
            envs.finished[:] = [episode for episode in envs.finished if episode[0] in pending]
            if not arrived or not self._agent_is_in_step(pending):
                self.agent.set_rows(steps.rows)
                envs.abandon()
                envs.open(environments.for_training, environments.close)
                envs.finished[:], self.chosen = [], False
        except BaseException:
            self.close()
            raise
        if not arrived and self._restore_env:
            warn(
                "The environment could not be replayed to where it was, so unfinished episodes "
                "count as truncated. Nothing is lost, but results will differ from an unbroken "
                "run's. Exact resume needs episodes that reset(seed=...) and the actions decide, "
                f"of at most {MAX_RECORDED_STEPS:,} steps. `rl-training doctor` can say more."
            )

    def _agent_is_in_step(self, pending: range) -> bool:
        """It is not if its step-wise methods have been called since the run last trained."""
        running, agent = self.envs.running(), self.agent
        if agent.episodes.rows != self.steps.rows:
            agent.set_rows(self.steps.rows)
        alike = (agent.episodes.present == self.steps.obs).all(axis=1)
        agree = (agent.episodes.running == running) & (alike | ~running)
        agree[pending.start : pending.stop] = True
        return bool(agree.all())

    def close(self) -> None:
        """Let the environments go. `open` replays their episodes in new ones."""
        self.envs.close()

    def store(self, end: int, listener: Listener) -> None:
        """Store rows up to `end`, and count the episodes that ended in them."""
        steps, finished, measures = self.steps, self.envs.finished, self.envs.measures
        try:
            with self.agent.lock.mutex:
                self.agent.store(steps, steps.stored, end)
        finally:
            self.chosen = steps.stored < steps.rows
            ended = finished[: bisect.bisect_left(finished, (steps.stored,))]
            del finished[: len(ended)]
            self._finished += len(ended)
            for name, bound in self._limits.items():
                self._breaches[name] += sum(measures.of(row)[name] > bound for row, _, _ in ended)
            for row, total_reward, length in ended[-_RECENT_EPISODES:]:
                self._recent.append((total_reward, length))
                self._measured.append(measures.of(row))
        if ended and measures.any and self._finished >= _RECENT_EPISODES:
            measures.warn_of_unseen()
        for row, total_reward, length in ended if listener else ():
            assert listener is not None
            metrics = {"episode_return": total_reward, "episode_length": length, "env_index": row}
            metrics["total_steps"] = self.agent.total_steps
            listener(metrics | means([measures.of(row)], "episode_", total_reward))

    def last_step(self) -> Metrics:
        steps, row = self.steps, self.steps.stored - 1
        outcome = {"reward": steps.rewards[row].item(), "done": steps.ended[row].item()}
        return {"total_steps": self.agent.total_steps, "env_index": row, **outcome}

    def statistics(self) -> Statistics:
        """Those of the first environment's wrappers, which evaluation uses."""
        first, *others = self.envs.statistics()
        return (first or {}) | noted_changes(set().union(*map(changes_in, filter(None, others))))

    def begin_with(self, statistics: Statistics | None) -> None:
        self.envs.take_statistics([statistics] * len(self.envs.statistics()))

    def metrics(self) -> Metrics:
        metrics: Metrics = {"episodes": self._finished}
        if self._recent:
            both = [sum(column) / len(column) for column in zip(*self._recent, strict=True)]
            metrics["episode_return_mean"], metrics["episode_length_mean"] = both
        if any(self._measured):
            metrics |= means(self._measured, "episode_", metrics["episode_return_mean"])
        return metrics | {f"episodes_over_{name}": n for name, n in self._breaches.items()}

    def state(self, with_episodes: bool) -> Tree:
        in_round = self.chosen and with_episodes
        return {
            "rng": self.seeds.rng.bit_generator.state,
            "next_seed": self.seeds.next,
            "chosen": in_round,
            "turn": self.steps.stored if in_round else 0,
            "stepped": self.envs.stepped if in_round else 0,
            "finished": self._finished,
            "breaches": list(self._breaches.values()),
            "recent": list(self._recent),
            "measured": [list(episode.items()) for episode in self._measured],
            "statistics": packed(self.envs.statistics()),
            "episodes": self.envs.state() if with_episodes else None,
        }

    def restore(self, state: Tree) -> None:
        self.seeds.rng.bit_generator.state = state["rng"]
        self.seeds.next, self._finished = count(state["next_seed"]), count(state["finished"])
        self.envs.stepped = stepped = count(state["stepped"], self.steps.rows)
        self.steps.stored, self.chosen = count(state["turn"], stepped), bool(state["chosen"])
        counts = map(count, state.get("breaches", ()))
        self._breaches = dict(zip(self._limits, counts, strict=True))
        self._recent.extend((float(total), count(steps)) for total, steps in state["recent"])
        for pairs in state["measured"]:
            self._measured.append({str(name): float(value) for name, value in pairs})
        self.envs.take_statistics(unpacked(state["statistics"], len(self.envs.statistics())))
        if state["episodes"] is not None:
            self.envs.restore(state["episodes"])
