"""A saved policy at play: what it sees and what it expects, step by step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rl_training.envs.episode import Episode
from rl_training.envs.making import require_single
from rl_training.envs.steps import Steps
from rl_training.run.run import Run


class Moment(NamedTuple):
    step: int
    total_reward: float
    action: Any  # the one about to be taken, in the learner's units; None at the end
    support: np.ndarray | None  # (rows, N): a row for each action, or one for the action taken
    probabilities: np.ndarray | None


def play(run: Run, env: gymnasium.Env, seed: int, max_steps: int | None = None) -> Iterator[Moment]:
    """One greedy episode. `env` is at each moment while that is being looked at."""
    agent, steps, memory = run.agent, Steps(*run.environments.spaces, 1), None
    episode = Episode(steps, agent.actions, frozen=run.collector.statistics())
    episode.env = require_single(env)
    episode.reset(seed)
    cap = max_steps or run.progress.horizon.limits(run.config, env)[0]
    while True:
        support = probabilities = None
        if agent.executor.learner.distributional:
            support, probabilities = agent.executor.distribution(steps.obs, memory)
            probabilities = probabilities.reshape(-1, probabilities.shape[-1])
            support = np.broadcast_to(support.reshape(-1, support.shape[-1]), probabilities.shape)
        if episode.ended or episode.length >= cap:
            yield Moment(episode.length, episode.score, None, support, probabilities)
            return
        actions, memory = agent.policy.choose(steps.obs, steps.allowed, memory)
        action = actions[0] if agent.actions.continuous else int(actions[0, 0])
        yield Moment(episode.length, episode.score, action, support, probabilities)
        episode.step(actions[0])


def action_names(run: Run, env: gymnasium.Env) -> list[str]:
    """A name for each row of a moment's distributions."""
    actions = run.environments.spaces[1]
    if actions.continuous:
        return ["the action taken"]
    if meanings := getattr(env.unwrapped, "get_action_meanings", None):
        names = [str(name).lower() for name in meanings()]
        if len(names) == actions.size:
            return names
    return [f"action {one}" for one in actions.decode_batch(np.arange(actions.size)).tolist()]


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
