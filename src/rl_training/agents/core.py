"""An agent's parts, and how it acts, stores and updates, whoever owns the loop."""

import functools
from typing import Any, TypeVar

import numpy as np
from torch import nn

from rl_training.agents.clock import (
    DUE,
    EPISODE_END,
    LEAD,
    RELABELLING,
    REVIEW,
    SINCE_COPY,
    STEPS,
    TARGET_COPY,
    UPDATE,
    Clock,
)
from rl_training.agents.episodes import Episodes, Experience
from rl_training.agents.exploration import Explorer, explorer_for
from rl_training.agents.hindsight import Hindsight
from rl_training.agents.locking import AgentLock, learning, reading, replacing
from rl_training.agents.logs import LoggedSteps
from rl_training.agents.scales import Scales
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.backends.executor import Executor
from rl_training.config.fields import positive_count
from rl_training.config.settings import Settings, fixed_setting
from rl_training.config.train import AgentOptions
from rl_training.envs.goals import Goals
from rl_training.envs.steps import Steps
from rl_training.errors import CallOrderError, InputError, warn
from rl_training.policy.policy import Policy
from rl_training.replay.origins import LOGS
from rl_training.replay.replay import AgentReplay
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import Observations

Self = TypeVar("Self", bound="AgentCore")


def _is_library_class(kind: type) -> bool:
    """A subclass of the user's may keep attributes of its own under any name."""
    return kind.__module__.startswith("rl_training.")


