"""A new agent that begins with what a saved one has learned."""

from typing import Any

from rl_training.agents.agent import Agent
from rl_training.agents.saving import saved_spec
from rl_training.config.settings import Settings
from rl_training.envs.observations import space_in
from rl_training.errors import ConfigError
from rl_training.storage.file import Checkpoint
from rl_training.storage.tree import Tree, checkpoint_errors, read_into

# They decide what the networks' inputs and outputs mean.
UNITS = ("normalize_obs", "normalize_reward", "v_min", "v_max")


def saved_settings(checkpoint: Checkpoint) -> Settings:
    spec = saved_spec(checkpoint)
    with checkpoint_errors(checkpoint.path):
        return spec.settings(**checkpoint.tree["agent"]["settings"])


def shared_settings(settings: Settings) -> dict[str, Any]:
    """Those that an agent must have too, to take over these networks."""
    active, keys = settings.active(), {*settings.architecture(), *UNITS}
    return {key: value for key, value in active.items() if key in keys}


def misfit(checkpoint: Checkpoint, difference: str) -> ConfigError:
    problem = f"init_from: {checkpoint.path} does not fit this run. It has {difference}."
    return ConfigError(problem, ("init_from",))


def _differences(agent: Agent, saved: Tree, settings: Settings) -> list[str]:
    pairs = {
        "observations": (space_in(saved["observations"]), space_in(agent.observations.describe())),
        "actions": (saved["actions"], agent.actions.describe()),
    }
    theirs, ours = shared_settings(settings), shared_settings(agent.settings)
    pairs |= {key: (theirs[key], ours[key]) for key in theirs if key in ours}
    if found := [f"{key} {old}, not {new}" for key, (old, new) in pairs.items() if old != new]:
        return found
    networks = saved["core"]["learner"]["networks"]
    for name, part in agent.executor.learner.trainables.items():
        if name not in networks:
            return [f"no {name} network, as its algorithm is {saved['algo']}"]
        old = {key: array.shape for key, array in networks[name]["online"].items()}
        new = {key: tuple(view.shape) for key, view in part.views(part.params).items()}
        for key in old | new:
            if old.get(key) != new.get(key):
                return [f"{name}.{key} of shape {old.get(key)}, not {new.get(key)}"]
    return []


def warm_start(agent: Agent, checkpoint: Checkpoint, guessed_actions: bool) -> None:
    """Networks and statistics come over. Optimizers, replay and the count of steps begin anew."""
    settings, learner = saved_settings(checkpoint), agent.executor.learner
    with checkpoint_errors(checkpoint.path):
        saved = checkpoint.tree["agent"]
        core, differences = saved["core"], _differences(agent, saved, settings)
    if differences:
        raise misfit(checkpoint, "; ".join(differences))
    with checkpoint_errors(checkpoint.path):
        state, learned = learner.state(), core["learner"]
        for name, network in state["networks"].items():
            theirs = learned["networks"][name]
            weights = theirs.get("average", theirs["online"])  # those that it acted greedily with
            network |= dict.fromkeys(("online", "target", "average"), weights)
            network |= dict.fromkeys(("fixed", "target_fixed"), theirs["fixed"])
        state["variables"] |= learned["variables"]
        learner.restore(state)
        agent.scales.restore(core)
        if agent.replay.return_range is not None and core.get("return_range") is not None:
            read_into(agent.replay.return_range, core["return_range"])
