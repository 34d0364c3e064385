"""An agent's way into a file and back."""

import os
from pathlib import Path
from typing import Any, TypeVar

from rl_training.agents.policy import Policy
from rl_training.agents.recipe import BUILT_IN, Recipe
from rl_training.backends.choice import device_problem
from rl_training.config.train import AgentOptions
from rl_training.envs.actions import actions_from
from rl_training.envs.observations import observations_from
from rl_training.errors import CheckpointError, InputError, warn
from rl_training.storage.file import Checkpoint, read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, understanding

Self = TypeVar("Self", bound="SavedPolicy")
FilePath = str | os.PathLike[str]


def writable(path: FilePath) -> Path:
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to save to.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class SavedPolicy(Policy):
    @classmethod
    def _assemble(cls: type[Self], *parts: Any) -> Self:
        """An agent from `_set_up`'s arguments, whatever the signature of its class."""
        agent = cls.__new__(cls)
        agent._set_up(*parts)
        return agent

    def save(self, filepath: FilePath) -> None:
        """Write everything, replay included, to one file at exactly this path."""
        write_checkpoint(writable(filepath), {"agent": self._state(with_experience=True)})

    def load(self, filepath: FilePath, *, sync_targets: bool = True) -> None:
        """Restore a saved agent, settings included, and copy its networks into its targets.

        With `sync_targets=False` the saved targets stay, and training goes on bit for bit.
        The agent keeps its own device, backend and threads. If loading fails, it is unchanged.
        """
        checkpoint, core = read_checkpoint(Path(filepath)), self._core
        with understanding(checkpoint.path):
            saved = checkpoint.tree["agent"]
            self._require_same_shape(saved, checkpoint.path)
            options = core.options.replace(autoreset=saved["options"]["autoreset"])
            loaded = self._restored(checkpoint, core.recipe, options, not sync_targets)
        _ = loaded.replay  # read it now, while a damaged file can still be refused
        if sync_targets:
            loaded._core.brain.learner.sync_targets()
        ours = self.settings.active() | {"autoreset": core.options.autoreset}
        theirs = loaded.settings.active() | {"autoreset": options.autoreset}
        if changes := [f"{key}={value}" for key, value in theirs.items() if ours.get(key) != value]:
            warn(f"The settings saved in {filepath} replace this agent's: {', '.join(changes)}.")
        self._core, self._started, self._memory = loaded._core, loaded._started, None

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        # Copied piece by piece, the modules and the kernels would stop sharing their buffers.
        state = Checkpoint(Path("a copy"), "", {"agent": self._state(with_experience=True)}, [])
        twin = self._restored(state, self._core.recipe, self._core.options)
        _ = twin.replay  # copy it before this agent adds to it
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("Agents cannot be pickled. Use save(path) and rl_training.load(path).")

    def _require_same_shape(self, saved: Tree, path: Path) -> None:
        kind = type(self.settings)
        learner = self._core.brain.learner
        their_kind = BUILT_IN.get(saved["algo"], self._core.recipe).settings
        if (
            saved["settings"].keys() - kind.model_fields.keys()
            or saved["learner"] != type(learner).__name__
            or their_kind.title != kind.title
        ):
            raise CheckpointError(
                f"{path} holds a {saved['algo']} agent, but this one is {self._core.recipe.name}."
            )
        architecture = kind(**saved["settings"]).architecture()
        pairs = {
            "observations": (saved["observations"], self._observations.describe()),
            "actions": (saved["actions"], self._actions.describe()),
            **{name: (value, getattr(self.settings, name)) for name, value in architecture.items()},
        }
        for name, (theirs, ours) in pairs.items():
            if theirs != ours:
                raise CheckpointError(
                    f"{path} does not fit this agent: it has {name} {theirs}, and the agent has "
                    f"{ours}. rl_training.load(path) makes an agent that fits."
                )

    def _state(self, with_experience: bool) -> Tree:
        core = self._core
        return {
            "algo": core.recipe.name,
            "learner": core.recipe.learner_class().__name__,
            "settings": core.settings.active(),
            "options": core.options.model_dump(),
            "observations": self._observations.describe(),
            "actions": self._actions.describe(),
            "started": self._started and with_experience,
            "core": core.state(with_experience),
        }

    @classmethod
    def _restored(
        cls: type[Self],
        checkpoint: Checkpoint,
        recipe: Recipe,
        options: AgentOptions,
        expect_exact: bool = True,
    ) -> Self:
        with understanding(checkpoint.path):
            saved = checkpoint.tree["agent"]
            spaces = observations_from(saved["observations"]), actions_from(saved["actions"])
            if spaces[1].continuous != recipe.settings.continuous:
                raise ValueError("its actions do not fit its algorithm")
            agent = cls._assemble(recipe, recipe.settings(**saved["settings"]), options, *spaces)
            agent._core.restore(saved["core"], checkpoint.path, expect_exact)
            agent._started = bool(saved["started"])
        return agent


def saved_options(checkpoint: Checkpoint, device: str | None, backend: str | None) -> AgentOptions:
    """How the saved agent ran, as far as this machine allows, unless the caller asks otherwise."""
    with understanding(checkpoint.path):
        saved = checkpoint.tree["agent"]
        # The same thread count gives the same numbers, even where there are fewer cores now.
        threads = saved["core"]["surroundings"]["threads"]
        options = AgentOptions(**saved["options"] | {"threads": threads})
    if device is None and device_problem(options.device):
        device = "auto"
    return options.replace(device=device or options.device, backend=backend or options.backend)
