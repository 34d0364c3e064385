"""Which rewards make an episode's score.

The score is of the task as the user's wrappers define it. Wrappers that only rescale or clip are
aids to learning, and stay out of it.
"""

from typing import Any

import gymnasium
import numpy as np

from rl_training.config.conventions import Conventions
from rl_training.envs.layers import LEARNING_AIDS, OF_REWARDS, is_learning_aid, is_opaque, layers_of
from rl_training.envs.probing import is_users_wrapper
from rl_training.envs.taps import Tap, as_reward


def _is_aid(layer: Any, given_as_task: bool) -> bool:
    return isinstance(layer, LEARNING_AIDS) if given_as_task else is_learning_aid(layer)


def _was_left_out(layer: Any, in_config: bool, is_task: bool) -> bool:
    """For a run whose conventions leave every reward wrapper out."""
    if not in_config:
        return isinstance(layer, LEARNING_AIDS if is_task else OF_REWARDS)
    if type(layer) is gymnasium.wrappers.TransformReward:
        return False
    return isinstance(layer, OF_REWARDS) or (is_users_wrapper(layer) and is_opaque(layer))


class Scoring:
    """`made` is what the config's wrappers were put on. With `is_task` that is an `eval_env`,
    whose own wrappers all count unless they are Gymnasium's for clipping or normalising.
    """

    def __init__(self, env: Any, made: Any, is_task: bool, conventions: Conventions) -> None:
        layers, configured = layers_of(env), len(layers_of(env, made))
        if conventions.scores_task_rewards:
            aids = [_is_aid(x, is_task and at >= configured) for at, x in enumerate(layers)]
        else:
            aids = [_was_left_out(x, at < configured, is_task) for at, x in enumerate(layers)]
        # The tap whose rewards count, or None for the outermost layer's. Opaque layers above it
        # count instead in the steps where they change the reward: each has a pair of taps.
        self._scored: Tap | None = None
        self._doubtful: list[tuple[Tap, Tap]] = []
        self._raw: Tap | None = None  # beneath every wrapper that defines the task
        deepest = max((at for at, is_aid in enumerate(aids) if is_aid), default=-1)
        for layer, is_aid in zip(layers[: deepest + 1], aids, strict=False):
            if is_aid or not conventions.scores_task_rewards:
                continue
            if isinstance(layer, OF_REWARDS):
                self._scored = Tap.on_rewards(layer) if layer is not env else None
                break
            if is_opaque(layer):
                self._doubtful.insert(0, (Tap.on_rewards(layer), Tap.on_rewards(layer.env)))
        else:
            self._scored = Tap.on_rewards(layers[deepest].env) if deepest >= 0 else None
        defining = [
            at
            for at, layer in enumerate(layers)
            if not aids[at]
            and (at < configured or not is_task)
            and (isinstance(layer, OF_REWARDS) or (at < configured and is_opaque(layer)))
        ]
        if defining and conventions.scores_task_rewards:
            self._raw = Tap.on_rewards(layers[max(defining[-1], deepest)].env)
        doubtful = (tap for pair in self._doubtful for tap in pair)
        self.taps = [tap for tap in (self._scored, self._raw, *doubtful) if tap is not None]
        self.differs = self._scored is not None  # it may not be the reward that the agent gets

    def of_step(self, reward: Any) -> tuple[Any, Any]:
        """The reward that is scored, and how much the raw one is above it, if it ever differs."""
        if self._scored is not None:
            scored = self._scored.total
        else:
            scored = reward if type(reward) is float else as_reward(reward)
        for outer, inner in self._doubtful:
            if (changed := outer.total != inner.total) is not False:
                scored = as_reward(np.where(changed, outer.total, scored)[()])
        if self._raw is None:
            return scored, None
        gap = self._raw.total - scored
        return scored, gap if (gap if type(gap) is float else gap.any()) else None
