"""Groups of settings."""

import pytest
import torch

from rl_training import TrainConfig
from rl_training.algorithms import (
    DiscreteExploration,
    DQNSettings,
    HardTargets,
    HiddenLayers,
    Learner,
    SACSettings,
    dqn_loss,
)
from rl_training.errors import ConfigError


class Listed(DiscreteExploration, HardTargets, HiddenLayers):
    pass


class Plain(Learner):
    stat_names = ("loss",)
    default_loss = dqn_loss

    def build(self, obs, action_size):
        self.q = self.trainable("q", torch.nn.Linear(obs.features, self.settings.hidden_sizes[0]))

    def outputs(self, obs, noise, memory):
        return self.q.online(obs), None

    def learn(self, batch):
        return batch.rewards


def test_a_key_of_a_group_that_is_not_listed_is_refused():
    assert Listed(hidden_sizes=8, gamma=0.5, target_update_interval=3).hidden_sizes == (8,)
    with pytest.raises(ConfigError, match=r"algo_kwargs\.dueling .* belongs to C51, DQN"):
        Listed(dueling=True)


def test_an_algorithms_own_key_is_recognised_at_the_top_level():
    with pytest.raises(ConfigError, match="belongs under algo_kwargs"):
        TrainConfig(algo="iql", expectile=0.9)


def test_the_target_interval_comes_from_the_group():
    assert Plain(Listed(target_update_interval=7), 2, 2).target_interval == 7
    assert Plain(SACSettings(), 2, 2).target_interval == 0


@pytest.mark.parametrize(
    ("given", "shapes"),
    [("cost", {"cost": ()}), (["a", "b"], {"a": (), "b": ()}), ({"a": "3"}, {"a": (3,)})],
)
def test_info_fields(given, shapes):
    assert Listed(**Listed(info_fields=given).active()).info_shapes() == shapes
    assert "info_fields" not in Listed().active()


@pytest.mark.parametrize(
    "given", [3, [1], [""], ["a", "a"], {"a": 0}, {"a": 1.5}, {"a": 70_000}, [*map(str, range(65))]]
)
def test_bad_info_fields(given):
    with pytest.raises(ConfigError, match=r"algo_kwargs\.info_fields"):
        Listed(info_fields=given)


def test_a_loss_that_has_no_huber_form_refuses_it():
    with pytest.raises(ConfigError, match=r"algo_kwargs\.loss would be ignored"):
        Plain(DQNSettings(loss="huber"), 2, 2)
