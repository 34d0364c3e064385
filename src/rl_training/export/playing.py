"""A saved policy at play: what it sees and what it expects, step by step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rl_training.api.entry_points import load
from rl_training.config.constraints import breaches
from rl_training.envs.episode import Episode
from rl_training.envs.factory import require_single
from rl_training.envs.steps import Steps
from rl_training.errors import InputError
from rl_training.policy.policy import Policy
from rl_training.run.folder import best_checkpoint
from rl_training.run.state import RunState
from rl_training.spaces.names import Names
from rl_training.storage.file import read_checkpoint


class Moment(NamedTuple):
    step: int
    total_reward: float
    action: Any  # the one about to be taken, in the learner's units; None at the end
    support: np.ndarray | None  # (rows, N): a row for each action, or one for the action taken
    probabilities: np.ndarray | None


def best_of(path: Path) -> RunState:
    """The run in a checkpoint, or in a folder's best one, on the CPU."""
    return RunState.restored(read_checkpoint(best_checkpoint(path)), device="cpu")


class SavedPolicy(NamedTuple):
    policy: Policy
    had_masks: bool
    names: Names
    warnings: list[str]  # for whoever puts it into service


def _doubts(run: RunState) -> list[str]:
    """What is to be said of a policy that is not known to keep its limits."""
    limits, metrics = run.config.limits, run.progress.metrics
    if limits and ("eval_return_mean" not in metrics or metrics["updates"] != run.agent.updates):
        return ["It is not known whether this policy keeps its limits, as it was never evaluated."]
    breach = breaches(limits, metrics)
    return [f"This policy does not keep its limits: {breach}."] if breach else []


def saved_policy(path: Path) -> SavedPolicy:
    """The same for a policy, which may be a step-wise agent's."""
    if "run" not in read_checkpoint(path := best_checkpoint(path)).tree:
        agent = load(path, device="cpu")
        return SavedPolicy(agent.policy, agent.masked, {}, [])
    if left_out := (run := best_of(path)).unknown_wrappers():
        raise InputError(
            f"{path} is of an earlier format, which does not record what {left_out[0]} does, so an "
            "export would leave it out. Start a run with the same config, init_from this one and "
            "total_timesteps: 1, and export that."
        )
    return SavedPolicy(run.policy(), run.agent.masked, run.progress.sources.columns, _doubts(run))


def play(
    run: RunState, env: gymnasium.Env, seed: int, max_steps: int | None = None
) -> Iterator[Moment]:
    """One greedy episode. `env` is at each moment while that is being looked at."""
    agent, steps, memory = run.agent, Steps(*run.environments.spaces, 1), None
    episode = Episode(steps, agent.actions, frozen=run.rollout.statistics())
    episode.env = require_single(env)
    episode.reset(seed)
    cap = max_steps or run.progress.horizon.limits(run.config, env)[0]
    while True:
        support = probabilities = None
        if agent.executor.learner.distributional:
            support, probabilities = agent.policy.distribution(steps.obs, memory)
            probabilities = probabilities.reshape(-1, probabilities.shape[-1])
            support = np.broadcast_to(support.reshape(-1, support.shape[-1]), probabilities.shape)
        if episode.ended or episode.length >= cap:
            yield Moment(episode.length, episode.score, None, support, probabilities)
            return
        actions, memory = agent.policy.choose(steps.obs, steps.allowed, memory)
        action = actions[0] if agent.actions.continuous else int(actions[0, 0])
        yield Moment(episode.length, episode.score, action, support, probabilities)
        episode.step(actions[0])


def action_names(run: RunState, env: gymnasium.Env) -> list[str]:
    """A name for each row of a moment's distributions."""
    actions = run.environments.spaces[1]
    if actions.continuous:
        return ["the action taken"]
    if meanings := getattr(env.unwrapped, "get_action_meanings", None):
        names = [str(name).lower() for name in meanings()]
        if len(names) == actions.size:
            return names
    each = (actions.decode(np.array([number])) for number in range(actions.size))
    return [f"action {one.tolist() if isinstance(one, np.ndarray) else one}" for one in each]


def bin_centres(moments: list[Moment], most: int = 60) -> np.ndarray:
    """The atoms if they are fixed, and otherwise even steps across all the quantiles."""
    supports = np.array([moment.support for moment in moments])
    if (supports == supports[0, 0]).all() and supports.shape[-1] > 1:
        return supports[0, 0]
    return np.linspace(supports.min() - 1e-3, supports.max() + 1e-3, most)


def histograms(moment: Moment, centres: np.ndarray) -> np.ndarray:
    """The probability nearest to each of `centres`, (rows, centres)."""
    assert moment.support is not None
    assert moment.probabilities is not None
    bins = np.searchsorted((centres[1:] + centres[:-1]) / 2, moment.support)
    pairs = zip(bins, moment.probabilities, strict=True)
    return np.array([np.bincount(row, mass, len(centres)) for row, mass in pairs])
