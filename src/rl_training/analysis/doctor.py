"""Checks of an environment, by playing it at random, before anyone spends hours on it."""

import contextlib
import copy
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions
from rl_training.envs.episode import Episode
from rl_training.envs.faults import EnvironmentFault
from rl_training.envs.making import EnvMaker, time_limit
from rl_training.envs.observations import Observations
from rl_training.envs.steps import Steps
from rl_training.errors import InputError
from rl_training.runtime.checking import supported_spaces
from rl_training.runtime.resolving import algorithms_for
from rl_training.runtime.scales import LARGE, SMALL, feature_names

KEYS = {"env_id", "env_kwargs", "wrappers", "atari", "vectorized", "num_envs"}  # that it uses

_STEPS = 2_000  # at most, in one episode; play also stops at the first ending after this many
_EPISODES = 3  # at least
_MOST_NAMED = 3  # features in one finding


class Finding(NamedTuple):
    topic: str
    verdict: Literal["ok", "warning", "error"]  # with an error, training would fail
    detail: str


class _SpaceCheck(gymnasium.ObservationWrapper):
    """Keeps the first observation that is not in the declared space."""

    outsider: Any = None

    def observation(self, observation: Any) -> Any:
        space, probe = self.observation_space, observation
        if isinstance(space, gymnasium.spaces.Box):  # a wider float type does no harm here
            with contextlib.suppress(ValueError, TypeError), np.errstate(all="ignore"):
                probe = np.asarray(observation, space.dtype)
        if self.outsider is None and not space.contains(probe):
            self.outsider = copy.deepcopy(observation)
        return observation


@dataclass
class _Play:
    """What random play showed."""

    episodes: list[Episode] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    seen: int = 0  # observations
    lows: Any = np.inf  # of each feature, and then of each image
    highs: Any = -np.inf

    def see(self, episode: Episode, observations: Observations) -> None:
        """Keep the ranges in an observation, as a network gets it."""
        features, *images = observations.layout.split(episode.obs)
        self.lows = np.minimum(self.lows, np.append(features, [i.min() / 255 for i in images]))
        self.highs = np.maximum(self.highs, np.append(features, [i.max() / 255 for i in images]))
        self.seen += 1


def _play(env: gymnasium.Env, observations: Observations, actions: Actions, play: _Play) -> None:
    rng = np.random.default_rng(0)
    while len(play.episodes) < _EPISODES or len(play.rewards) < _STEPS:
        steps = Steps(observations, actions, 1)
        episode = Episode(steps, actions, record=True)
        episode.env = env
        episode.reset(len(play.episodes))
        play.see(episode, observations)
        while not episode.ended and episode.length < _STEPS:
            if actions.continuous:
                action = rng.uniform(-1, 1, actions.size)
            else:
                action = rng.choice(np.flatnonzero(episode.allowed), 1)
            episode.step(action.astype(np.float32))
            play.rewards.append(steps.rewards[0])
            play.see(episode, observations)
        play.episodes.append(episode)


def _replays(episode: Episode, make: EnvMaker) -> bool:
    with contextlib.closing(make()) as episode.env:
        return episode.replay()


def _repeatability(play: _Play, make: EnvMaker) -> Iterator[Finding]:
    if not _replays(play.episodes[0], make):
        yield Finding(
            "seeding",
            "warning",
            "the same seed and actions do not repeat an episode. Call super().reset(seed=seed) "
            "and draw all randomness from self.np_random",
        )
        yield Finding("exact_resume", "warning", "no, because seeding does not repeat")
        return
    yield Finding("seeding", "ok", "the same seed and actions give the same episode")
    if all(_replays(episode, make) for episode in play.episodes[1:][-2:]):
        yield Finding("exact_resume", "ok", "yes, episodes can be replayed in a new environment")
    else:
        yield Finding(
            "exact_resume",
            "warning",
            "no, the environment or a wrapper keeps state from one episode to the next. "
            "A resumed run will truncate its unfinished episodes",
        )


def _time_limit(env: gymnasium.Env, play: _Play) -> Finding:
    if limit := time_limit(env):
        return Finding("time_limit", "ok", f"{limit} steps")
    seen = f"random episodes lasted up to {max(episode.length for episode in play.episodes)} steps"
    if not all(episode.ended for episode in play.episodes):
        seen = f"an episode had not ended after {_STEPS} steps"
    return Finding(
        "time_limit",
        "warning",
        f"no time limit is declared, and {seen}. Evaluation caps episodes that never end. "
        "Set env_kwargs.max_episode_steps",
    )


def _scale(topic: str, values: Any) -> Finding:
    largest = float(np.abs(values).max())
    seen = f"from {np.min(values):.3g} to {np.max(values):.3g}"
    setting = "normalize_reward" if topic == "reward_scale" else "normalize_obs"
    advice = f"Scale them to about -1 to 1, or set algo_kwargs.{setting}"
    if largest > LARGE:
        return Finding(topic, "warning", f"{seen}, which is large. {advice}")
    if largest == 0:
        return Finding(
            topic, "warning", "always 0 in random play, so there may be little to learn from"
        )
    if largest < SMALL:
        return Finding(topic, "warning", f"{seen}, which is small. {advice}")
    return Finding(topic, "ok", seen)


def _observation_scale(play: _Play, observations: Observations) -> Finding:
    """Each feature is judged alone, or a large one would hide a small one."""
    lows, highs, topic = play.lows, play.highs, "observation_scale"
    large, spread = np.maximum(-lows, highs) > LARGE, highs - lows
    odd = np.flatnonzero(large | ((spread > 0) & (spread < SMALL)))
    if not len(odd):
        return _scale(topic, [lows, highs])
    names = feature_names(observations)
    remarks = [
        f"{names[i]} is large, from {lows[i]:.3g} to {highs[i]:.3g}"
        if large[i]
        else f"{names[i]} varies by only {spread[i]:.3g}"
        for i in odd[:_MOST_NAMED]
    ]
    remarks += [f"{len(odd) - _MOST_NAMED} more are out of scale"] * (len(odd) > _MOST_NAMED)
    advice = "Scale each feature to about -1 to 1, or set algo_kwargs.normalize_obs"
    return Finding(topic, "warning", f"{'; '.join(remarks)}. {advice}")


def examine(config: TrainConfig) -> list[Finding]:
    make = EnvMaker(config)
    with contextlib.closing(make()) as made:
        try:
            observations, actions = supported_spaces(made)
        except InputError as error:
            return [
                Finding("spaces", "error", str(error)),
                Finding("algorithms", "error", "none fit"),
            ]
        findings = [Finding("algorithms", "ok", ", ".join(algorithms_for(actions)))]
        if isinstance(made, VectorEnv):
            skipped = "not checked, because there is only a vector environment"
            return [*findings, Finding("stepping", "warning", skipped)]
        env, play = _SpaceCheck(made), _Play()
        try:
            _play(env, observations, actions, play)
        except EnvironmentFault as fault:
            return [
                *findings,
                Finding("stepping", "error", f"at step {len(play.rewards) + 1}, {fault}"),
            ]
    if env.outsider is None:
        inside = Finding("observations", "ok", f"all {play.seen} were in the declared space")
    else:
        shown = " ".join(reprlib.repr(np.asarray(env.outsider).tolist()).split())
        space = " ".join(str(env.observation_space).split())
        inside = Finding("observations", "warning", f"{shown} is outside the space {space}")
    return [
        *findings,
        inside,
        _observation_scale(play, observations),
        _scale("reward_scale", play.rewards),
        _time_limit(env, play),
        *_repeatability(play, make),
    ]
