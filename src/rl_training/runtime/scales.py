"""Noticing units that a run's settings cannot learn in."""

from typing import TYPE_CHECKING

import numpy as np

from rl_training.envs.leaves import Pixels
from rl_training.envs.observations import Observations

if TYPE_CHECKING:
    from rl_training.agents.agent import Agent

LARGE, SMALL = 100.0, 1e-3
CHECK_STEP = 1_000

_MOST_ROWS = 10_000
_LARGE_FEATURE = 2.5 * LARGE  # as a root mean square. Humanoid's forces come near half of this


def feature_names(observations: Observations) -> list[str]:
    """Those of the plain features, and then of the images."""
    features, images = [], []
    for place, leaf in observations.leaves.items():
        name = "obs" + "".join(f"[{key!r}]" for key in place)
        if isinstance(leaf, Pixels):
            images.append(name)
        else:
            features += [f"{name}[{index}]" for index in range(leaf.size)]
    return features + images


def _typical(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(0))


def _of_features(features: np.ndarray, observations: Observations) -> str | None:
    sizes, spreads = _typical(features), np.ptp(features, axis=0)
    small = np.flatnonzero((spreads > 0) & (spreads < SMALL))
    if sizes.max(initial=0) > _LARGE_FEATURE:
        return f"{feature_names(observations)[sizes.argmax()]} is about {sizes.max():.3g} in size"
    if 4 * len(small) > np.count_nonzero(spreads):  # a few may just be rounding
        return f"{feature_names(observations)[small[0]]} varies by only {spreads[small[0]]:.3g}"
    return None


def _of_rewards(rewards: np.ndarray) -> str | None:
    if (size := _typical(rewards)) > LARGE:
        return f"rewards are about {size:.3g} in size"
    largest = np.abs(rewards).max()
    return f"no reward is larger than {largest:.3g}" if 0 < largest < SMALL else None


def advice_on_scales(agent: "Agent") -> str | None:
    """From what replay holds, which is what the learner sees."""
    settings, at = agent.settings, agent.replay.layout
    rows = agent.replay.rows[: min(len(agent.replay), _MOST_ROWS)].astype(float)
    if not len(rows):
        return None
    found = {}
    if not settings.normalize_obs:
        found["normalize_obs"] = _of_features(rows[:, : at.action], agent.observations)
    if not settings.normalize_reward and agent.executor.learner.support is None:
        n_step = settings.n_step_start or settings.n_step
        found["normalize_reward"] = _of_rewards(rows[:, at.reward] / n_step)
    if not (problems := {key: problem for key, problem in found.items() if problem}):
        return None
    keys = " and ".join(f"algo_kwargs.{key}" for key in problems)
    return (
        f"These settings are unlikely to learn in this task's units: "
        f"{', and '.join(problems.values())}. Set {keys} to true, or use algo: auto."
    )
