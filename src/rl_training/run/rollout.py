"""The training environments with their unfinished episodes, which a resumed run replays."""

from rl_training.agents.agent import Agent
from rl_training.compiler.intrinsics import current
from rl_training.config.train import TrainConfig
from rl_training.envs.batch import EnvBatch, Seeds
from rl_training.envs.episode import MAX_RECORDED_STEPS
from rl_training.envs.measures import Measures, means
from rl_training.envs.separate import SeparateEnvs
from rl_training.envs.statistics import Statistics, packed, unpacked
from rl_training.envs.tensor_batch import STATE_KEY, TensorEnvs
from rl_training.envs.vector import VectorEnvs
from rl_training.envs.wrapping import changes_in, noted_changes
from rl_training.errors import warn
from rl_training.run.callbacks import Metrics
from rl_training.run.environments import Environments
from rl_training.run.tally import Tally
from rl_training.storage.tree import Tree, count


class Rollout:
    """What the collector works on, and all that it must keep between two calls.

    `store` and `first_end` are written to be compiled.
    """

    def __init__(self, config: TrainConfig, environments: Environments, agent: Agent) -> None:
        self._environments, self.agent, self._config = environments, agent, config
        self.steps = agent.new_steps(config.num_envs)
        self.envs = self._new_batch(of_tensors=False)
        self.seeds, self._tally = Seeds(config.seed), Tally(config.limits, self.envs)
        self.chosen = False  # whether this round's actions have been chosen
        self.warms_up = not config.starts_trained
        self._uncounted = self.steps.rows  # the first row that is being stored, if any is
        self._is_open = False
        self._why_not_batched: str | None = None

    def _new_batch(self, of_tensors: bool) -> EnvBatch:
        config, steps, actions = self._config, self.steps, self.agent.actions
        measures, rules = (
            Measures(config.measures, steps.rows, actions),
            self._environments.conventions,
        )
        envs: EnvBatch
        if of_tensors:
            envs = TensorEnvs(steps, actions, measures, config.restore_env)
        elif config.vectorized:
            envs = VectorEnvs(steps, actions, config.restore_env, measures, rules)
        else:
            envs = SeparateEnvs(steps, actions, config)
        envs.is_known = self.agent.has_seen
        return envs

    def _fit_batch(self, of_tensors: bool) -> bool:
        """Change to the other kind of batch if that is needed, and say whether it is."""
        if of_tensors == isinstance(self.envs, TensorEnvs):
            return False
        self.envs = self._new_batch(of_tensors)
        self._tally.follow(self.envs)
        return True

    def open(self) -> None:
        """Make the environments that are missing, and bring each back to where it was."""
        steps, environments, is_lost = self.steps, self._environments, False
        try:
            if not self._is_open:  # only an environment itself shows which kind it is
                self._why_not_batched = environments.why_not_batched()
                has_episodes = self.chosen or bool(self.envs.running().any())
                is_lost = self._fit_batch(self._why_not_batched is None) and has_episodes
            envs, self._is_open = self.envs, True
            arrived = envs.open(environments.for_training, environments.close) and not is_lost
            pending = range(steps.stored, envs.stepped if self.chosen else 0)
            if not arrived or not self._agent_is_in_step(pending):
                self.agent.set_rows(steps.rows)
                envs.abandon()
                envs.open(environments.for_training, environments.close)
                self.chosen = False
        except BaseException:
            self.close()
            raise
        if not arrived and self._config.restore_env:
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
        self._is_open = False

    def needs_python(self) -> str | None:
        """Why a compiled loop has to call Python to step the environments."""
        envs = self.envs
        return envs.needs_python() if isinstance(envs, TensorEnvs) else self._why_not_batched

    def first_end(self, stop: int) -> int:
        """The row after the next one that ends an episode, or `stop` if that is sooner."""
        for row in range(current(self.steps.stored), stop):
            if self.envs.has_ended(row):
                return row + 1
        return stop

    def store(self, stop: int) -> bool:
        """Store the rows up to `stop`, and say whether an episode has ended in them."""
        self._uncounted = start = current(self.steps.stored)
        self.agent.store(self.steps, start, stop)
        return self._count_from(start)

    def _count_from(self, start: int) -> bool:
        stored = current(self.steps.stored)
        self.chosen, self._uncounted = stored < self.steps.rows, self.steps.rows
        return self._tally.add(start, stored)

    def settle(self) -> None:
        """After an exception, which may have come in the middle of `store`."""
        if self._uncounted < self.steps.rows:
            self._count_from(self._uncounted)

    def last_episode(self) -> Metrics:
        envs, row = self.envs, self.steps.stored - 1
        total_reward, length = envs.last_returns[row].item(), envs.last_lengths[row].item()
        metrics = {"episode_return": total_reward, "episode_length": length, "env_index": row}
        metrics["total_steps"] = self.agent.total_steps
        return metrics | means([envs.measures.of(row)], "episode_", total_reward)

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
        return self._tally.metrics()

    def state(self, with_episodes: bool) -> Tree:
        in_round = self.chosen and with_episodes
        return {
            "rng": self.seeds.rng.bit_generator.state,
            "next_seed": self.seeds.next,
            "chosen": in_round,
            "turn": self.steps.stored if in_round else 0,
            "stepped": self.envs.stepped if in_round else 0,
            **self._tally.state(),
            "statistics": packed(self.envs.statistics()),
            "episodes": self.envs.state() if with_episodes else None,
        }

    def restore(self, state: Tree) -> None:
        self._fit_batch(STATE_KEY in (state["episodes"] or ()))
        self.seeds.rng.bit_generator.state = state["rng"]
        self.seeds.next = count(state["next_seed"])
        self.envs.stepped = stepped = count(state["stepped"], self.steps.rows)
        self.steps.stored, self.chosen = count(state["turn"], stepped), bool(state["chosen"])
        self._tally.restore(state)
        self.envs.take_statistics(unpacked(state["statistics"], len(self.envs.statistics())))
        if state["episodes"] is not None:
            self.envs.restore(state["episodes"])
