"""The half of an agent that needs no episode: predicting, manual learning, saving and loading."""

import os
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import nn

from rl_training.agents.backends import device_problem
from rl_training.agents.core import Core, LoggedStep
from rl_training.agents.recipe import Recipe
from rl_training.config.fields import positive_count
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.data.replay import ReplayBuffer
from rl_training.envs.actions import Actions, Mask, actions_from
from rl_training.envs.observations import Observations, observations_from
from rl_training.envs.values import flags_of, rewards_of
from rl_training.errors import CallOrderError, CheckpointError, InputError, warn
from rl_training.storage.file import Checkpoint, read_checkpoint, write_checkpoint
from rl_training.storage.tree import Tree, understanding

Self = TypeVar("Self", bound="Policy")
FilePath = str | os.PathLike[str]

# Settings that decide the shapes of the networks.
_ARCHITECTURE: tuple[str, ...] = (
    "hidden_sizes",
    "critic_hidden_sizes",
    "n_atom",
    "dueling",
    "noisy",
)
_ARCHITECTURE += ("recurrent", "encoder")


def writable(path: FilePath) -> Path:
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to save to.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class Policy:
    _core: Core
    _observations: Observations
    _actions: Actions
    _started: bool  # whether `start` has been called since the last `end` or `reset`
    _memory: np.ndarray | None = None  # a recurrent network's, in `predict`

    def _set_up(
        self,
        recipe: Recipe,
        settings: Settings,
        options: AgentOptions,
        observations: Observations,
        actions: Actions,
    ) -> None:
        self._core = Core(recipe, settings, options, observations.layout, actions)
        self._observations, self._actions, self._started = observations, actions, False

    @classmethod
    def _assemble(cls: type[Self], *parts: Any) -> Self:
        """An agent from `_set_up`'s arguments, whatever the signature of its class."""
        agent = cls.__new__(cls)
        agent._set_up(*parts)
        return agent

    @property
    def total_steps(self) -> int:
        """Environment steps over all environments. Logged steps are not counted."""
        return self._core.total_steps

    @property
    def updates(self) -> int:
        """Updates since the networks were made."""
        return self._core.brain.learner.updates

    @property
    def settings(self) -> Settings:
        return self._core.settings

    @property
    def backend(self) -> str:
        """`fused` or `torch`."""
        return self._core.brain.placement.backend

    @property
    def replay(self) -> ReplayBuffer:
        """The stored transitions, in the learner's units. Sampling it changes what is learned."""
        return self._core.experience.replay

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The live torch modules, on either backend. Each `name` has a `name_target`."""
        modules: dict[str, nn.Module] = {}
        for name, part in self._core.brain.learner.trainables.items():
            modules |= {name: part.online, f"{name}_target": part.target}
        return modules

    def _masks(self, states: Any, given: Any, ended: list[bool]) -> list[Mask]:
        """Each row's allowed actions, from the masks that were given or are in the states."""
        masks = self._observations.mask_in(states, given)
        if masks is None:
            return [None] * len(ended)
        rows = self._actions.rows_of(masks)
        if len(rows) != len(ended):
            raise InputError(f"action_mask has {len(rows)} rows, but N is {len(ended)}.")
        return [self._actions.allowed(*pair) for pair in zip(rows, ended, strict=True)]

    def _memory_for(self, rows: int) -> np.ndarray | None:
        """`predict`'s memory, if it belongs to this many rows."""
        return self._memory if self._memory is not None and len(self._memory) == rows else None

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
        obs, is_batch = self._observations.encode_any(state)
        mask = self._observations.mask_in(state, action_mask)
        masks = self._masks(state, mask if is_batch or mask is None else [mask], [False] * len(obs))
        memory = self._memory_for(len(obs))
        if episode_start is not False:
            rows = len(obs) if np.ndim(episode_start) else 1
            starts = np.array(flags_of(episode_start, rows, "episode_start"))
            memory = None if memory is None else memory * ~starts[:, None]
        rng = None if deterministic else self._core.rngs["predicting"]
        actions, self._memory = self._core.act(obs, masks, memory, rng)
        return self._actions.decode_batch(actions) if is_batch else self._actions.decode(actions[0])

    def q_values(self, state: Any) -> np.ndarray:
        """Each action's expected return: (num_actions,), or (N, num_actions) for a batch.

        A recurrent agent reads `predict`'s memory, and leaves it as it is.
        """
        if self._actions.continuous:
            raise InputError(f"{self._core.recipe.name} has continuous actions, so no q_values.")
        obs, is_batch = self._observations.encode_any(state)
        values = self._core.brain.outputs(obs, None, self._memory_for(len(obs)))[0]
        return values if is_batch else values[0]

    def return_distribution(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        """The support (n_atom,) and each action's probabilities (num_actions, n_atom)."""
        support = self._core.brain.learner.support
        if support is None:
            raise InputError(f"{self._core.recipe.name} learns no return distribution. Use c51.")
        obs, is_batch = self._observations.encode_any(state)
        probabilities = self._core.brain.probabilities(obs, self._memory_for(len(obs)))
        return support.cpu().numpy().copy(), probabilities if is_batch else probabilities[0]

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
        `action_mask` marks the actions that each `next_obs` allows.
        """
        before = self._observations.encode_batch(obs, "obs")
        rows = len(before)
        after = self._observations.encode_batch(next_obs, "next_obs", rows)
        gaps = np.append((after[:-1] != before[1:]).any(axis=1), True)
        ends = np.array(flags_of(terminated, rows, "terminated"))
        cuts = gaps | flags_of(truncated, rows, "truncated")
        columns = (
            before,
            self._actions.encode_batch(actions, rows, "actions"),
            rewards_of(rewards, rows),
            after,
            self._masks(next_obs, action_mask, (ends | cuts).tolist()),
            ends.tolist(),
            cuts.tolist(),
        )
        self._core.add_logged(list(map(LoggedStep, *columns)))

    def update(self, n: int = 1) -> dict[str, float]:
        """Make `n` updates now, and return the last one's losses."""
        n = positive_count(n, "n")
        if not len(self._core.experience.replay):
            raise CallOrderError("Replay is empty. Call step or add_transitions before update.")
        for _ in range(n):
            self._core.update_now()
        return self._core.brain.losses()

    def reset(self) -> None:
        """Start over: empty replay, no steps, no episode and new networks."""
        self._core.forget()
        self._started = False
        self.reset_nets_and_opts()

    def reset_nets_and_opts(self) -> None:
        """New networks, targets and optimizer state. Replay and `total_steps` stay."""
        self._core.renew_networks()
        self._memory = None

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
        if saved["settings"].keys() - kind.model_fields.keys() or (
            saved["learner"] != self._core.recipe.learner_class().__name__
        ):
            raise CheckpointError(
                f"{path} holds a {saved['algo']} agent, but this one is {self._core.recipe.name}."
            )
        settings = kind(**saved["settings"])
        pairs = {
            "observations": (saved["observations"], self._observations.describe()),
            "actions": (saved["actions"], self._actions.describe()),
            **{
                name: (getattr(settings, name, None), getattr(self.settings, name, None))
                for name in _ARCHITECTURE
            },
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
