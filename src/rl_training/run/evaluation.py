"""Greedy episodes in an environment, and with seeds, that training never sees."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from rl_training.config.train import TrainConfig
from rl_training.datasets.recording import Recording
from rl_training.envs.batch import TRAINING_SEEDS
from rl_training.envs.episode import Episode
from rl_training.envs.factory import bare_of, require_single
from rl_training.envs.faults import EnvironmentFault, located
from rl_training.envs.layers import OF_ACTIONS, OF_OBSERVATIONS, OF_REWARDS
from rl_training.envs.measures import Measured, Measures, means
from rl_training.envs.monitor import unmonitored_numbers
from rl_training.envs.steps import Steps
from rl_training.envs.traces import Tracer
from rl_training.envs.vector import VectorEnvs, takes_seeds
from rl_training.errors import InputError, TrainingError, warn
from rl_training.policy.policy import Policy
from rl_training.run.callbacks import Metrics
from rl_training.run.environments import Environments, supported_spaces
from rl_training.run.progress import Horizon
from rl_training.run.signals import StopRequest
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import MASK_KEY, Observations

Controller = Callable[[Any], Any]  # from the bare environment's observation to its action


class Played(NamedTuple):
    score: float
    length: int
    ended: bool
    measured: Measured


class Request(NamedTuple):
    """A `controller` plays in the policy's place, and a `log` or a `tracer` keeps episodes.

    A tracer for plots keeps only the first episode, and none of a vector environment.
    """

    policy: Policy
    horizon: Horizon
    controller: Controller | None = None
    log: Recording | None = None
    tracer: Tracer | None = None
    stop: StopRequest = StopRequest()  # by default one that never begins, so no signal reaches it


class Evaluator:
    """The wrappers' running statistics are frozen at those of the policy that plays."""

    def __init__(self, config: TrainConfig, environments: Environments) -> None:
        self._steps: Steps | None = None
        self._environments, self._config = environments, config
        rng = np.random.default_rng([config.seed, 2])
        self._first_seed = int(rng.integers(TRAINING_SEEDS[0] // 4, TRAINING_SEEDS[0] // 2))
        self._env: Any = None
        self._spaces = environments.spaces
        self._measures = Measures(config.measures, 1, self._spaces[1])
        self._warned = self._checked_for_drift = False

    def open(self) -> None:
        if self._env is None:
            self._env = env = self._environments.for_evaluation()
            if isinstance(env, VectorEnv) and env.num_envs != self._measures.rows:
                self._measures = Measures(self._config.measures, env.num_envs, self._spaces[1])

    def close(self) -> None:
        self._environments.close(self._env)
        self._env = None

    @contextlib.contextmanager
    def _environment_for(self, request: Request) -> Iterator[None]:
        """A controller and a log get the bare environment's readings, commands and, for the log,
        rewards. So they need an environment without the wrappers that change those.
        """
        environments, without = self._environments, (*OF_OBSERVATIONS, *OF_ACTIONS)
        bare = request.controller is not None or request.log is not None
        if not (bare and self._config.wrappers and environments.wrapping is not None):
            self.open()
            yield
            return
        if request.controller is None:
            request.policy.wrappers.require_held()
        self.close()
        self._env = environments.unwrapped(without + OF_REWARDS * (request.log is not None))
        try:
            self._spaces = supported_spaces(self._env, self._spaces[1].continuous)
            yield
        finally:
            self.close()
            self._spaces = environments.spaces

    def _one_row(self, observations: Observations, actions: Actions) -> Steps:
        """Episodes share it, because compiling its methods takes longer than a short episode."""
        steps = self._steps
        if steps is None or steps.observations is not observations or steps.actions is not actions:
            self._steps = steps = Steps(observations, actions, 1)
        return steps

    def _episode(self, policy: Policy, measures: Measures | None) -> tuple[Episode, Steps]:
        steps, frozen = self._one_row(*self._spaces), policy.wrappers.statistics()
        episode = Episode(steps, self._spaces[1], frozen=frozen, measures=measures)
        episode.env = self._env
        return episode, steps

    def _start(self, policy: Policy) -> tuple[bytes, dict[str, list[bytes]]]:
        """The observation after a reset, and what the wrappers then hold."""
        episode, steps = self._episode(policy, None)
        episode.reset(self._first_seed)
        return steps.obs.tobytes(), unmonitored_numbers(self._env)

    @contextlib.contextmanager
    def _watching_for_drift(self, policy: Policy) -> Iterator[None]:
        """Once: statistics that were not recognised show as a seeded reset that changes."""
        if self._checked_for_drift or not any(unmonitored_numbers(self._env).values()):
            yield
            return
        obs, numbers = self._start(policy)
        yield
        obs_now, numbers_now = self._start(policy)
        self._checked_for_drift = True
        changed = [name for name in numbers if numbers[name] != numbers_now[name]]
        if changed and obs != obs_now:
            warn(
                f"The wrapper {changed[0]} seems to keep running statistics, which drift in "
                "evaluation and are not saved. Give it an attribute update_running_mean that stops "
                "them while it is false, as Gymnasium's wrappers have, or use normalize_obs."
            )

    def _actor(self, request: Request, episode: Episode, steps: Steps) -> Callable[[], np.ndarray]:
        """What gives each action of a new episode, in the learner's units, (1, width)."""
        policy, controller, actions = request.policy, request.controller, self._spaces[1]
        own, memory = dataclasses.replace(policy), None  # with a past of its own

        def through_the_wrappers() -> np.ndarray:
            nonlocal memory
            chosen, memory = policy.choose(steps.obs, steps.allowed, memory)
            return chosen

        def on_bare_readings() -> np.ndarray:
            obs, info = episode.last[0], episode.last[-1] or {}
            command = own.predict(obs, mask=info.get(MASK_KEY) if actions.has_choices else None)
            return actions.encode_batch([command], 1, "The policy's action")

        def by_the_controller() -> np.ndarray:
            try:
                command = controller(episode.last[0])  # type: ignore[misc]
            except Exception as error:
                raise TrainingError(f"The policy failed. {located(error)}") from error
            return actions.encode_batch([command], 1, "The policy's action")

        if controller is not None:
            getattr(controller, "reset", lambda: None)()
            return by_the_controller
        is_wrapped = self._spaces is self._environments.spaces
        return through_the_wrappers if is_wrapped else on_bare_readings

    def _play_traced(self, seed: int, request: Request) -> list[Played]:
        if (tracer := request.tracer) is None or (tracer.is_for_plots and tracer.traces):
            return self._play_one(seed, request._replace(tracer=None))
        with tracer.listening(bare_of(self._env)):
            return self._play_one(seed, request)

    def _play_one(self, seed: int, request: Request) -> list[Played]:
        (episode, steps), log = self._episode(request.policy, self._measures), request.log
        scored, most = request.horizon.limits(self._config, self._env)
        episode.reset(seed)
        act = self._actor(request, episode, steps)
        if log is not None:
            log.begin(self._env, episode.last[0])

        def play_to(length: int) -> Played:
            while not episode.ended and episode.length < length and request.stop.signal is None:
                episode.step((action := act())[0])
                if log is not None:
                    log.add(self._spaces[1].decode(action[0]), *episode.last[:3])
            return Played(episode.score, episode.length, episode.ended, self._measures.of(0))

        cut, tracer = play_to(scored), request.tracer
        traced, whole = 0 if tracer is None else len(tracer), play_to(most)
        if tracer is not None and not whole.ended:
            tracer.cut(traced)
        if log is not None and not whole.ended:
            log.cut(cut.length)
        return [whole if whole.ended else cut]

    def _play_side_by_side(self, seed: int, count: int, request: Request) -> list[Played]:
        """The first episode of each of the first `count` copies, so short ones are not favoured."""
        policy, (scored, most) = request.policy, request.horizon.limits(self._config, self._env)
        steps, memory = Steps(*self._spaces, self._env.num_envs), None
        frozen, rules = policy.wrappers.statistics(), self._environments.conventions
        envs = VectorEnvs(steps, policy.actions, False, self._measures, rules, frozen)
        ended: dict[int, Played] = {}
        cut: dict[int, Played] = {}
        envs.open(lambda _: [self._env], self._environments.close)
        envs.restart(seed)
        actions = np.zeros((steps.rows, policy.actions.width), np.float32)
        for length in range(1, most + 1):
            if steps.masked:  # the other copies must be given something that is allowed
                actions[:, 0] = steps.allowed.argmax(1)
            obs, allowed = steps.obs[:count], steps.allowed[:count]
            actions[:count], memory = policy.choose(obs, allowed, memory)
            envs.step(actions, steps.rows)
            for row in envs.ended_rows(0, count):
                if row not in ended:
                    total = envs.last_returns[row].item()
                    ended[row] = Played(total, length, True, self._measures.of(row))
            for row in range(count) if length == scored else ():
                cut[row] = Played(envs.returns[row], length, False, self._measures.of(row))
            if len(ended) == count or request.stop.signal is not None:
                break
            envs.reset_ended()
        return [played for _, played in sorted((cut | ended).items())]

    def _play(self, episodes: int, seed: int | None, request: Request) -> list[Played]:
        is_traced = request.tracer is not None and not request.tracer.is_for_plots
        if request.controller is not None or request.log is not None or is_traced:
            require_single(self._env)
        vector = isinstance(self._env, VectorEnv)
        unseeded = vector and not takes_seeds(self._env)
        if unseeded and seed is not None:
            raise InputError("EnvPool takes its seed when it is made. Pass it to envpool.make.")
        played: list[Played] = []
        while left := episodes - len(played):
            first = (self._first_seed if seed is None else seed) + len(played)
            if vector:
                more = self._play_side_by_side(first, min(left, self._env.num_envs), request)
            else:
                with self._watching_for_drift(request.policy):
                    more = self._play_traced(first, request)
            if request.stop.signal is not None:
                break
            played += more
            for episode in more:
                request.horizon.note(episode.length, episode.ended)
        if unseeded:  # only a new one plays the same episodes again
            self.close()
        return played

    def __call__(self, episodes: int, seed: int | None, request: Request) -> Metrics | None:
        """Episode k is reset with `seed + k`. None means that a signal cut the work short."""
        horizon = dataclasses.replace(request.horizon)
        try:
            with self._environment_for(request):
                played = self._play(episodes, seed, request._replace(horizon=horizon))
        except EnvironmentFault as fault:
            self.close()
            raise TrainingError(f"in evaluation, {fault}") from fault.__cause__
        if request.stop.signal is not None:
            return None
        vars(request.horizon).update(vars(horizon))
        returns, _, _, measured = zip(*played, strict=True)
        if missing := sorted(self._measures.unseen & self._config.limits.keys()):
            raise InputError(
                f"limits has {missing[0]!r}, which the evaluation environment's info never gives."
            )
        self._measures.warn_of_unseen()
        if (cut := next((x.length for x in played if not x.ended), None)) and not self._warned:
            self._warned = True
            warn(
                f"An evaluation episode did not end, so it was capped at {cut:,} steps. Give the "
                "environment a time limit, or set eval_max_steps."
            )
        mean = float(np.mean(returns))
        return {
            "eval_return_mean": mean,
            "eval_return_std": float(np.std(returns)),
            "eval_episodes": episodes,
            **means(measured, "eval_", mean),
        }
