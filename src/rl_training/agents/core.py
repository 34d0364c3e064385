"""The one agent core. It joins an explorer, experience and a learner, and keeps their clocks.

Everything here is in the learner's units and has been checked. Each environment is a row. Steps
are taken in one at a time, so every clock ticks the same way whatever the number of rows.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_training.agents.brain import Brain
from rl_training.agents.experience import Experience, Row
from rl_training.agents.exploration import Choices, explorer_for
from rl_training.agents.recipe import Recipe
from rl_training.agents.support import SupportWatch
from rl_training.backends.eager import torch_threads
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.data.agent_replay import AgentReplay
from rl_training.data.normalizer import Normalizer
from rl_training.envs.actions import Actions, Mask
from rl_training.envs.layout import ObsLayout
from rl_training.errors import TrainingError, warn
from rl_training.machine import cpu_name, versions
from rl_training.storage.tree import Tree, count, understanding


class LoggedStep(NamedTuple):
    obs: np.ndarray
    action: Any
    reward: float
    next_obs: np.ndarray
    next_allowed: Mask
    terminated: bool
    truncated: bool


class Core:
    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        options: AgentOptions,
        obs: ObsLayout,
        actions: Actions,
    ) -> None:
        self.recipe, self.settings, self.options = recipe, settings, options
        self._obs, self._actions = obs, actions
        seeds = np.random.SeedSequence(options.seed).spawn(4)
        names = ("networks", "replay", "acting", "predicting")
        self.rngs = dict(zip(names, map(np.random.default_rng, seeds), strict=True))
        self.masked = False  # whether an episode has come with an action mask
        self.explorer = explorer_for(settings, actions.size)
        # Copied out, because every step reads them and a settings object is slow to read.
        self._frequency, self._gradient_steps = settings.train_frequency, settings.gradient_steps
        self.learning_starts = settings.learning_starts
        self._target_interval = getattr(settings, "target_update_interval", 0)
        if settings.normalize_obs and not obs.features:
            raise settings.error(
                "normalize_obs", "would be ignored, because there are only images."
            )
        self.normalizer = Normalizer(obs) if settings.normalize_obs else None
        self.renew_networks()
        support = self.brain.learner.support
        self._watch = None if support is None else SupportWatch(support.tolist(), settings.gamma)
        self.forget()

    def renew_networks(self) -> None:
        seed = int(self.rngs["networks"].integers(2**63))
        sizes = (self._obs, self._actions.size)
        self.brain = Brain(self.recipe, self.settings, self.options, *sizes, seed, self.normalizer)
        self._since_target_copy = 0

    def forget(self) -> None:
        """Drop all experience, and turn the clocks back."""
        self.total_steps = 0
        if self.normalizer is not None:
            self.normalizer.clear()
        sizes = (self._obs, self._actions, self.brain.learner.memory_size)
        self.experience = Experience(self.settings, *sizes, self.rngs["replay"])

    # Episodes

    def set_rows(self, rows: int) -> None:
        """Cut all unfinished episodes short, and make room for `rows` environments."""
        experience = self.experience
        for row in experience.rows:
            self.cut(row)
        del experience.rows[rows:]
        experience.rows += [experience.new_row() for _ in range(len(experience.rows), rows)]

    def cut(self, row: Row) -> None:
        self.experience.cut(row)
        if self._watch is not None:
            self._watch.forget(id(row))

    def begin(self, row: Row, obs: np.ndarray, allowed: Mask) -> None:
        self.cut(row)
        self.experience.begin(row, obs, allowed)
        self.masked |= allowed is not None

    def observe(
        self,
        row: Row,
        reward: float,
        obs: np.ndarray,
        allowed: Mask,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Store what the row's action led to, and do whatever falls due."""
        experience = self.experience
        if self.normalizer is not None:
            self.normalizer.add(row.obs)  # type: ignore[arg-type]
        experience.store(row, reward, obs, allowed, terminated, truncated)
        self.total_steps += 1
        if self._frequency:
            ready = experience.steps >= self.learning_starts and experience.replay.added
            if ready and self.total_steps % self._frequency == 0:
                for _ in range(self._gradient_steps):
                    self.brain.update(experience.replay, self.total_steps)
            self._tick_target()
        if self._watch is not None:
            self._watch.add(id(row), reward, terminated, truncated)

    def add_logged(self, steps: Sequence[LoggedStep]) -> None:
        """Store steps apart from every running episode. The last must end its episode."""
        row = self.experience.new_row()
        for obs, action, *outcome in steps:
            if row.obs is None:
                self.experience.begin(row, obs, None)
            if row.memory is not None:
                self.choose([row], obs[None], deterministic=True)
            if self.normalizer is not None:
                self.normalizer.add(obs)
            row.action = action
            self.experience.store(row, *outcome)  # type: ignore[arg-type]
        for step in steps if self._watch is not None else ():
            self._watch.add(id(row), step.reward, step.terminated, step.truncated)  # type: ignore[union-attr]

    # Learning and acting

    def update_now(self) -> None:
        """An update that no step made due. It counts as a step for the target's clock."""
        self.brain.update(self.experience.replay, self.total_steps)
        self._tick_target()

    def _tick_target(self) -> None:
        self._since_target_copy += 1
        if self._since_target_copy == self._target_interval:
            self._since_target_copy = 0
            with torch_threads(1):
                self.brain.learner.sync_targets()

    def act(
        self,
        obs: np.ndarray,
        masks: Sequence[Mask],
        memory: np.ndarray | None,
        rng: np.random.Generator | None,
    ) -> tuple[Choices, np.ndarray | None]:
        """Actions for (N, size) observations, greedy if there is no `rng`, and the new memory."""
        brain = self.brain
        noise = None if rng is None else brain.learner.acting_noise(rng, len(obs))
        outputs, memory = brain.outputs(obs, noise, memory, rng)
        if not math.isfinite(outputs.item(0)):
            brain.require_finite()
            raise TrainingError("the network's output is not finite. Scale the observations down.")
        for row, allowed in enumerate(masks):
            if allowed is not None:
                outputs[row, ~allowed] = -np.inf
        if rng is None:
            return self.explorer.greedy(outputs), memory
        return self.explorer.explore(outputs, self.total_steps, rng), memory

    def choose(self, rows: list[Row], obs: np.ndarray, deterministic: bool) -> None:
        """Set each row's next action."""
        first, rng = rows[0], None if deterministic else self.rngs["acting"]
        if len(rows) == 1 and first.memory is None:  # the same as below, without the lists
            masks = () if first.allowed is None else (first.allowed,)
            first.action = self.act(obs, masks, None, rng)[0][0]
            return
        memory = None if first.memory is None else np.array([row.memory for row in rows])
        actions, memory = self.act(obs, [row.allowed for row in rows], memory, rng)
        for index, row in enumerate(rows):
            row.action = actions[index]
            if memory is not None:
                row.next_memory = memory[index]

    def choose_uniformly(self, rows: list[Row], obs: np.ndarray) -> None:
        if rows[0].memory is not None:
            self.choose(rows, obs, deterministic=True)  # replay needs the memory all the same
        for row in rows:
            row.action = self.explorer.uniform(row.allowed, self.rngs["acting"])

    # Saving

    def surroundings(self) -> dict[str, Any]:
        """All that must be the same for a run to go on bit for bit."""
        placement = dataclasses.asdict(self.brain.placement)
        del placement["reason"]
        return {"cpu": cpu_name(), **placement, **versions()}

    def state(self, with_experience: bool) -> Tree:
        self.brain.require_finite()
        return {
            "surroundings": self.surroundings(),
            "total_steps": self.total_steps,
            "since_target_copy": self._since_target_copy,
            "warned_of_support": self._watch is not None and self._watch.warned,
            "masked": self.masked,
            "rngs": {name: rng.bit_generator.state for name, rng in self.rngs.items()},
            "learner": self.brain.state(),
            "normalizer": self.normalizer and self.normalizer.state(),
            "experience": self.experience.state() if with_experience else None,
        }

    def restore(self, state: Tree, path: Path, expect_exact: bool) -> None:
        """Take a saved state into a new core. Replay is read when it is first needed."""
        self.total_steps = count(state["total_steps"])
        self._since_target_copy = count(state["since_target_copy"])
        self.masked = bool(state["masked"])
        if self._watch is not None:
            self._watch.warned = bool(state["warned_of_support"])
        for name, rng in self.rngs.items():
            rng.bit_generator.state = state["rngs"][name]
        self.brain.restore(state["learner"])
        if self.normalizer is not None:
            self.normalizer.restore(state["normalizer"])
        experience = state["experience"]
        changes = "; ".join(
            f"{name} {state['surroundings'].get(name)} is now {now}"
            for name, now in self.surroundings().items()
            if state["surroundings"].get(name) != now
        )
        if experience is not None:
            self.experience.restore_rows(experience)

        def fill_replay(replay: AgentReplay) -> None:
            if experience is None:
                warn(f"{path} holds no replay, so training goes on from an empty one.")
                return
            with understanding(path):
                replay.restore(experience["replay"])
            if changes and expect_exact:
                warn(f"Training goes on from {path} whole, but not bit for bit: {changes}.")

        self.experience.fill_replay = fill_replay