class AgentCore:
    def __init__(
        self,
        spec: AlgorithmSpec,
        settings: Settings,
        options: AgentOptions,
        observations: Observations,
        actions: Actions,
    ) -> None:
        self.spec, self._settings, self.options = spec, settings, options
        self.lock = AgentLock()
        self.observations, self.actions = self._spaces = observations, actions
        self.scales = Scales(settings, observations.layout)
        self.normalizer = self.scales.normalizer
        self._goals = Goals(observations) if settings.hindsight else None
        seeds = np.random.SeedSequence(options.seed).spawn(4)
        names = ("networks", "replay", "acting", "predicting")
        self._rngs = dict(zip(names, map(np.random.default_rng, seeds), strict=True))
        self._gradient_steps = range(settings.gradient_steps)
        self.masked = False  # whether an episode has come with an action mask
        self._warned_of_support = self._warned_of_truncated = False
        self._make_networks()
        self._forget()
        self._fixed_names = settings.fixed_names() - vars(self).keys()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_fixed_names", ()) and _is_library_class(type(self)):
            raise fixed_setting(f"agent.{name}")
        super().__setattr__(name, value)

    @classmethod
    def of(cls: type[Self], *parts: Any) -> Self:
        """An agent from `AgentCore`'s own arguments, whatever the signature of its class."""
        agent = cls.__new__(cls)
        AgentCore.__init__(agent, *parts)
        return agent

    def _make_networks(self) -> None:
        seed = int(self._rngs["networks"].integers(2**63))
        sizes = (self.observations.layout, self.actions.size)
        self.executor = Executor(
            self.spec, self._settings, self.options, *sizes, seed, self.normalizer
        )
        settings, size, rng = self._settings, self.actions.size, self._rngs["predicting"]

        @functools.lru_cache(maxsize=4)
        def explorer(rows: int) -> Explorer:
            return explorer_for(settings, np.zeros((rows, size), np.float32), rng)

        self.policy = Policy(
            self.spec.name,
            self.observations,
            self.normalizer,
            self.executor,
            explorer,
            self.actions,
            rng,
            self.lock.mutex,
        )

    def _forget(self) -> None:
        """Drop all experience, and turn the clock back."""
        sizes = (self.observations.layout, self.actions.size, self.executor.learner.memory_size)
        self._replay = AgentReplay(self._settings, *sizes, self._rngs["replay"])
        self._clock = Clock(self._settings)
        self._counts = self._clock.counts
        self._hindsight = None
        if self._goals is not None:
            parts = self._replay, self.normalizer, self._rngs["acting"]
            self._hindsight = Hindsight(self._settings, self._goals, *parts)
        self._experience = Experience(self._replay, self.scales, self._clock, self._hindsight)
        self._logs: LoggedSteps | None = None
        self._started = False  # whether `start` has been called since the last `end` or `reset`
        self._make_rows(1)

    def _new_episodes(self, rows: int, *source: int) -> Episodes:
        return Episodes(rows, self._experience, self.executor, self._rngs["acting"], *source)

    def _make_rows(self, rows: int) -> None:
        self.episodes, self._steps = self._new_episodes(rows), Steps(*self._spaces, rows)
        self._running = self.episodes.running.data  # Python reads these two sooner than arrays
        (self._first_action,) = self.actions.rows_of(self.episodes.actions[:1])

    @property
    def total_steps(self) -> int:
        """Environment steps over all environments. Logged steps are not counted."""
        return self._counts[STEPS]

    @property
    def updates(self) -> int:
        """Updates since the networks were made."""
        return self.executor.learner.updates

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def backend(self) -> str:
        """`fused` or `torch`."""
        return self.executor.placement.backend

    @property
    def replay(self) -> AgentReplay:
        """The stored transitions, in the learner's units. Sampling it changes what is learned."""
        return self._replay

    @property
    @reading
    def networks(self) -> dict[str, nn.Module]:
        """The live torch modules, on either backend. Each `name` has a `name_target`."""
        modules: dict[str, nn.Module] = {}
        self.executor.expect_changes()
        for name, part in self.executor.learner.trainables.items():
            modules |= {name: part.online, f"{name}_target": part.target}
        return modules

    def use_goals_of(self, env: Any) -> None:
        """For `hindsight`: whose `compute_reward` to call. It is not saved."""
        if self._goals is None:
            raise InputError("use_goals_of would be ignored, because hindsight is false.")
        self._goals.judge_by(env)

    def _require_goals(self) -> None:
        if self._goals is not None and not self._goals.has_judge:
            raise CallOrderError("Hindsight needs the environment. Call use_goals_of(env) first.")

    def _require_no_goals(self, remedy: str) -> None:
        if self._goals is not None:
            raise InputError(f"Hindsight needs the state that an episode ends in. {remedy}")

    # The way of every step

    def set_rows(self, rows: int) -> None:
        """End all episodes as truncated, and make room for `rows` environments."""
        self.episodes.cut(self._steps)
        if rows != self.episodes.rows:
            self._make_rows(rows)

    def begin(self, steps: Steps) -> None:
        """Begin an episode in each row of `steps.first`."""
        if self._goals is not None:
            self._require_goals()
        if steps.masked:
            self.masked = True
        if not self._counts[STEPS]:
            self.executor.follow_edits()
            self.executor.learner.begin_first_episode()
        self.episodes.begin(steps)

    def act(self, deterministic: bool = False, uniform: bool = False) -> np.ndarray:
        """Choose every row's next action, in the learner's units. The array is reused."""
        episodes = self.episodes
        if episodes.repeats:
            episodes.repeats.advance()
        if deterministic or uniform:
            if deterministic or episodes.arrays.memory.size:  # replay needs the memory anyway
                self.executor.act(episodes.arrays, None)
            episodes.explorer.greedy() if deterministic else episodes.explorer.uniform()
        else:
            self.executor.act(episodes.arrays, self._rngs["acting"])
            episodes.explorer.explore(self._counts[STEPS])
        return episodes.actions

    def store(self, steps: Steps, start: int, stop: int) -> None:
        """Take in these rows of `steps`, and make each update at the row where it falls due."""
        episodes, counts = self.episodes, self._counts
        if self._goals is not None:
            self._require_goals()
        if steps.masked:
            self._replay.masked = True
        while start < stop:
            steps.stored = start = episodes.store(steps, start, stop)
            if due := counts[DUE]:
                counts[DUE] = 0
                if due & RELABELLING:
                    episodes.relabel()
                if due & REVIEW:
                    self.scales.review(self.executor.learner, self._replay)
                if due & UPDATE:
                    if not self.scales.is_settled:
                        self.scales.settle(self.executor.learner, self._replay)
                    for _ in self._gradient_steps:
                        self.executor.update(self._replay, counts[STEPS] + counts[LEAD])
                if due & TARGET_COPY:
                    self.executor.sync_targets()
                if due & EPISODE_END:
                    self.executor.end_episode(episodes.last_score.item())
        if episodes.support is not None:
            self._check_support(episodes)

    def _check_support(self, episodes: Episodes) -> None:
        if (
            not self._warned_of_support
            and episodes.support
            and (advice := episodes.support.advice())
        ):
            self._warned_of_support = True
            warn(advice)

    # Apart from episodes

    @reading
    def predict(
        self,
        state: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """The action for a state, or actions for a batch. Nothing is stored or learned.

        A recurrent agent remembers the states of earlier calls, apart from those of training.
        `episode_start`, one flag or one for each row, clears that memory.
        """
        step = None if deterministic else self.total_steps
        return self.policy.predict(state, step, action_mask, episode_start)

    @reading
    def q_values(self, state: Any) -> np.ndarray:
        """Each action's expected return: (num_actions,), or (N, num_actions) for a batch.

        A recurrent agent reads `predict`'s memory, and leaves it as it is.
        """
        return self.policy.q_values(state)

    @reading
    def return_distribution(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        """Possible returns and their probabilities.

        C51 gives (n_atom,) and (num_actions, n_atom). QR-DQN gives (num_actions, n_quantiles)
        twice. Categorical critics give (n_atom,) twice, for the greedy action.
        """
        return self.policy.return_distribution(state)

    @learning
    def add_transitions(
        self,
        obs: Any,
        actions: Any,
        rewards: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        action_mask: Any = None,
    ) -> None:
        """Put logged steps into replay, in time order and in the environment's units.

        An episode also counts as truncated at the last step given, and wherever the next row's
        `obs` is not this row's `next_obs`, so no n-step window spans a gap in the log.
        `action_mask` marks the actions that each `next_obs` allows. Logs are refused if some
        would be pushed out of replay before any update could learn from them.
        """
        self._require_goals()
        self._logs = self._logs or LoggedSteps(
            self._new_episodes(1, LOGS), self._experience, self._spaces
        )
        columns = (obs, actions, rewards, next_obs, terminated, truncated)
        self._logs.add(self.executor, columns, action_mask)
        if not (self._counts[STEPS] or self.episodes.running.any()):
            self.executor.learner.begin_on_logs()
        self._check_support(self._logs.episode)

    def update(self, n: int = 1) -> dict[str, float]:
        """Make `n` updates now, and return the last one's losses."""
        n = positive_count(n, "n")
        while True:
            made, losses = self._update_up_to(n)
            if not (n := n - made):
                return losses

    @learning
    def _update_up_to(self, n: int) -> tuple[int, dict[str, float]]:
        self._replay.open()
        if not len(self._replay):
            raise CallOrderError("Replay is empty. Call step or add_transitions before update.")
        if not self.scales.is_settled:
            self.scales.settle(self.executor.learner, self._replay)
        made = 0
        while made < n and not (made and self.lock.is_wanted()):
            self.executor.update(self._replay, self._clock.tick_update())
            if self._counts[DUE]:
                self._counts[DUE] = 0
                self.executor.sync_targets()
            made += 1
        return made, self.executor.losses()

    @replacing
    def reset(self) -> None:
        """Start over: empty replay, no steps, no episode and new networks."""
        self.scales.clear()
        self._make_networks()
        self._forget()
        self.lock.cut_short = False

    @learning
    def reset_nets_and_opts(self) -> None:
        """New networks, targets and optimizer state. Replay and `total_steps` stay."""
        self._make_networks()
        self._counts[SINCE_COPY], self.scales.is_settled = 0, False
        if len(self._replay) and not self._counts[STEPS]:
            self.executor.learner.begin_on_logs()
