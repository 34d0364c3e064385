"""The one agent: how it acts, stores and updates, whoever owns the loop."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import nn

from rl_training.agents import saving
from rl_training.agents.clock import DUE, EPISODE_END, LEAD, SINCE_COPY, STEPS, TARGET_COPY, UPDATE
from rl_training.agents.episodes import Episodes
from rl_training.agents.locking import AgentLock, learning, reading, replacing, stepping
from rl_training.agents.parts import Parts
from rl_training.agents.saving import FilePath
from rl_training.compiler.intrinsics import current, in_python
from rl_training.config.fields import positive_count
from rl_training.config.settings import Settings, fixed_setting
from rl_training.envs.steps import Steps
from rl_training.errors import CallOrderError, InputError, warn
from rl_training.spaces.values import flags_of, one_flag
from rl_training.storage.file import read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors

Self = TypeVar("Self", bound="Agent")

_ARGUMENTS = ("next_states", "dones", "final_states")


class Agent:
    """Learns from the steps that it is told of, in one environment or in N of them.

    Each method checks all of its input before it changes anything. Calls from several threads take
    turns, and a signal's handler waits for the call to end. These keywords recur:

    - `deterministic`: act greedily, with no exploration.
    - `action_mask`: with discrete actions, marks the actions that the state allows.
    - `applied_action`: the action that was really taken, if a limiter changed the agent's.
    - `info`: the step's `info`. It is required with `info_fields`, and unused without.

    Examples:
        >>> agent = DQNAgent(state_shape=4, num_actions=2)
        >>> action = agent.start(env.reset()[0])
        >>> state, reward, terminated, truncated, _ = env.step(action)
        >>> action = agent.step(reward, state, terminated)
    """

    def __init__(self, parts: Parts) -> None:
        self.lock, self._warned_of_truncated = AgentLock(), False
        self.take(parts)
        self._fixed_names = parts.settings.fixed_names() - vars(self).keys()

    @classmethod
    def of(cls: type[Self], parts: Parts) -> Self:
        """An agent of this class, whatever arguments its constructor has."""
        agent = cls.__new__(cls)
        Agent.__init__(agent, parts)
        return agent

    @replacing
    def take(self, parts: Parts) -> None:
        """Go on with these parts, which no other agent may use again."""
        self.take_in_run(parts)

    def take_in_run(self, parts: Parts) -> None:
        """The same for the managed run that is stepping this agent, and holds its lock."""
        self.parts, self.spec, self.options = parts, parts.spec, parts.options
        self.policy, self.executor, self.replay = parts.policy, parts.executor, parts.replay
        self.observations, self.actions = parts.observations, parts.actions
        self.scales, self.normalizer = parts.scales, parts.scales.normalizer
        self._counts, self._goals = parts.clock.counts, parts.goals
        self._gradient_steps = parts.settings.gradient_steps
        self.policy.mutex, self.lock.cut_short = self.lock.mutex, False

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = type(self).__module__.startswith("rl_training.")  # a subclass may use any name
        if is_ours and name in vars(self).get("_fixed_names", ()):
            raise fixed_setting(f"agent.{name}")
        super().__setattr__(name, value)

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
        """The algorithm's settings. They are fixed when the agent is made."""
        return self.parts.settings

    @property
    def backend(self) -> str:
        """`fused` or `torch`."""
        return self.executor.placement.backend

    @property
    def precision(self) -> str:
        """`float32`, or `bfloat16` if the large products of its updates take that."""
        return self.executor.precision

    @property
    def episodes(self) -> Episodes:
        return self.parts.episodes

    @property
    def masked(self) -> bool:
        """Whether an episode has come with an action mask."""
        return self.parts.masked

    @property
    @reading
    def networks(self) -> dict[str, nn.Module]:
        """The live torch modules, on either backend.

        A trainable `name` has a `name_target`. Your own learner's other modules have the names of
        its attributes.
        """
        self.executor.expect_changes()
        return self.executor.networks()

    @reading
    def explain(self) -> str:
        """Says what of the update is compiled, what is not and why, and where its time goes."""
        return self.executor.explain()

    def use_goals_of(self, env: Any) -> None:
        """For `hindsight`: the environment whose `compute_reward` to call. It is not saved."""
        if self._goals is None:
            raise InputError("use_goals_of would be ignored, because hindsight is false.")
        self._goals.judge_by(env)

    @in_python
    def _require_goals(self) -> None:
        if self._goals is not None and not self._goals.has_judge:
            raise CallOrderError("Hindsight needs the environment. Call use_goals_of(env) first.")

    def _require_no_goals(self, remedy: str) -> None:
        if self._goals is not None:
            raise InputError(f"Hindsight needs the state that an episode ends in. {remedy}")

    # The way of every step, in a managed run and in the step-wise methods. A managed run compiles
    # `begin`, `act` and `store` into its loop.

    def new_steps(self, rows: int) -> Steps:
        """Arrays for what `rows` environments return, as `begin` and `store` take them."""
        return self.parts.new_steps(rows)

    def set_rows(self, rows: int, steps: Steps | None = None) -> None:
        """End all episodes as truncated, and make room for `rows` environments."""
        self.parts.episodes.cut(self.parts.steps)
        if rows != self.parts.episodes.rows:
            self.parts.make_rows(steps or self.new_steps(rows))

    def begin(self, steps: Steps) -> None:
        """Begin an episode in each row of `steps.first`."""
        if self._goals is not None:
            self._require_goals()
        if current(steps.masked):
            self.parts.masked = True
        if not self._counts[STEPS]:
            self._begin_first_episode()
        self.parts.episodes.begin(steps)

    @in_python
    def _begin_first_episode(self) -> None:
        self.executor.follow_edits()
        self.executor.learner.begin_first_episode()

    def act(self, deterministic: bool = False, uniform: bool = False) -> np.ndarray:
        """Choose every row's next action, in the learner's units. The array is reused."""
        episodes = self.parts.episodes
        if (holds := episodes.holds) is not None and holds.ages.all():
            holds.keep()
            return episodes.actions
        if episodes.repeats:
            episodes.repeats.advance()
        if deterministic:
            self.executor.act(episodes.arrays, None)
            episodes.explorer.greedy()
        elif uniform:
            if episodes.has_memory:  # replay needs it anyway
                self.executor.act(episodes.arrays, None)
            episodes.explorer.uniform()
        else:
            episodes.explore(self.executor, self._counts[STEPS])
        if episodes.windows is not None:
            episodes.windows.place()
        if holds is not None:
            holds.keep()
        return episodes.actions

    def store(self, steps: Steps, start: int, stop: int) -> None:
        """Take in these rows of `steps`, and make each update at the row where it falls due."""
        episodes, counts, executor = self.parts.episodes, self._counts, self.executor
        if self._goals is not None:
            self._require_goals()
        if current(steps.masked):
            self.replay.masked = True
        while start < stop:
            steps.stored = start = episodes.store(steps, start, stop)
            if due := counts[DUE]:
                counts[DUE] = 0
                if due > UPDATE | TARGET_COPY | EPISODE_END:
                    episodes.tend(due, executor.learner)
                if due & UPDATE:
                    if not current(self.scales.is_settled):
                        self.scales.settle(executor.learner, self.replay)
                    for _ in range(self._gradient_steps):
                        executor.update(self.replay, counts[STEPS] + counts[LEAD])
                if due & TARGET_COPY:
                    executor.sync_targets()
                if due & EPISODE_END:
                    executor.end_episode(float(episodes.last_return[0]))
        watch = episodes.support
        if watch and watch.has_advice() and not current(self.parts.warned_of_support):
            self._check_support(episodes)

    @in_python
    def _check_support(self, episodes: Episodes) -> None:
        watch = None if self.parts.warned_of_support else episodes.support
        if watch and (advice := watch.advice()):
            self.parts.warned_of_support = True
            warn(advice)

    def has_seen(self, obs: np.ndarray) -> bool:
        """Whether an episode may have begun with `obs`. Replay tells, unless it has lost steps."""
        replay, features = self.replay, self.observations.layout.split(obs)[0]
        waiting, holds = self.episodes.state()["windows"]["obs"], self.episodes.holds
        waiting = np.concatenate([waiting, holds.obs]) if holds else waiting
        found = (replay.fields.obs[: len(replay), : len(features)] == features).all(1).any()
        found |= (waiting[:, : len(obs)] == obs).all(1).any()
        return bool(found) or replay.added > replay.capacity

    # One environment

    @stepping
    def start(self, state: Any, deterministic: bool = False, *, action_mask: Any = None) -> Any:
        """Begin an episode in `state`, and return the first action.

        An unfinished episode counts as truncated.
        """
        parts = self.parts
        steps = parts.steps if parts.steps.rows == 1 else self.new_steps(1)
        steps.put_obs(0, state, action_mask, False, "state")
        if steps is not parts.steps:
            self.set_rows(1, steps)
        parts.started = steps.first[0] = True
        self.begin(steps)
        self.act(deterministic)
        return self.actions.decode(parts.first_action)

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
        info: Any = None,
    ) -> Any:
        """Store what the last action led to, update if that is due, and return the next action.

        `done` means terminated, and `start` must come next. For a time limit, use `truncate`.
        """
        done = done if type(done) is bool else one_flag(done, "done")
        self._running_one("step").put(0, state, action_mask, reward, done, False, "state")
        self._store_one(applied_action, info, done)
        self.act(deterministic)
        return self.actions.decode(self.parts.first_action)

    @stepping
    def end(self, reward: Any, *, applied_action: Any = None, info: Any = None) -> None:
        """Store the step that terminated the episode, and update if that is due."""
        self._require_no_goals("Call step(reward, state, done=True).")
        self._running_one("end").put_last(self.episodes.present, reward)
        self._store_one(applied_action, info, True)

    @stepping
    def truncate(
        self,
        reward: Any,
        state: Any,
        *,
        applied_action: Any = None,
        action_mask: Any = None,
        info: Any = None,
    ) -> None:
        """End an episode that was only cut short, so that the value of `state` still counts."""
        self._running_one("truncate").put(0, state, action_mask, reward, False, True, "state")
        self._store_one(applied_action, info, True)

    def _running_one(self, method: str) -> Steps:
        episodes = self.parts.episodes
        if episodes.rows != 1:
            if self.parts.started or episodes.running.any():
                problem = f"{episodes.rows} environments were started. Use {method}_batch."
                raise CallOrderError(problem)
        elif episodes.running_flags[0]:
            return self.parts.steps
        raise CallOrderError(f"No episode is running. Call start before {method}.")

    def _store_one(self, applied: Any, info: Any, ended: bool) -> None:
        steps = self.parts.steps
        if steps.info_fields.width:
            steps.info_fields.read(info, steps.info[0])
        if applied is not None:
            self._apply([applied], "applied_action")
        if ended:
            self.parts.started = False
        self.store(steps, 0, 1)

    def _apply(self, actions: Any, what: str = "applied_actions") -> None:
        if actions is not None:
            self.episodes.actions[:] = self.actions.encode_batch(actions, self.episodes.rows, what)

    # N environments

    @stepping
    def start_batch(
        self, states: Any, deterministic: bool = False, *, mask: Any = None, action_mask: Any = None
    ) -> np.ndarray:
        """`start` for N environments, or for the rows in `mask`. The others keep their actions."""
        partial, steps = mask is not None and self.parts.started, self.parts.steps
        rows = steps.rows if partial else None
        rows = len(self.observations.encode_batch(states, "states", rows))
        chosen = np.ones(rows, bool) if mask is None else flags_of(mask, rows, "mask")
        if not partial and not chosen.all():
            raise CallOrderError("Call start_batch for all environments before using a mask.")
        steps = steps if rows == steps.rows else self.new_steps(rows)
        steps.put_resets(states, action_mask, chosen, "states")
        if steps is not self.parts.steps:
            self.set_rows(rows, steps)
        self.parts.started, episodes = True, self.episodes
        if chosen.any():
            arrays = [episodes.actions, episodes.arrays.next_memory]
            arrays += [episodes.holds.decided] if episodes.holds else []
            kept = [array[~chosen] for array in arrays]
            self.begin(steps)
            self.act(deterministic)
            for array, values in zip(arrays, kept, strict=True):
                array[~chosen] = values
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
        info: Any = None,
    ) -> np.ndarray:
        """`step` for N environments. `dones` means terminated, and wins over `truncated`.

        What follows the end of an episode depends on the agent's `autoreset`. With `next_step`,
        that environment's next row is its reset. With `same_step`, `next_states` holds the reset,
        and `final_states` and `final_action_mask` the true last state. With `disabled`, call
        `start_batch(mask=...)`. `info` is a vector environment's, or a list with each row's.
        """
        steps, mode = self._running_rows("step_batch"), self.options.autoreset
        waiting = ~self.parts.episodes.running
        if mode != "next_step" and waiting.any():
            raise CallOrderError(
                f"The episodes of rows {np.flatnonzero(waiting).tolist()} have ended. "
                "Call start_batch(states, mask=...)."
            )
        if mode != "same_step" and final_states is not None:
            raise InputError(f"final_states needs autoreset='same_step', but it is {mode!r}.")
        if mode == "same_step" and final_states is None and np.any(dones):
            self._require_no_goals("Pass final_states.")
        cuts = [False] * steps.rows if truncated is None else truncated
        finals = (final_states, final_action_mask) if mode == "same_step" else None
        if steps.info_fields.width:
            steps.info_fields.read_batch(info, ~waiting, steps.info)
        step = (next_states, rewards, dones, cuts)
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
    def end_batch(self, rewards: Any, *, applied_actions: Any = None, info: Any = None) -> None:
        """`end` for N environments."""
        self._require_no_goals("Call step_batch.")
        self._running_rows("end_batch").put_endings(rewards, self.episodes.present, None, True)
        self._store_endings(applied_actions, info)

    @stepping
    def truncate_batch(
        self,
        rewards: Any,
        states: Any,
        *,
        applied_actions: Any = None,
        action_mask: Any = None,
        info: Any = None,
    ) -> None:
        """`truncate` for N environments."""
        steps = self._running_rows("truncate_batch")
        steps.put_endings(rewards, *steps.checked(states, action_mask, True, "states"), False)
        self._store_endings(applied_actions, info)

    def _running_rows(self, method: str) -> Steps:
        if not self.parts.started:
            raise CallOrderError(f"No episodes are running. Call start_batch before {method}.")
        return self.parts.steps

    def _store_endings(self, applied: Any, info: Any) -> None:
        steps = self.parts.steps
        steps.info_fields.read_batch(info, self.episodes.running, steps.info)
        self._apply(applied)
        self.parts.started = False
        self.store(steps, 0, steps.rows)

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

        With `recurrent`, `history` or `action_repeat`, it remembers earlier calls, apart from
        training. `episode_start`, one flag or one for each row, clears that memory.
        """
        step = None if deterministic else self.total_steps
        return self.policy.predict(state, step, action_mask, episode_start)

    @reading
    def q_values(self, state: Any) -> np.ndarray:
        """Each action's expected return: (num_actions,), or (N, num_actions) for a batch.

        An agent with a memory reads `predict`'s memory, and leaves it as it is.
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
        info: Any = None,
    ) -> None:
        """Put logged steps into replay, as columns in time order and in the environment's units.

        An episode also counts as truncated at the last step given, and wherever the next row's
        `obs` is not this row's `next_obs`, so no n-step transition spans a gap in the log.
        `action_mask` marks the actions that each `next_obs` allows, and `info` has a column for
        each key. Logs are refused if some would be pushed out of replay before any update.
        """
        self._require_goals()
        logs, columns = self.parts.logs(), (obs, actions, rewards, next_obs, terminated, truncated)
        logs.add(self.executor, columns, action_mask, info)
        if not (self._counts[STEPS] or self.episodes.running.any()):
            self.executor.learner.begin_on_logs()
        self._check_support(logs.episode)

    def update(self, n: int = 1) -> dict[str, float]:
        """Make `n` updates now, and return the last one's losses.

        Each counts as a step towards the next target copy, and on the schedules of the learning
        rate and beta. With `train_frequency=None`, those follow steps or updates, whichever lead.
        """
        n = positive_count(n, "n")
        while True:
            made, losses = self._update_up_to(n)
            if not (n := n - made):
                return losses

    @learning
    def _update_up_to(self, n: int) -> tuple[int, dict[str, float]]:
        self.replay.open()
        if not len(self.replay):
            raise CallOrderError("Replay is empty. Call step or add_transitions before update.")
        if not self.scales.is_settled:
            self.scales.settle(self.executor.learner, self.replay)
        made = 0
        while made < n and not (made and self.lock.is_wanted()):
            self.executor.update(self.replay, self.parts.clock.tick_update())
            if self._counts[DUE]:
                self._counts[DUE] = 0
                self.executor.sync_targets()
            made += 1
        return made, self.executor.losses()

    @replacing
    def reset(self) -> None:
        """Start over: empty replay, no steps, no episode and new networks."""
        self.take(self.parts.renewed())

    @learning
    def reset_nets_and_opts(self) -> None:
        """New networks, targets and optimizer state. Replay and `total_steps` stay."""
        self.parts.make_networks()
        self.policy, self.executor = self.parts.policy, self.parts.executor
        self.policy.mutex = self.lock.mutex
        self._counts[SINCE_COPY], self.scales.is_settled = 0, False
        if len(self.replay) and not self._counts[STEPS]:
            self.executor.learner.begin_on_logs()

    # Saving

    def state(self, with_experience: bool = True) -> Tree:
        """Its arrays are the agent's own, so they hold only while the lock is held."""
        self.lock.require_whole()
        return self.parts.state(with_experience)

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
        checkpoint, spaces = read_checkpoint(Path(filepath)), self.parts.described_spaces()
        with checkpoint_errors(checkpoint.path):
            saved = checkpoint.tree["agent"]
            saving.require_same_shape(saved, checkpoint.path, self.spec, self.settings, spaces)
            saving.require_same_constraints(saved, checkpoint.path, self.parts.constraints)
            options = self.options.replace(autoreset=saved["options"]["autoreset"])
            options = saving.with_saved_precision(options, saved)
        parts = Parts.restored(saved, checkpoint.path, self.spec, options, not sync_targets)
        parts.replay.open()  # now, while a damaged file can still be refused
        if sync_targets:
            parts.executor.sync_targets()
        ours = self.settings.active() | {"autoreset": self.options.autoreset}
        theirs = parts.settings.active() | {"autoreset": options.autoreset}
        if changes := [f"{key}={value}" for key, value in theirs.items() if ours.get(key) != value]:
            warn(f"The settings saved in {filepath} replace this agent's: {', '.join(changes)}.")
        self.take(parts)

    def _copy_parts(self, settings: Settings) -> Parts:
        """Copied piece by piece, the modules and the kernels would stop sharing their buffers."""
        state = self.state() | {"settings": settings.active()}
        options = saving.with_saved_precision(self.options, state)
        parts = Parts.restored(state, Path("a copy"), self.spec, options, exact=False)
        parts.replay.open()  # before this agent adds to it
        return parts

    @reading
    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self.of(self._copy_parts(self.settings))

    @replacing
    def change_schedules(self, settings: Settings) -> None:
        """Go on with settings that differ only in when things happen, or in replay's size."""
        parts = self._copy_parts(settings)
        if self.executor.lent:
            parts.executor.adopt(self.executor)
        self.take(parts)

    def __reduce__(self) -> Any:
        raise TypeError("Agents cannot be pickled. Use save(path) and rl_training.load(path).")
