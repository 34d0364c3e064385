"""The one agent core. It joins an explorer, the n-step queues, replay and a learner.

Everything here is in the learner's units and has been checked. Each environment is a row. Steps
are taken in one at a time, so every clock ticks the same way whatever the number of rows.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_training.agents.brain import Brain
from rl_training.agents.exploration import explorer_for
from rl_training.agents.recipe import Recipe
from rl_training.agents.support import SupportWatch
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.data.n_step import AgentAccumulator
from rl_training.data.replay import AgentReplay
from rl_training.envs.actions import Actions
from rl_training.errors import TrainingError, warn
from rl_training.machine import cpu_name, versions
from rl_training.storage.tree import Tree, count, read, understanding

_LOGGED = -1  # the row under which `SupportWatch` sees logged steps


class Core:
    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        options: AgentOptions,
        obs_size: int,
        actions: Actions,
    ) -> None:
        self.recipe, self.settings, self.options = recipe, settings, options
        self._obs_size, self._actions = obs_size, actions
        seeds = np.random.SeedSequence(options.seed).spawn(4)
        names = ("networks", "replay", "acting", "predicting")
        self._rngs = dict(zip(names, map(np.random.default_rng, seeds), strict=True))
        self.explorer = explorer_for(settings, actions.size)
        self._target_interval = getattr(settings, "target_update_interval", 0)
        self.renew_networks()
        support = self.brain.learner.support
        self._watch = None if support is None else SupportWatch(support.tolist(), settings.gamma)
        self.forget()

    def renew_networks(self) -> None:
        seed = int(self._rngs["networks"].integers(2**63))
        sizes = (self._obs_size, self._actions.size)
        self.brain = Brain(self.recipe, self.settings, self.options, *sizes, seed)
        self._since_target_copy = 0

    def forget(self) -> None:
        """Drop all experience, and turn the clocks back."""
        self.total_steps = 0
        self.steps_in_replay = 0  # logged steps too, and those that are queued or overwritten
        self._fill_replay: Callable[[AgentReplay], None] | None = None
        vars(self).pop("replay", None)
        self._make_rows(1)

    @cached_property
    def replay(self) -> AgentReplay:
        """Made, or read from the checkpoint, on first use: acting alone needs none."""
        shapes = (self._obs_size, self._actions.stored_shape)
        replay = AgentReplay(self.settings.buffer_capacity, *shapes, seed=self._rngs["replay"])
        if self._fill_replay is not None:
            self._fill_replay(replay)
            self._fill_replay = None
        return replay

    # Episodes

    def _make_rows(self, rows: int) -> None:
        self.obs: list[np.ndarray | None] = [None] * rows  # None between episodes
        self.pending: list[Any] = [None] * rows  # the action last chosen
        self._queues = AgentAccumulator(rows, self.settings.n_step, self.settings.gamma)

    def set_rows(self, rows: int) -> None:
        """Cut all unfinished episodes short, and make room for `rows` environments."""
        for row in range(len(self.obs)):
            self.cut(row)
        self._make_rows(rows)

    def cut(self, row: int) -> None:
        """End the row's episode, if it has one, as truncated at its last stored step."""
        replay = self.replay
        for transition in self._queues.truncate(row):
            replay.add(**transition)
        self.obs[row] = None
        if self._watch is not None:
            self._watch.forget(row)

    def begin(self, row: int, obs: np.ndarray) -> None:
        self.cut(row)
        self.obs[row] = obs

    def observe(
        self, row: int, reward: float, next_obs: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        """Store what the row's pending action led to, and do whatever falls due."""
        replay, settings = self.replay, self.settings
        for transition in self._queues.add(
            row, self.obs[row], self.pending[row], reward, next_obs, terminated, truncated=truncated
        ):
            replay.add(**transition)
        self.obs[row] = None if terminated or truncated else next_obs
        self.total_steps += 1
        self.steps_in_replay += 1
        if settings.train_frequency:
            ready = self.steps_in_replay >= settings.learning_starts
            if ready and self.total_steps % settings.train_frequency == 0 and len(replay):
                for _ in range(settings.gradient_steps):
                    self.brain.update(replay)
            self._tick_target()
        if self._watch is not None:
            self._watch.add(row, reward, terminated, truncated)

    def add_logged(self, steps: Sequence[tuple[Any, Any, float, Any, bool, bool]]) -> None:
        """Store (obs, action, reward, next_obs, terminated, truncated), apart from every row."""
        replay, queue = self.replay, AgentAccumulator(1, self.settings.n_step, self.settings.gamma)
        for obs, action, reward, next_obs, terminated, truncated in steps:
            for transition in queue.add(
                0, obs, action, reward, next_obs, terminated, truncated=truncated
            ):
                replay.add(**transition)
        self.steps_in_replay += len(steps)
        if self._watch is not None:
            for _, _, reward, _, terminated, truncated in steps:
                self._watch.add(_LOGGED, reward, terminated, truncated)

    # Learning and acting

    def update_now(self) -> None:
        """An update that no step made due. It counts as a step for the target's clock."""
        self.brain.update(self.replay)
        self._tick_target()

    def _tick_target(self) -> None:
        self._since_target_copy += 1
        if self._since_target_copy == self._target_interval:
            self._since_target_copy = 0
            self.brain.learner.sync_targets()

    def choose(self, obs: np.ndarray, deterministic: bool, rng: str = "acting") -> Sequence[Any]:
        outputs = self.brain.outputs(obs)
        if not math.isfinite(outputs.item(0)):
            self.brain.require_finite()
            raise TrainingError("the network's output is not finite. Scale the observations down.")
        if deterministic:
            return self.explorer.greedy(outputs)
        return self.explorer.explore(outputs, self.total_steps, self._rngs[rng])

    def choose_uniformly(self, rows: int) -> Sequence[Any]:
        return self.explorer.uniform(rows, self._rngs["acting"])

    # Saving

    def surroundings(self) -> dict[str, Any]:
        """All that must be the same for a run to go on bit for bit."""
        placement = dataclasses.asdict(self.brain.placement)
        del placement["reason"]
        return {"cpu": cpu_name(), **placement, **versions()}

    def state(self, with_experience: bool) -> Tree:
        self.brain.require_finite()
        experience = None
        if with_experience:
            experience = {
                "steps": self.steps_in_replay,
                "replay": self.replay.state(),
                "rows": [self._row_state(row) for row in range(len(self.obs))],
            }
        return {
            "surroundings": self.surroundings(),
            "total_steps": self.total_steps,
            "since_target_copy": self._since_target_copy,
            "warned_of_support": self._watch is not None and self._watch.warned,
            "rngs": {name: rng.bit_generator.state for name, rng in self._rngs.items()},
            "learner": self.brain.learner.state(),
            "experience": experience,
        }

    def _row_state(self, row: int) -> Tree:
        def stored(action: Any) -> np.ndarray | None:
            return None if action is None else np.array([action], np.float32)

        queue = [
            {"obs": obs, "action": stored(action), "reward": reward, "next_obs": next_obs}
            for obs, action, reward, next_obs in self._queues.queued(row)
        ]
        return {"obs": self.obs[row], "action": stored(self.pending[row]), "queue": queue}

    def restore(self, state: Tree, path: Path, expect_exact: bool) -> None:
        """Take a saved state into a new core. Replay is read when it is first needed."""
        self.total_steps = count(state["total_steps"])
        self._since_target_copy = count(state["since_target_copy"])
        if self._watch is not None:
            self._watch.warned = bool(state["warned_of_support"])
        for name, rng in self._rngs.items():
            rng.bit_generator.state = state["rngs"][name]
        self.brain.learner.restore(state["learner"])
        experience = state["experience"]
        changes = "; ".join(
            f"{name} {state['surroundings'].get(name)} is now {now}"
            for name, now in self.surroundings().items()
            if state["surroundings"].get(name) != now
        )
        if experience is not None:
            self.steps_in_replay = count(experience["steps"])
            self._make_rows(len(experience["rows"]))
            for row, saved in enumerate(experience["rows"]):
                self._restore_row(row, saved)

        def fill_replay(replay: AgentReplay) -> None:
            if experience is None:
                warn(f"{path} holds no replay, so training goes on from an empty one.")
                return
            with understanding(path):
                replay.restore(experience["replay"])
            if changes and expect_exact:
                warn(f"Training goes on from {path} whole, but not bit for bit: {changes}.")

        self._fill_replay = fill_replay

    def _restore_row(self, row: int, saved: Tree) -> None:
        def obs(array: Any) -> np.ndarray:
            return read(array, (self._obs_size,))

        def action(array: Any) -> Any:
            return self._actions.from_stored(read(array, (1, *self._actions.stored_shape)))[0]

        self.obs[row] = None if saved["obs"] is None else obs(saved["obs"])
        self.pending[row] = None if saved["action"] is None else action(saved["action"])
        count(len(saved["queue"]), self.settings.n_step - 1)
        self._queues.queued(row).extend(
            (obs(step["obs"]), action(step["action"]), float(step["reward"]), obs(step["next_obs"]))
            for step in saved["queue"]
        )
