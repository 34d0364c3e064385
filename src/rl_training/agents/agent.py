"""The agent: it acts, stores and updates, for a user's own loop and for the managed one."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import nn

from rl_training.agents import saving
from rl_training.agents.clock import (
    DUE,
    EPISODE_END,
    EXPERIENCE,
    LEAD,
    RELABELLING,
    SINCE_COPY,
    STEPS,
    TARGET_COPY,
    UPDATE,
    Clock,
)
from rl_training.agents.episodes import Episodes, Experience
from rl_training.agents.hindsight import Hindsight
from rl_training.agents.locking import AgentLock, learning, reading, replacing, stepping
from rl_training.agents.logs import LoggedSteps
from rl_training.agents.prediction import Predictor
from rl_training.agents.saving import FilePath
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.backends.executor import Executor
from rl_training.config.fields import positive_count
from rl_training.config.settings import Settings, fixed_setting
from rl_training.config.train import AgentOptions
from rl_training.data.agent_replay import AgentReplay
from rl_training.data.normalizer import Normalizer
from rl_training.data.origins import LOGS
from rl_training.envs.actions import Actions, actions_from
from rl_training.envs.goals import Goals
from rl_training.envs.observations import Observations, observations_from
from rl_training.envs.steps import Steps
from rl_training.envs.values import as_numbers, flags_of, one_flag
from rl_training.errors import CallOrderError, InputError, warn
from rl_training.storage.file import Checkpoint, read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors, count, read_into

Self = TypeVar("Self", bound="Agent")

_ARGUMENTS = ("next_states", "dones", "final_states")


def _is_library_class(kind: type) -> bool:
    """A subclass of the user's may keep attributes of its own under any name."""
    return kind.__module__.startswith("rl_training.")


