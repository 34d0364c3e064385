"""Greedy episodes in an environment, and with seeds, that training never sees."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rl_training.agents.agent import Agent
from rl_training.config.train import TrainConfig
from rl_training.data.datasets.recording import Recording
from rl_training.envs.batch import TRAINING_SEEDS
from rl_training.envs.episode import Episode
from rl_training.envs.faults import EnvironmentFault, located
from rl_training.envs.making import AnyEnv, require_single, time_limit
from rl_training.envs.measures import Measured, Measures, means
from rl_training.envs.monitor import unmonitored_numbers
from rl_training.envs.statistics import Statistics
from rl_training.envs.steps import Steps
from rl_training.envs.vector import VectorEnvs, takes_seeds
from rl_training.errors import InputError, TrainingError, warn
from rl_training.runtime.callbacks import Metrics
from rl_training.runtime.environments import Environments
from rl_training.runtime.signals import StopRequest

DEFAULT_MAX_STEPS = 10_000  # for an environment that declares no time limit

Played = list[tuple[float, bool, Measured]]  # each episode's return, and whether it ended
Policy = Callable[[Any], Any]  # from an observation to an action, in the environment's units


def step_cap(config: TrainConfig, env: AnyEnv) -> int:
    """Where a greedy episode is cut if it has not ended."""
    return config.eval_max_steps or time_limit(env) or DEFAULT_MAX_STEPS


class Evaluator:
    """`statistics` gives those of training's wrappers, at which evaluation's are frozen."""

    def __init__(
        self,
        config: TrainConfig,
        environments: Environments,
        agent: Agent,
        statistics: Callable[[], Statistics],
    ) -> None:
        self._statistics = statistics
        self._environments, self._config, self._agent = environments, config, agent
        rng = np.random.default_rng([config.seed, 2])
        self._first_seed = int(rng.integers(TRAINING_SEEDS[0] // 4, TRAINING_SEEDS[0] // 2))
        self._env: Any = None
        self._measures = Measures(config.info_keys, 1)
        self._warned = self._checked_for_drift = False

    def open(self) -> None:
        if self._env is None:
            self._env = env = self._environments.for_evaluation()
            if isinstance(env, VectorEnv) and env.num_envs != self._measures.rows:
                self._measures = Measures(self._config.info_keys, env.num_envs)

    def close(self) -> None:
        self._environments.close(self._env)
        self._env = None

    def _start(self, seed: int) -> tuple[bytes, dict[str, list[bytes]]]:
        """The observation after a reset, and what the wrappers then hold."""
        steps = Steps(*self._environments.spaces, 1)
        episode = Episode(steps, self._agent.actions, frozen=self._statistics())
        episode.env = self._env
        episode.reset(seed)
        return steps.obs.tobytes(), unmonitored_numbers(self._env)

    @contextlib.contextmanager
    def _watching_for_drift(self) -> Iterator[None]:
        """Once: statistics that were not recognised show as a seeded reset that changes."""
        if self._checked_for_drift or not any(unmonitored_numbers(self._env).values()):
            yield
            return
        obs, numbers = self._start(self._first_seed)
        yield
        obs_now, numbers_now = self._start(self._first_seed)
        self._checked_for_drift = True
        changed = [name for name in numbers if numbers[name] != numbers_now[name]]
        if changed and obs != obs_now:
            warn(
                f"The wrapper {changed[0]} seems to keep running statistics, which drift in "
                "evaluation and are not saved. Give it an attribute update_running_mean that stops "
                "them while it is false, as Gymnasium's wrappers have, or use normalize_obs."
            )

    def _action_of(self, policy: Policy, obs: Any) -> np.ndarray:
        try:
            action = policy(obs)
        except Exception as error:
            raise TrainingError(f"The policy failed. {located(error)}") from error
        return self._agent.actions.encode_batch([action], 1, "The policy's action")

    def _play_one(
        self, seed: int, cap: int, stop: StopRequest, policy: Policy | None, log: Recording | None
    ) -> Played:
        steps, memory = Steps(*self._environments.spaces, 1), None
        episode = Episode(
            steps, self._agent.actions, frozen=self._statistics(), measures=self._measures
        )
        episode.env, choose = self._env, self._agent.predictor.choose
        episode.reset(seed)
        getattr(policy, "reset", lambda: None)()
        if log is not None:
            log.begin(self._env, episode.last[0])
        while not episode.ended and episode.length < cap and stop.signal is None:
            if policy is None:
                actions, memory = choose(steps.obs, steps.allowed, memory)
            else:
                actions = self._action_of(policy, episode.last[0])
            episode.step(actions[0])
            if log is not None:
                log.add(self._agent.actions.decode(actions[0]), *episode.last[:3])
        return [(episode.score, episode.ended, self._measures.of(0))]

    def _play_side_by_side(self, seed: int, count: int, cap: int, stop: StopRequest) -> Played:
        """The first episode of each of the first `count` copies, so short ones are not favoured."""
        steps, memory = Steps(*self._environments.spaces, self._env.num_envs), None
        envs = VectorEnvs(
            steps,
            self._agent.actions,
            record=False,
            frozen=self._statistics(),
            measures=self._measures,
        )
        ended: dict[int, tuple[float, bool, Measured]] = {}
        envs.open(lambda _: [self._env], self._environments.close)
        envs.restart(seed)
        actions = np.zeros((steps.rows, self._agent.actions.width), np.float32)
        for _ in range(cap):
            if steps.masked:  # the other copies must be given something that is allowed
                actions[:, 0] = steps.allowed.argmax(1)
            actions[:count], memory = self._agent.predictor.choose(
                steps.obs[:count], steps.allowed[:count], memory
            )
            envs.step(actions, steps.rows)
            for row, total, _ in envs.finished:
                if row < count and row not in ended:
                    ended[row] = total, True, self._measures.of(row)
            if len(ended) == count or stop.signal is not None:
                break
            envs.reset_ended()
        return [
            ended.get(row) or (envs.returns[row], False, self._measures.of(row))
            for row in range(count)
        ]

    def __call__(
        self,
        episodes: int,
        seed: int | None,
        stop: StopRequest,
        policy: Policy | None = None,
        log: Recording | None = None,
    ) -> Metrics | None:
        """Episode k is reset with `seed + k`. None means that a signal cut the work short."""
        self.open()
        if policy is not None or log is not None:
            require_single(self._env)
        cap, vector = step_cap(self._config, self._env), isinstance(self._env, VectorEnv)
        unseeded = vector and not takes_seeds(self._env)
        if unseeded and seed is not None:
            raise InputError("EnvPool takes its seed when it is made. Pass it to envpool.make.")
        played: Played = []
        try:
            while (left := episodes - len(played)) and stop.signal is None:
                first = (self._first_seed if seed is None else seed) + len(played)
                if vector:
                    played += self._play_side_by_side(
                        first, min(left, self._env.num_envs), cap, stop
                    )
                else:
                    with self._watching_for_drift():
                        played += self._play_one(first, cap, stop, policy, log)
        except EnvironmentFault as fault:
            self.close()
            raise TrainingError(f"in evaluation, {fault}") from fault.__cause__
        if unseeded:  # only a new one plays the same episodes again
            self.close()
        if stop.signal is not None:
            return None
        returns, ended, measured = zip(*played, strict=True)
        self._measures.warn_of_unseen()
        if not all(ended) and not self._warned:
            self._warned = True
            warn(
                f"An evaluation episode had not ended after {cap:,} steps, so it was capped "
                "there. Give the environment a time limit, or set eval_max_steps."
            )
        return {
            "eval_return_mean": float(np.mean(returns)),
            "eval_return_std": float(np.std(returns)),
            "eval_episodes": episodes,
            **means(measured, "eval_"),
        }
