"""What an agent's file has to agree with: its place, its shape and its machine."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from rl_training.algorithms.registry import AlgorithmSpec, built_in, spec_of_stored
from rl_training.backends.choice import device_problem
from rl_training.backends.executor import Executor
from rl_training.compiler.targets.target import BFLOAT16, FLOAT32, target_for
from rl_training.config.constraints import Constraints
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions, may_compile
from rl_training.errors import CheckpointError, InputError
from rl_training.machine import cpu_name, versions
from rl_training.spaces.observations import space_in
from rl_training.storage.file import Checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors

FilePath = str | os.PathLike[str]


def writable(path: FilePath) -> Path:
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to save to.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def surroundings(executor: Executor) -> dict[str, Any]:
    """All that must be the same for a run to go on bit for bit."""
    where = dataclasses.asdict(executor.placement) | {"precision": executor.precision}
    del where["reason"]
    return {"cpu": cpu_name(), **where, **versions()}


def changes_since(saved: Tree, executor: Executor) -> str:
    """Why training will not go on bit for bit, if it will not."""
    now = surroundings(executor)
    if executor.is_all_compiled():  # no sum is split among threads
        del now["threads"]
    changes = [f"{k} {saved.get(k)} is now {x}" for k, x in now.items() if saved.get(k) != x]
    if now["device"] != "cpu":
        changes.append(f"some of torch's kernels on {now['device']} sum in no fixed order")
    return "; ".join(changes)


def require_same_shape(
    saved: Tree, path: Path, spec: AlgorithmSpec, settings: Settings, spaces: Tree
) -> None:
    kind = type(settings)
    if (
        saved["settings"].keys() - kind.model_fields.keys()
        or saved["learner"] != spec.learner_class().__name__
        or built_in().get(saved["algo"], spec).settings.title != kind.title
    ):
        raise CheckpointError(f"{path} holds a {saved['algo']} agent, but this one is {spec.name}.")
    architecture = kind(**saved["settings"]).architecture()
    pairs = {name: (saved[name], ours) for name, ours in spaces.items()}
    pairs["observations"] = space_in(saved["observations"]), space_in(spaces["observations"])
    pairs |= {name: (value, getattr(settings, name)) for name, value in architecture.items()}
    for name, (theirs, ours) in pairs.items():
        if theirs != ours and not (name == "normalize_obs" and "auto" in (theirs, ours)):
            raise CheckpointError(
                f"{path} does not fit this agent: it has {name} {theirs}, and the agent has "
                f"{ours}. rl_training.load(path) makes an agent that fits."
            )


def require_same_constraints(saved: Tree, path: Path, ours: Constraints) -> None:
    theirs = Constraints.restored(saved.get("constraints"))
    if (theirs.limits, theirs.max_moves) != (ours.limits, ours.max_moves):
        raise CheckpointError(
            f"{path} has other limits or another max_action_change than this agent. "
            "rl_training.load(path) makes an agent that fits."
        )


def saved_spec(checkpoint: Checkpoint) -> AlgorithmSpec:
    with checkpoint_errors(checkpoint.path):
        saved = checkpoint.tree["agent"]
        return spec_of_stored(saved["algo"], saved["learner"], saved["settings"])


def with_saved_precision(options: AgentOptions, saved: Tree) -> AgentOptions:
    """`auto` becomes the precision that the agent was trained in, where it can go on in that."""
    if options.precision != "auto":
        return options
    then = saved["core"]["surroundings"]
    if then["precision"] == FLOAT32:
        return options.replace(precision=FLOAT32)
    # Emulation is slower than float32, so it is kept only where it makes the same run.
    is_here = not target_for(BFLOAT16).emulates or then["cpu"] == cpu_name()
    can_keep = is_here and may_compile(options.backend, options.device)
    return options.replace(precision=BFLOAT16 if can_keep else FLOAT32)


def saved_options(checkpoint: Checkpoint, asked: dict[str, Any]) -> AgentOptions:
    """How the saved agent ran, as far as this machine allows, unless the caller asks otherwise."""
    with checkpoint_errors(checkpoint.path):
        saved = checkpoint.tree["agent"]
        # On torch, only the same thread count gives the same numbers, even with fewer cores now.
        used = saved["core"]["surroundings"]["threads"]
        options = AgentOptions(**saved["options"] | {"threads": used, "precision": "auto"})
    if asked.get("device") is None and device_problem(options.device):
        asked = asked | {"device": "auto"}
    options = options.replace(**{key: value for key, value in asked.items() if value is not None})
    with checkpoint_errors(checkpoint.path):
        return with_saved_precision(options, saved)
