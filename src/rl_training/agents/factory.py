"""An agent of the right class for an algorithm, new or from a checkpoint."""

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_class_for
from rl_training.agents.parts import Parts
from rl_training.agents.saving import saved_options, saved_spec
from rl_training.algorithms.registry import AlgorithmSpec
from rl_training.config.settings import Settings
from rl_training.config.train import AgentOptions
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import Observations
from rl_training.storage.file import Checkpoint


def new_agent(
    spec: AlgorithmSpec,
    settings: Settings,
    options: AgentOptions,
    observations: Observations,
    actions: Actions,
) -> Agent:
    return agent_class_for(spec.settings).of(Parts(spec, settings, options, observations, actions))


def restored_agent(
    checkpoint: Checkpoint,
    *,
    device: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
) -> Agent:
    """The saved agent, which runs as it did unless these say otherwise."""
    spec, options = saved_spec(checkpoint), saved_options(checkpoint, device, backend, threads)
    parts = Parts.restored(checkpoint.tree["agent"], checkpoint.path, spec, options)
    return agent_class_for(spec.settings).of(parts)