class Agent:
    """It is told of each step, in one environment or in N of them.

    Each step-wise method checks all of its input before it changes anything, and is then a few
    calls of `begin`, `store` and `act`. With discrete actions, `action_mask` marks the actions
    that a state allows. Calls from several threads take turns, and a signal waits for the call.
    """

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
        if settings.normalize_obs and not observations.layout.features:
            raise settings.error(
                "normalize_obs", "would be ignored, because there are only images."
            )
        self.normalizer: Normalizer | None = None
        if settings.normalize_obs:
            self.normalizer = Normalizer(observations.layout, tails=settings.normalize_tails)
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
        """An agent from `Agent`'s own arguments, whatever the signature of its class."""
        agent = cls.__new__(cls)
        Agent.__init__(agent, *parts)
        return agent

    def _make_networks(self) -> None:
        seed = int(self._rngs["networks"].integers(2**63))
        sizes = (self.observations.layout, self.actions.size)
        self.executor = Executor(
            self.spec, self._settings, self.options, *sizes, seed, self.normalizer
        )
        self.predictor = Predictor(
            self.spec.name, self.executor, self._spaces, self._rngs["predicting"], self.lock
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
        self._experience = Experience(self._replay, self.normalizer, self._clock, self._hindsight)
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
                if due & UPDATE:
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

    # One environment

    @stepping
    def start(self, state: Any, deterministic: bool = False, *, action_mask: Any = None) -> Any:
        """Begin an episode and return the first action. An unfinished one counts as truncated."""
        steps = self._steps if self._steps.rows == 1 else Steps(*self._spaces, 1)
        steps.put_obs(0, state, action_mask, False, "state")
        if steps is not self._steps:
            self.set_rows(1)
        self._steps, self._started, steps.first[0] = steps, True, True
        self.begin(steps)
        self.act(deterministic)
        return self.actions.decode(self._first_action)

    @stepping
    def step(
        self,
        reward: Any,
        state: Any,
        done: Any = False,
        deterministic: bool = False,
        *,
        applied_action: Any = None,
        action_mask: Any = None,
    ) -> Any:
        """Store the step, update if due, and return the next action.

        `done` means terminated, and `start` must come next. For a time limit, use `truncate`.
        """
        done = done if type(done) is bool else one_flag(done, "done")
        self._running_one("step").put(0, state, action_mask, reward, done, False, "state")
        self._store_one(applied_action, done)
        self.act(deterministic)
        return self.actions.decode(self._first_action)

    @stepping
    def end(self, reward: Any, *, applied_action: Any = None) -> None:
        """Store the step that terminated the episode, and update if due."""
        self._require_no_goals("Call step(reward, state, done=True).")
        self._running_one("end").put_last(self.episodes.obs, reward)
        self._store_one(applied_action, True)

    @stepping
    def truncate(
        self, reward: Any, state: Any, *, applied_action: Any = None, action_mask: Any = None
    ) -> None:
        """End an episode that was only cut short, so that the value of `state` still counts."""
        self._running_one("truncate").put(0, state, action_mask, reward, False, True, "state")
        self._store_one(applied_action, True)

    def _running_one(self, method: str) -> Steps:
        episodes = self.episodes
        if episodes.rows != 1:
            if self._started or episodes.running.any():
                raise CallOrderError(
                    f"{episodes.rows} environments were started. Use {method}_batch."
                )
        elif self._running[0]:
            return self._steps
        raise CallOrderError(f"No episode is running. Call start before {method}.")

    def _store_one(self, applied: Any, ended: bool) -> None:
        if applied is not None:
            self._apply(as_numbers(applied, "applied_action")[None], "applied_action")
        if ended:
            self._started = False
        self.store(self._steps, 0, 1)

    def _apply(self, actions: Any, what: str = "applied_actions") -> None:
        if actions is not None:
            self.episodes.actions[:] = self.actions.encode_batch(actions, self.episodes.rows, what)

    # N environments

    @stepping
    def start_batch(
        self, states: Any, deterministic: bool = False, *, mask: Any = None, action_mask: Any = None
    ) -> np.ndarray:
        """`start` for N environments, or for the rows in `mask`. The others keep their actions."""
        partial, steps = mask is not None and self._started, self._steps
        rows = len(
            self.observations.encode_batch(states, "states", steps.rows if partial else None)
        )
        chosen = np.ones(rows, bool) if mask is None else flags_of(mask, rows, "mask")
        if not partial and not chosen.all():
            raise CallOrderError("Call start_batch for all environments before using a mask.")
        steps = steps if rows == steps.rows else Steps(*self._spaces, rows)
        steps.put_resets(states, action_mask, chosen, "states")
        if steps is not self._steps:
            self.set_rows(rows)
        self._steps, self._started, episodes = steps, True, self.episodes
        if chosen.any():
            kept = episodes.actions[~chosen], episodes.arrays.next_memory[~chosen]
            self.begin(steps)
            self.act(deterministic)
            episodes.actions[~chosen], episodes.arrays.next_memory[~chosen] = kept
        return self.actions.decode_batch(episodes.actions)

    @stepping
    def step_batch(
        self,
        rewards: Any,
        next_states: Any,
        dones: Any,
        deterministic: bool = False,
        *,
        truncated: Any = None,
        final_states: Any = None,
        applied_actions: Any = None,
        action_mask: Any = None,
        final_action_mask: Any = None,
    ) -> np.ndarray:
        """`step` for N environments. `dones` means terminated, and wins over `truncated`.

        What follows the end of an episode depends on the agent's `autoreset`. With `next_step`,
        that environment's next row is its reset. With `same_step`, `next_states` holds the reset,
        and `final_states` and `final_action_mask` the true last state. With `disabled`, call
        `start_batch(mask=...)`.
        """
        steps, mode = self._running_rows("step_batch"), self.options.autoreset
        waiting = ~self.episodes.running
        if mode != "next_step" and waiting.any():
            raise CallOrderError(
                f"The episodes of rows {np.flatnonzero(waiting).tolist()} have ended. "
                "Call start_batch(states, mask=...)."
            )
        if mode != "same_step" and final_states is not None:
            raise InputError(f"final_states needs autoreset='same_step', but it is {mode!r}.")
        if mode == "same_step" and final_states is None and np.any(dones):
            self._require_no_goals("Pass final_states.")
        step = (
            next_states,
            rewards,
            dones,
            [False] * steps.rows if truncated is None else truncated,
        )
        finals = (final_states, final_action_mask) if mode == "same_step" else None
        steps.put_batch(step, action_mask, waiting, finals, _ARGUMENTS)
        self._apply(applied_actions)
        if truncated is None and not self._warned_of_truncated:
            self._warned_of_truncated = True
            warn(
                "step_batch was called without truncated=, so it cannot see time limits. Pass the "
                "environment's terminated flags as dones, and its truncated flags as truncated."
            )
        self.store(steps, 0, steps.rows)
        if steps.take_resets():
            self.begin(steps)
        return self.actions.decode_batch(self.act(deterministic))

    @stepping
    def end_batch(self, rewards: Any, *, applied_actions: Any = None) -> None:
        """`end` for N environments."""
        self._require_no_goals("Call step_batch.")
        self._running_rows("end_batch").put_endings(rewards, self.episodes.obs, None, True)
        self._store_endings(applied_actions)

    @stepping
    def truncate_batch(
        self, rewards: Any, states: Any, *, applied_actions: Any = None, action_mask: Any = None
    ) -> None:
        """`truncate` for N environments."""
        steps = self._running_rows("truncate_batch")
        steps.put_endings(rewards, *steps.checked(states, action_mask, True, "states"), False)
        self._store_endings(applied_actions)

    def _running_rows(self, method: str) -> Steps:
        if not self._started:
            raise CallOrderError(f"No episodes are running. Call start_batch before {method}.")
        return self._steps

    def _store_endings(self, applied: Any) -> None:
        self._apply(applied)
        self._started = False
        self.store(self._steps, 0, self._steps.rows)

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
        return self.predictor.predict(state, step, action_mask, episode_start)

    @reading
    def q_values(self, state: Any) -> np.ndarray:
        """Each action's expected return: (num_actions,), or (N, num_actions) for a batch.

        A recurrent agent reads `predict`'s memory, and leaves it as it is.
        """
        return self.predictor.q_values(state)

    @reading
    def return_distribution(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        """Possible returns and their probabilities.

        C51 gives (n_atom,) and (num_actions, n_atom). QR-DQN gives (num_actions, n_quantiles)
        twice. Categorical critics give (n_atom,) twice, for the greedy action.
        """
        return self.predictor.return_distribution(state)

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
        `action_mask` marks the actions that each `next_obs` allows. It warns if logged steps
        are pushed out of replay before any update could learn from them.
        """
        self._require_goals()
        self._logs = self._logs or LoggedSteps(
            self._new_episodes(1, LOGS), self._experience, self._spaces
        )
        columns = (obs, actions, rewards, next_obs, terminated, truncated)
        self._logs.add(self.executor, columns, action_mask)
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
        if self.normalizer is not None:
            self.normalizer.clear()
        self._make_networks()
        self._forget()
        self.lock.cut_short = False

    @learning
    def reset_nets_and_opts(self) -> None:
        """New networks, targets and optimizer state. Replay and `total_steps` stay."""
        self._make_networks()
        self._counts[SINCE_COPY] = 0

    # Saving

    @reading
    def save(self, filepath: FilePath) -> None:
        """Write everything, replay included, to one file at exactly this path."""
        write_checkpoint(saving.writable(filepath), {"agent": self.state()})

    @replacing
    def load(self, filepath: FilePath, *, sync_targets: bool = True) -> None:
        """Restore a saved agent, settings included, and copy its networks into its targets.

        With `sync_targets=False` the saved targets stay, and training goes on bit for bit.
        The agent keeps its own device, backend and threads. If loading fails, it is unchanged.
        """
        checkpoint = read_checkpoint(Path(filepath))
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["agent"]
            spaces = self._described_spaces()
            saving.require_same_shape(saved, checkpoint.path, self.spec, self._settings, spaces)
            options = self.options.replace(autoreset=saved["options"]["autoreset"])
        loaded = self.restored(checkpoint, self.spec, options, not sync_targets)
        loaded.replay.open()  # now, while a damaged file can still be refused
        if sync_targets:
            loaded.executor.sync_targets()
        ours = self._settings.active() | {"autoreset": self.options.autoreset}
        theirs = loaded.settings.active() | {"autoreset": options.autoreset}
        if changes := [f"{key}={value}" for key, value in theirs.items() if ours.get(key) != value]:
            warn(f"The settings saved in {filepath} replace this agent's: {', '.join(changes)}.")
        self.become(loaded)

    @replacing
    def become(self, other: "Agent") -> None:
        """Take over all that `other` has, which must not be used again."""
        other.predictor.lock = self.lock  # other threads may be waiting for it
        vars(self).update(vars(other), lock=self.lock)
        self.lock.cut_short = False

    @reading
    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        # Copied piece by piece, the modules and the kernels would stop sharing their buffers.
        state = Checkpoint(Path("a copy"), "", {"agent": self.state()}, [])
        twin = self.restored(state, self.spec, self.options)
        twin.replay.open()  # before this agent adds to it
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("Agents cannot be pickled. Use save(path) and rl_training.load(path).")

    def _described_spaces(self) -> Tree:
        return {"observations": self.observations.describe(), "actions": self.actions.describe()}

    def state(self, with_experience: bool = True) -> Tree:
        """Its arrays are the agent's own, so they hold only while the lock is held."""
        self.lock.require_whole()
        core = {
            "surroundings": saving.surroundings(self.executor.placement),
            "total_steps": self._counts[STEPS],
            "since_target_copy": self._counts[SINCE_COPY],
            "schedule_lead": self._counts[LEAD],
            "warned_of_support": self._warned_of_support,
            "masked": self.masked,
            "rngs": {name: rng.bit_generator.state for name, rng in self._rngs.items()},
            "learner": self.executor.state(),
            "normalizer": self.normalizer and self.normalizer.state(),
            "return_range": self._replay.return_range,
            "ends_at_goal": self._hindsight and self._hindsight.ends_at_goal,
            "experience": None,
        }
        if with_experience:
            core["experience"] = {
                "steps": self._counts[EXPERIENCE],
                "replay": self._replay.state(),
                "episodes": self.episodes.state(),
            }
        return {
            "algo": self.spec.name,
            "learner": type(self.executor.learner).__name__,
            "settings": self._settings.active(),
            "options": self.options.model_dump(),
            **self._described_spaces(),
            "started": self._started and with_experience,
            "core": core,
        }

    @classmethod
    def restored(
        cls: type[Self],
        checkpoint: Checkpoint,
        spec: AlgorithmSpec,
        options: AgentOptions,
        expect_exact: bool = True,
    ) -> Self:
        """The saved agent. Its replay is read when that is opened."""
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["agent"]
            spaces = observations_from(saved["observations"]), actions_from(saved["actions"])
            if spaces[1].continuous != spec.settings.continuous:
                raise ValueError("its actions do not fit its algorithm")
            agent = cls.of(spec, spec.settings(**saved["settings"]), options, *spaces)
            agent._restore(saved, checkpoint.path, expect_exact)  # noqa: SLF001 (its own class)
        return agent

    def _restore(self, saved: Tree, path: Path, expect_exact: bool) -> None:
        core, self._started = saved["core"], bool(saved["started"])
        self._counts[STEPS] = count(core["total_steps"])
        self._counts[SINCE_COPY] = count(core["since_target_copy"])
        self._counts[LEAD] = count(core["schedule_lead"])
        self.masked, self._warned_of_support = bool(core["masked"]), bool(core["warned_of_support"])
        for name, rng in self._rngs.items():
            rng.bit_generator.state = core["rngs"][name]
        self.executor.restore(core["learner"])
        if self.normalizer is not None:
            self.normalizer.restore(core["normalizer"])
        if self._replay.return_range is not None:
            read_into(self._replay.return_range, core["return_range"])
        if self._hindsight is not None:
            self._hindsight.ends_at_goal = bool(core["ends_at_goal"])
        if (experience := core["experience"]) is not None:
            self._counts[EXPERIENCE] = count(experience["steps"])
            self._make_rows(max(1, count(experience["episodes"]["running"].shape[0])))
            self.episodes.restore(experience["episodes"], self.actions)
        changes = saving.changes_since(core["surroundings"], self.executor.placement)
        self._replay.restore_on_open(
            experience and experience["replay"], path, changes * expect_exact
        )
