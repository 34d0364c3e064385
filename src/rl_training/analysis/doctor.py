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
from rl_training.envs.episode import Episode
from rl_training.envs.factory import EnvMaker, time_limit
from rl_training.envs.faults import EnvironmentFault
from rl_training.envs.steps import Steps
from rl_training.errors import InputError
from rl_training.run.environments import supported_spaces
from rl_training.run.spec import algorithms_for
from rl_training.spaces.actions import Actions
from rl_training.spaces.leaves import Pixels
from rl_training.spaces.observations import Observations
from rl_training.spaces.units import NEAR, RewardSizes, odd_features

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
    features: list[np.ndarray] = field(default_factory=list)  # of each observation

    def see(self, episode: Episode, observations: Observations) -> None:
        self.features.append(observations.layout.split(episode.obs)[0].copy())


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
        f"no time limit is declared, and {seen}. If episodes never end, set "
        "env_kwargs.max_episode_steps",
    )


def _span(values: Any) -> str:
    return f"from {np.min(values):.3g} to {np.max(values):.3g}"


def _reward_scale(rewards: list[float]) -> Finding:
    if not any(rewards):
        detail = "always 0 in random play, so there may be little to learn from"
        return Finding("reward_scale", "warning", detail)
    sizes = RewardSizes()
    for reward in rewards:
        sizes.add(reward)
    scaled = sizes.scale(1.0, NEAR) != 1
    return Finding("reward_scale", "ok", _span(rewards) + ", so they will be scaled" * scaled)


def _feature_names(observations: Observations) -> list[str]:
    return [
        "obs" + "".join(f"[{key!r}]" for key in (*place, index))
        for place, leaf in observations.leaves.items()
        if not isinstance(leaf, Pixels)
        for index in range(leaf.size)
    ]


def _observation_scale(play: _Play, observations: Observations) -> Finding:
    features, topic = np.array(play.features, float), "observation_scale"
    if not features.size:
        return Finding(topic, "ok", "images, which are scaled to 0 to 1")
    sizes = np.sqrt(np.square(features).mean(0))
    odd = np.flatnonzero(odd_features(sizes, features.min(0), features.max(0), NEAR))
    if not len(odd):
        return Finding(topic, "ok", _span(features))
    names = _feature_names(observations)
    remarks = [f"{names[i]} is {_span(features[:, i])}" for i in odd[:_MOST_NAMED]]
    remarks += [f"{len(odd) - _MOST_NAMED} more are far from unit size"] * (len(odd) > _MOST_NAMED)
    return Finding(topic, "ok", f"{'; '.join(remarks)}. So the features will be standardised")


def examine(config: TrainConfig) -> list[Finding]:
    make = EnvMaker(config)
    with contextlib.closing(make()) as made:
        try:
            observations, actions = supported_spaces(made)
        except InputError as error:
            unfit = Finding("algorithms", "error", "none fit")
            return [Finding("spaces", "error", str(error)), unfit]
        findings = [Finding("algorithms", "ok", ", ".join(algorithms_for(actions)))]
        if isinstance(made, VectorEnv):
            skipped = "not checked, because there is only a vector environment"
            return [*findings, Finding("stepping", "warning", skipped)]
        env, play = _SpaceCheck(made), _Play()
        try:
            _play(env, observations, actions, play)
        except EnvironmentFault as fault:
            step = len(play.rewards) + 1
            return [*findings, Finding("stepping", "error", f"at step {step}, {fault}")]
    if env.outsider is None:
        detail = f"all {len(play.features)} were in the declared space"
        inside = Finding("observations", "ok", detail)
    else:
        shown = " ".join(reprlib.repr(np.asarray(env.outsider).tolist()).split())
        space = " ".join(str(env.observation_space).split())
        inside = Finding("observations", "warning", f"{shown} is outside the space {space}")
    findings += [inside, _observation_scale(play, observations), _reward_scale(play.rewards)]
    return [*findings, _time_limit(env, play), *_repeatability(play, make)]
