"""An agent's scaling of features and rewards, and what `auto` decides for each."""

import logging

from rl_training.algorithms.learner import Learner
from rl_training.compiler.intrinsics import in_python
from rl_training.config.settings import Settings
from rl_training.errors import TrainingError
from rl_training.replay.replay import AgentReplay
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.normalizer import Normalizer
from rl_training.spaces.units import LATE, NEAR, OVERLOAD, WIDE, RewardSizes
from rl_training.storage.tree import Tree

_FEW_STEPS = 250  # they say little about a task's sizes
_EARLY_STEPS = 1_024  # after these, scaling the features would undo what has been learned

_log = logging.getLogger(__name__)


class Scales:
    """Until the networks first learn, each review decides anew. Then a scale changes only if the
    task has outgrown it.
    """

    def __init__(self, settings: Settings, obs: ObsLayout) -> None:
        by_default = type(settings).model_fields["normalize_obs"].default
        if settings.normalize_obs is True and by_default is not True and not obs.features:
            problem = "would be ignored, because there are only images."
            raise settings.error("normalize_obs", problem)
        self._decides_on_features = settings.normalize_obs == "auto"
        self.normalizer: Normalizer | None = None
        if settings.normalize_obs and obs.features:
            on = not self._decides_on_features
            self.normalizer = Normalizer(obs, tails=settings.normalize_tails, on=on)
        self.rewards = RewardSizes() if settings.normalize_reward == "auto" else None
        self.is_settled = False  # whether networks have learned with these scales

    def review(self, learner: Learner, replay: AgentReplay) -> None:
        if replay.return_range is not None and abs(replay.return_range).max() >= OVERLOAD:
            raise TrainingError(
                f"a reward is beyond {OVERLOAD:g}, as an instrument's code for an overload is. "
                "Beside it, no other reward could be learned."
            )
        if self.normalizer is not None:
            self._review_features(self.normalizer, replay)
        if self.rewards is not None and learner.reward_scale is not None:
            present = learner.reward_scale.item()
            band = WIDE if self.rewards.count < _FEW_STEPS else NEAR
            scale = self.rewards.scale(present if self.is_settled else 1.0, band)
            if scale != present:
                learner.scale_rewards(scale)
                if self.is_settled:
                    self._say_reward_scale(scale)

    def _review_features(self, normalizer: Normalizer, replay: AgentReplay) -> None:
        early = normalizer.count <= _EARLY_STEPS
        if early and 2 * len(replay) > normalizer.count:  # or the figures are an earlier agent's
            normalizer.drop_early_outliers(replay.fields.obs[: len(replay)])
        if self._decides_on_features and not (self.is_settled and normalizer.is_on):
            band = WIDE if normalizer.count < _FEW_STEPS else NEAR
            band = LATE if self.is_settled and not early else band
            on = bool(normalizer.odd_features(band).any())
            if on != normalizer.is_on:
                normalizer.switch(on)
                if self.is_settled:
                    self._say_features_are_scaled()

    @in_python
    def settle(self, learner: Learner, replay: AgentReplay) -> None:
        """Just before the first update."""
        self.review(learner, replay)
        self.is_settled = True
        if self._decides_on_features and self.normalizer and self.normalizer.is_on:
            self._say_features_are_scaled()
        if self.rewards and learner.reward_scale is not None and learner.reward_scale.item() != 1:
            self._say_reward_scale(learner.reward_scale.item())

    @staticmethod
    def _say_features_are_scaled() -> None:
        _log.info("The features are far from unit size, so they are standardised.")

    @staticmethod
    def _say_reward_scale(scale: float) -> None:
        _log.info("The rewards are far from unit size, so the learner sees them times %.3g.", scale)

    def state(self) -> Tree:
        return {
            "normalizer": self.normalizer and self.normalizer.state(),
            "reward_sizes": self.rewards and self.rewards.state(),
            "scales_settled": self.is_settled,
        }

    def restore(self, state: Tree) -> None:
        self.is_settled = bool(state["scales_settled"])
        if self.normalizer is not None:
            self.normalizer.restore(state["normalizer"])
        if self.rewards is not None:
            self.rewards.restore(state["reward_sizes"])
